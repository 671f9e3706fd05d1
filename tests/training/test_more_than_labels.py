"""Training on masks, photo types, partial labels and a teacher."""

import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageChops, ImageDraw

import dermray
from tests.conftest import TINY

pytestmark = pytest.mark.slow
SIZE = 96, 48
COLOURS = {"nv": (150, 100, 60), "mel": (45, 35, 50), "benign": (150, 100, 60)}
SKINS = {"dermoscopic": (230, 180, 170), "clinical: close-up": (200, 190, 110)}
SETTINGS = TINY | {
    "backbone": "test_vit",
    "color_constancy": False,
    "geometry": False,
    "epochs": 12,
    "learning_rate": 1e-3,
    "head_rate_factor": 20,
    "patch_drop": 0.2,
    "classes": "mel, nv",
    "collection": "clinic",
    "focus": 0.1,
}


def drawn(box, diagnosis="mel", photo_type="dermoscopic"):
    photo, mask = Image.new("RGB", SIZE, SKINS[photo_type]), Image.new("L", SIZE)
    ImageDraw.Draw(photo).ellipse(box, fill=COLOURS[diagnosis])
    ImageDraw.Draw(mask).ellipse(box, fill=1)
    # Mottled, or plain ellipses would be taken for copies of one another.
    mottling = np.random.default_rng(int(1000 * sum(box))).integers(25, size=(12, 24), dtype="u1")
    return ImageChops.subtract(photo, Image.fromarray(mottling).resize(SIZE).convert("RGB")), mask


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    folder, random, rows = tmp_path_factory.mktemp("masked"), np.random.default_rng(0), []
    (folder / "photos").mkdir()
    for number in range(120):
        diagnosis, photo_type = list(COLOURS)[number % 3], list(SKINS)[number % 2]
        centre, radii = random.uniform((25, 18), (71, 30)), random.uniform(9, (30, 18))
        photo, mask = drawn([*centre - radii, *centre + radii], diagnosis, photo_type)
        photo.save(folder / f"photos/p{number}.png")
        if number % 5:
            mask.save(folder / f"photos/p{number}_segmentation.png")
        split = {0: "validation", 1: "test"}.get(number % 7, "train")
        rows.append((f"p{number}", diagnosis, photo_type, f"clinic {number // 60}", split))
    table = pd.DataFrame(rows, columns=["image", "diagnosis", "image_type", "clinic", "split"])
    table.to_csv(folder / "labels.csv", index=False)

    def run(out, **settings):
        tables = dermray.Tables(labels=folder / "labels.csv")
        settings = SETTINGS | settings
        return dermray.train(
            folder / "photos", folder / out, tables, settings=settings, engine="local"
        )

    return run


@pytest.fixture(scope="module")
def model(train):
    return train("model")


@pytest.fixture(scope="module")
def predictor(model):
    return dermray.load(model, runtime="torch", precision="fp32")


def test_a_diagnosis_outside_the_classes_is_learned_from_but_is_no_class(model, predictor):
    assert (model.spec.classes, model.spec.malignant) == (("mel", "nv"), {"mel": True, "nv": False})
    answer = predictor.predict(drawn((30, 10, 60, 38))[0])
    assert (answer.label, answer.malignancy) == ("mel", answer.probabilities["mel"])


@pytest.mark.parametrize("box", [(34, 10, 62, 38), (40, 8, 90, 40)])
def test_the_outline_follows_the_lesion_beyond_the_centre_view(predictor, box):
    answer = predictor.predict(drawn(box)[0])
    corners = np.multiply(answer.outline, SIZE)
    assert [*corners.min(0), *corners.max(0)] == pytest.approx(box, abs=8)
    assert (answer.width, answer.height) == SIZE


def test_the_type_of_photo_is_told(predictor):
    photos = [drawn((30, 10, 60, 38), "nv", photo_type)[0] for photo_type in SKINS]
    noise = np.random.default_rng(0).integers(256, size=(48, 96, 3), dtype=np.uint8)
    types = [answer.photo_type for answer in predictor.predict([*photos, noise])]
    assert types == ["dermoscopic", "clinical", "other"]


def test_a_teacher_must_have_the_same_classes(train, model, tiny_model):
    with pytest.raises(dermray.UserError, match="teacher's classes"):
        train("refused", teacher=tiny_model, color_constancy=True)
    settings = {"epochs": 3, "consistency": 1, "backbone": "test_resnet", "head_rate_factor": 1}
    student = dermray.load(train("student", teacher=model.folder.path, **settings), runtime="torch")
    assert student.predict(drawn((30, 10, 60, 38))[0]).label == "mel"


def test_the_card_gives_each_groups_figures_with_their_counts(model):
    tested = [number for number in range(60) if number % 7 == 1 and number % 2 == 0]
    named = sum(number % 3 != 2 for number in tested)
    [row] = [line for line in model.card().splitlines() if "clinic 0, dermoscopic" in line]
    assert re.findall(r"of (\d+)", row) == [str(named), str(len(tested)), str(len(tested))]
