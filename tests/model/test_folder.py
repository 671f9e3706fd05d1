import json
import shutil
from pathlib import Path

import pytest

from dermray import UserError
from dermray.model.folder import open_model
from dermray.model.spec import Calibration


def with_member(spec, **changes):
    return spec.model_copy(update={"members": (spec.members[0].model_copy(update=changes),)})


def test_recalibrating_changes_only_the_answers_fingerprint(tiny_model):
    spec = open_model(tiny_model).spec
    recalibrated = with_member(spec, calibration=Calibration(temperature=9))
    assert recalibrated.fingerprint != spec.fingerprint
    assert recalibrated.embedding_fingerprint == spec.embedding_fingerprint


def test_other_preprocessing_changes_both_fingerprints(tiny_model):
    spec = open_model(tiny_model).spec
    backbone = spec.members[0].backbone.model_copy(update={"color_constancy": False})
    assert with_member(spec, backbone=backbone).fingerprint != spec.fingerprint
    assert with_member(spec, backbone=backbone).embedding_fingerprint != spec.embedding_fingerprint


def test_a_newer_format_is_refused_by_name(tiny_model, tmp_path):
    spec = json.loads((tiny_model / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(spec | {"version": 99}))
    with pytest.raises(UserError, match="dermray-model version 99"):
        open_model(tmp_path)


def test_damaged_weights_are_noticed(tiny_model, tmp_path):
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    (head,) = copy.glob("head-*")
    head.write_bytes(head.read_bytes()[:-4] + b"\x01\x02\x03\x04")
    with pytest.raises(UserError, match="damaged"):
        open_model(copy).read(head.name)


def test_a_model_holds_no_patients_id_or_file_name(tiny_model):
    for file in filter(Path.is_file, tiny_model.rglob("*")):
        assert not any(word in file.read_bytes() for word in (b"patient_0", b"lesion_0", b"drawn_"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no/such/folder", "is not a model"),
        ("timm:resnet18.a1_in1kk", "Did you mean 'resnet18.a1_in1k'"),
        ("timm:resnet18@large", "not an image size"),
    ],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(UserError, match=message):
        open_model(name)
