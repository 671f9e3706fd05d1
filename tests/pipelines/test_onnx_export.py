import json
import runpy
import subprocess
import sys
from dataclasses import replace

import pytest
from PIL import Image

import dermray
from dermray import UserError
from dermray.model.backbone import Backbone
from dermray.model.folder import Model, open_model
from dermray.model.spec import Calibration, Member, ModelSpec
from dermray.model.views import standard_views
from dermray.model.weights import pack
from dermray.storage.locations import Location
from tests.images.test_decoding import linear_profile

PATIENTS = [{}, {"age": 60, "sex": "female", "site": "nose"}, {"age": 4.5, "site": "chest"}]


@pytest.fixture(scope="module")
def photos(lesions, tmp_path_factory):
    """A small photo, a large one that is stored on its side, and a PNG with a profile."""
    folder, (small, first, second, *_) = tmp_path_factory.mktemp("p"), sorted(lesions.glob("*/*"))
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(first).resize((1201, 803)).save(folder / "turned.jpg", exif=exif)
    Image.open(second).resize((701, 403)).save(folder / "large.png", icc_profile=linear_profile())
    return [small, folder / "turned.jpg", folder / "large.png"]


@pytest.fixture(scope="module")
def ensemble(tiny_model):
    """Members that differ in colour constancy and calibration, with a view of the whole photo."""
    model = open_model(tiny_model)
    (first,) = model.spec.members
    changes = {
        "backbone": first.backbone.model_copy(update={"color_constancy": False}),
        "calibration": Calibration(temperature=4, bias=(0.5, -1, 0)),
    }
    members = (first, first.model_copy(update=changes))
    spec = model.spec.model_copy(update={"members": members, "views": standard_views(whole=True)})
    return replace(model, spec=spec)


@pytest.mark.slow
def test_the_example_gives_the_products_answers_without_it(ensemble, photos, tmp_path):
    folder = dermray.export(ensemble, tmp_path / "onnx", format="onnx").path
    predict = runpy.run_path(str(folder / "example.py"))["predict"]
    product = dermray.load(ensemble, runtime="torch", precision="fp32")
    for photo, patient, views in zip(photos, PATIENTS, (1, 10, 3), strict=True):
        found = predict(photo, **patient, views=views)
        expected = product.predict(photo, patient, views=views)
        assert (found["label"], found["tags"]) == (expected.label, expected.tags)
        for name in ("probabilities", "tag_confidences", "malignancy", "embedding"):
            assert found[name] == pytest.approx(getattr(expected, name), abs=1e-5)
    with pytest.raises(ValueError, match="not 'F'"):
        predict(photos[0], sex="F")

    alone = (
        "import runpy, sys; sys.modules.update(dermray=None, torch=None, onnx=None); "
        "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    command = [sys.executable, "-c", alone, folder / "example.py", photos[0], "--age", "60"]
    assert json.loads(subprocess.check_output(command)) == predict(photos[0], age=60)
    assert b"site-packages" not in (folder / "model.onnx").read_bytes()


@pytest.mark.slow
def test_a_transformer_without_a_head_gives_embeddings(photos, tmp_path):
    network = Backbone("test_vit", 48)
    backbone, weights = pack(network, network.describe(color_constancy=False))
    spec = ModelSpec(members=(Member(backbone=backbone),), views=standard_views())
    Model(spec, held={backbone.weights_file: weights}).save(Location.of(tmp_path / "model"))
    folder = dermray.export(tmp_path / "model", tmp_path / "onnx", format="onnx").path
    expected = dermray.load(tmp_path / "model", runtime="torch", precision="fp32").predict(
        photos[1]
    )
    found = runpy.run_path(str(folder / "example.py"))["predict"](photos[1])
    assert found == {"embedding": pytest.approx(expected.embedding, abs=1e-5)}


def test_a_users_file_is_not_overwritten(tmp_path):
    (tmp_path / "example.py").write_text("mine")
    with pytest.raises(UserError, match="dermray did not write it"):
        dermray.export("starter", tmp_path, format="onnx")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
