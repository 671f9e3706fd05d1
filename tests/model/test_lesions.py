from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import dermray
from dermray.model.lesions import (
    CLINICAL_WEIGHT,
    SPOILED_WEIGHT,
    combine,
    photo_weights,
    weighted_means,
)
from dermray.storage.locations import Location
from tests.spots import spot_model, spotted


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    spot_model(classes=("mel", "nv"), tags=("veil",)).save(Location.of(folder))
    return dermray.load(folder, runtime="torch", precision="fp32")


def test_photos_of_one_kind_divide_its_weight():
    lesions, clinical = np.array([0, 0, 0, 0, 1]), np.array([0, 1, 1, 1, 1], bool)
    weights = photo_weights(lesions, clinical, np.zeros(5, bool), clinical_weight=0.5)
    assert weights == pytest.approx([6 / 9, 1 / 9, 1 / 9, 1 / 9, 1])


def test_a_usable_photo_of_any_type_outweighs_every_spoiled_one():
    clinical, spoiled = np.array([[1, 0, 0, 1], [0, 1, 1, 1]], bool)
    assert photo_weights(np.zeros(4, int), clinical, spoiled)[0] > 0.5


def test_a_lesion_without_a_photo_has_no_answer():
    means = weighted_means(np.array([[0.2], [0.6]]), np.array([1, 1]), np.array([0.75, 0.25]), 2)
    assert means[:, 0] == pytest.approx([np.nan, 0.3], nan_ok=True)


def test_python_and_an_export_give_one_answer(predictor, tmp_path):
    (tmp_path / "photos").mkdir()
    paths = [tmp_path / "photos" / f"{name}.png" for name in "abc"]
    spotted(blue=(0.5, 0.5)).save(paths[0])
    spotted(green=(0.5, 0.5)).save(paths[1])
    spotted(blue=(0.4, 0.4)).resize((90, 70)).save(paths[2])
    (table := tmp_path / "ids.csv").write_text("image,lesion_id\na,L\nb,L\nc,L\n")
    options = {"views": 1, "runtime": "torch", "precision": "fp32", "metadata": table}
    dermray.score(tmp_path / "photos", predictor.model, tmp_path / "results", **options)
    out = dermray.export(tmp_path / "results", tmp_path / "out.csv", per="lesion")
    [row] = pd.read_csv(out.path).to_dict("records")
    lesion = predictor.predict_lesion(paths, views=1)
    assert len(set(lesion.weights)) > 1
    expected = (lesion.malignancy, lesion.tag_confidences["veil"])
    assert (row["malignancy"], row["tag_veil"]) == pytest.approx(expected, abs=1e-5)


def test_one_photo_gives_its_own_answer(predictor):
    photo = spotted(blue=(0.5, 0.5))
    own, lesion = predictor.predict(photo, views=1), predictor.predict_lesion(photo, views=1)
    for field in ("label", "probabilities", "malignancy", "tags", "tag_confidences", "views"):
        assert getattr(lesion, field) == getattr(own, field)
    with pytest.raises(dermray.UserError, match="at least one photo"):
        predictor.predict_lesion([])


@pytest.mark.parametrize(
    ("first", "weight"),
    [
        ({}, 1),
        ({"photo_type": "clinical"}, CLINICAL_WEIGHT),
        ({"problems": ["blurred"]}, SPOILED_WEIGHT),
        ({"unfamiliar": True}, SPOILED_WEIGHT),
    ],
)
def test_the_answer_is_a_mean_weighted_by_type_and_quality(predictor, first, weight):
    photos = predictor.predict([spotted(blue=(0.5, 0.5)), spotted(green=(0.5, 0.5))], views=1)
    blue, green = (replace(photo, problems=[], unfamiliar=False) for photo in photos)
    lesion = combine([replace(blue, **first), green], predictor.spec)
    expected = (weight * blue.malignancy + green.malignancy) / (weight + 1)
    assert blue.malignancy > expected > green.malignancy
    assert (lesion.malignancy, lesion.probabilities["mel"]) == pytest.approx((expected, expected))
    assert (lesion.problems, lesion.unfamiliar, lesion.photo_type) == ([], False, None)
