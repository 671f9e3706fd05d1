"""An image's details follow its bytes."""

import os

import pytest
import torch
from PIL import Image

import dermray
from tests.clinic import MODEL, Clinic, hash_of, photo

TABLE = "image,patient_id,age\na,P1,30\nb,P2,70\n"


@pytest.fixture
def clinic(tmp_path):
    clinic = Clinic(tmp_path)
    clinic.put("a.bmp", 1), clinic.put("b.bmp", 2)
    clinic.score(TABLE)
    return clinic


def test_another_photo_of_the_same_size_does_not_keep_the_patient(clinic, capsys):
    file = clinic.put("a.bmp", 3)
    assert clinic.score().scored == 1
    assert clinic.rows("patient_id") == {"a.bmp": None, "b.bmp": "P2"}
    assert "metadata of 1 replaced file, such as a.bmp" in capsys.readouterr().err
    alone = dermray.load(MODEL, runtime="torch", precision="fp32").predict(file, views=1)
    assert clinic.rows("prob_nevus")["a.bmp"] == pytest.approx(alone.probabilities["nevus"])


@pytest.mark.parametrize("table", [None, TABLE])
@pytest.mark.parametrize(
    ("later", "age"), [(photo(1), 30), (photo(3, side=30), None)], ids=["same", "other"]
)
def test_a_file_that_was_empty_for_a_night_is_known_by_its_bytes(clinic, table, later, age):
    clinic.put("a.bmp", b"")
    assert clinic.score(table, prune=True).errors == 1
    clinic.put("a.bmp", later)
    clinic.score()
    assert clinic.rows("age") == {"a.bmp": age, "b.bmp": 70}


def test_details_follow_a_move_a_copy_and_a_swap(clinic):
    clinic.put("a.bmp", 2), clinic.put("b.bmp", 1), clinic.put("copy.bmp", 1)
    clinic.score()
    assert clinic.rows("patient_id") == {"a.bmp": "P2", "b.bmp": "P1", "copy.bmp": "P1"}
    (clinic.photos / "a.bmp").rename(clinic.photos / "moved.bmp")
    clinic.score(prune=True)
    assert clinic.rows("age") == {"moved.bmp": 70, "b.bmp": 30, "copy.bmp": 30}


def test_a_table_that_names_one_copy_describes_all_in_the_same_run(clinic):
    clinic.put("c.bmp", 3), clinic.put("teaching.bmp", 3), clinic.put("d.bmp", 1)
    table = "image,patient_id\nc,P3\nd,P4\n"
    assert (clinic.score(table).scored, clinic.score(table).scored) == (4, 0)
    assert clinic.rows("patient_id") == {
        **{"a.bmp": "P4", "d.bmp": "P4", "b.bmp": "P2"},
        **{"c.bmp": "P3", "teaching.bmp": "P3"},
    }


def test_a_moved_file_takes_its_latest_details_not_those_of_an_unpruned_row(clinic):
    (clinic.photos / "a.bmp").rename(clinic.photos / "second.bmp")
    clinic.score("image,age\nsecond,31\n")
    (clinic.photos / "second.bmp").rename(clinic.photos / "third.bmp")
    clinic.score()
    assert clinic.rows("age")["third.bmp"] == 31


def test_empty_files_share_no_details(clinic):
    clinic.put("x.bmp", b"")
    clinic.score("image,patient_id\nx,P9\n")
    clinic.put("y.bmp", b"")
    clinic.score("image,patient_id\nx,P9\n")
    assert [clinic.rows("patient_id")[path] for path in ("x.bmp", "y.bmp")] == ["P9", None]


def test_a_touched_file_keeps_its_details(clinic):
    os.utime(clinic.photos / "a.bmp", (1, 1))
    assert clinic.score().scored == 1
    assert (clinic.rows("age")["a.bmp"], clinic.rows("sha256")["a.bmp"]) == (30, hash_of(photo(1)))


def test_metadata_that_the_model_cannot_use_is_counted(clinic, capsys):
    assert clinic.score("image,site\na,oral mucosa\nb,\n").unused == {"site": 1}
    assert "cannot use the site of 1 image" in capsys.readouterr().err


def test_an_image_that_the_network_has_no_number_for_costs_only_its_own_row(clinic, monkeypatch):
    def fail_on_a_plain_picture(layer, inputs, forward=torch.nn.Conv2d.forward):
        outputs = forward(layer, inputs)
        if inputs.shape[1] == 3:
            outputs[inputs.std(dim=(2, 3)).amax(1) < 0.01] = torch.nan
        return outputs

    monkeypatch.setattr(torch.nn.Conv2d, "forward", fail_on_a_plain_picture)
    Image.new("RGB", (24, 24), "white").save(clinic.photos / "plain.bmp")
    clinic.put("c.bmp", 3)
    summary = clinic.score()
    assert (summary.scored, summary.errors) == (2, 1)
    assert "no number" in clinic.rows("error")["plain.bmp"]
