import shutil

import pytest

import dermray
from dermray import UserError
from dermray.results import open_results
from tests.clinic import Clinic, flip_a_bit, stored_bytes

PATIENTS = {"a.bmp": "P1", "b.bmp": "P2"}


@pytest.fixture
def clinic(tmp_path):
    clinic = Clinic(tmp_path)
    clinic.put("a.bmp", 1), clinic.put("b.bmp", 2)
    clinic.score("image,patient_id\na,P1\nb,P2\n")
    return clinic


def flip_an_embedding(clinic):
    (part,) = clinic.results.glob("*.parquet")
    data = part.read_bytes()
    flip_a_bit(part, data.index(clinic.rows("embedding")["a.bmp"][2:4].tobytes()) / len(data))
    return part


def test_a_reader_names_a_part_with_a_flipped_bit(clinic):
    part = flip_an_embedding(clinic)
    with pytest.raises(UserError, match=f"{part.name} is missing or damaged"):
        dermray.export(clinic.results, clinic.folder / "out.csv")


def test_a_damaged_part_is_scored_again_with_its_metadata(clinic, capsys):
    before = clinic.rows("embedding")["a.bmp"]
    part = flip_an_embedding(clinic)
    assert clinic.score().scored == 2
    assert f"{part.name} is missing or damaged" in capsys.readouterr().err
    assert clinic.rows("embedding")["a.bmp"] == pytest.approx(before)
    assert clinic.rows("patient_id") == PATIENTS


@pytest.mark.parametrize("pattern", ["*.parquet", "_extras/*.pq"])
@pytest.mark.parametrize("share", [0, 0.01, 0.3, 0.6, 0.9, 0.999])
def test_a_flipped_bit_anywhere_is_mended_and_mixes_up_nobody(clinic, pattern, share):
    flip_a_bit(next(clinic.results.glob(pattern)), share)
    assert (clinic.score().scored, clinic.score().scored) == (2, 0)
    assert clinic.rows("patient_id") in (PATIENTS, dict.fromkeys(PATIENTS))


def test_lost_extras_cost_no_row_even_if_its_file_is_gone(clinic):
    shutil.rmtree(clinic.results / "_extras")
    (clinic.photos / "b.bmp").unlink()
    assert clinic.score().scored == 1
    assert clinic.rows("patient_id") == PATIENTS
    assert open_results(clinic.results).read(["thumbnail"])["thumbnail"].null_count == 1


@pytest.mark.parametrize("ending", [".vectors", ".arrow"])
def test_an_index_names_a_file_with_a_flipped_bit(clinic, ending):
    clinic.build()
    flip_a_bit(file := next(clinic.index.rglob(f"*{ending}")))
    with pytest.raises(UserError, match=f"{file.name} is missing or damaged"):
        dermray.open_index(clinic.index)


@pytest.mark.parametrize("store", ["results", "index"])
def test_a_store_without_its_manifest_is_left_as_it_is(clinic, store):
    clinic.build()
    dermray.remove_from_index(clinic.index, patients="P1")
    (clinic.folder / store / "_manifest.json").unlink()
    before = stored_bytes(clinic.folder / store)
    with pytest.raises(UserError, match="has lost its _manifest"):
        clinic.score() if store == "results" else clinic.build()
    assert stored_bytes(clinic.folder / store) == before


@pytest.mark.parametrize("kept", [0, 24])
def test_a_list_of_erasures_that_was_cut_short_is_refused(clinic, kept):
    clinic.build()
    dermray.remove_from_index(clinic.index, patients="P1")
    (file,) = clinic.index.glob("erased-*.txt")
    file.write_bytes(file.read_bytes()[:kept])
    for update in (clinic.add, clinic.build):
        with pytest.raises(UserError, match=f"{file.name} is missing or damaged"):
            update()
    assert clinic.cases("patient_id") == {"b.bmp": "P2"}


@pytest.mark.parametrize("store", ["results", "index"])
def test_an_older_manifest_deletes_no_part_and_no_erasure(clinic, store):
    clinic.build()
    older = (manifest := clinic.folder / store / "_manifest.json").read_bytes()
    dermray.erase([clinic.results, clinic.index], patients="P1")
    manifest.write_bytes(older)
    before = stored_bytes(clinic.folder / store)
    with pytest.raises(UserError, match="different copies, so nothing was changed"):
        clinic.score() if store == "results" else clinic.build()
    assert stored_bytes(clinic.folder / store) == before


def test_a_damaged_parts_images_are_remembered_until_they_are_scored(clinic):
    clinic.build("image,diagnosis\nb,nevus\n")
    flip_an_embedding(clinic)
    away = (clinic.photos / "b.bmp").rename(clinic.folder / "b.bmp")
    clinic.score(), clinic.add()
    away.rename(clinic.photos / "b.bmp")
    clinic.score(), clinic.add()
    assert (clinic.rows("patient_id"), clinic.cases("label")["b.bmp"]) == (PATIENTS, "nevus")


def test_prune_forgets_the_vanished_images_of_a_damaged_part(clinic):
    flip_an_embedding(clinic)
    (clinic.photos / "b.bmp").unlink()
    assert clinic.score(prune=True).vanished == 1
    assert b"b.bmp" not in stored_bytes(clinic.results)
