"""What today's tables change in an index, and what they leave."""

import pytest

import dermray
from tests.clinic import Clinic
from tests.retrieval.archive import Archive

HEADER = "image,diagnosis,consent\n"


@pytest.fixture
def clinic(tmp_path):
    clinic = Clinic(tmp_path)
    clinic.put("a.bmp", 1), clinic.put("b.bmp", 2)
    clinic.score()
    clinic.build(HEADER + "a,melanoma,yes\nb,nevus,yes\n", where="consent=yes")
    return clinic


def test_a_moved_photo_stays_in_a_filtered_index(clinic):
    (clinic.photos / "a.bmp").rename(clinic.photos / "moved.bmp")
    clinic.put("new.bmp", 3)
    clinic.score(prune=True)
    clinic.add(HEADER + "new,bcc,yes\n")
    assert clinic.cases("label") == {"moved.bmp": "melanoma", "b.bmp": "nevus", "new.bmp": "bcc"}


def test_a_consent_that_is_made_blank_takes_the_case_out(clinic):
    clinic.add(HEADER + "a,melanoma,\nb,nevus,yes\n")
    assert clinic.cases("label") == {"b.bmp": "nevus"}


def test_consent_withdrawn_for_a_copy_is_withdrawn_for_the_image(clinic):
    clinic.put("copy.bmp", 1)
    clinic.score()
    clinic.add(HEADER + "copy,melanoma,no\nb,nevus,yes\n")
    assert clinic.cases("label") == {"b.bmp": "nevus"}


@pytest.mark.parametrize("cell", ["unknown", ""])
def test_a_diagnosis_that_is_withdrawn_goes_with_its_malignancy(clinic, cell):
    clinic.add(HEADER + f"a,{cell},yes\nb,nevus,yes\n")
    assert clinic.cases("label") == {"a.bmp": None, "b.bmp": "nevus"}
    assert clinic.cases("malignant") == {"a.bmp": None, "b.bmp": False}


def test_what_is_said_of_an_unreadable_file_is_not_given_to_its_old_photo(clinic):
    clinic.put("a.bmp", b"")
    clinic.score()
    clinic.add(HEADER + "a,bcc,yes\n")
    assert clinic.cases("label") == {"a.bmp": "melanoma", "b.bmp": "nevus"}


def test_removing_a_patient_takes_their_photo_under_any_name(tmp_path):
    clinic = Clinic(tmp_path)
    clinic.put("p0/a.bmp", 1), clinic.put("p0/b.bmp", 2), clinic.put("c.bmp", 3)
    clinic.put("teaching/case1.bmp", 1)
    clinic.score()
    clinic.build("image,diagnosis,patient_id\na,,P0\nb,nevus,P0\nc,nevus,P1\ncase1,melanoma,\n")
    dermray.remove_from_index(clinic.index, patients="P0")
    assert clinic.cases("patient_id") == {"c.bmp": "P1"}


@pytest.mark.parametrize("erased", ["P0", "P5"])
def test_a_photo_that_is_filed_under_two_patients_goes_with_either(tmp_path, erased):
    clinic = Clinic(tmp_path)
    clinic.put("a.bmp", 1), clinic.put("again.bmp", 1), clinic.put("c.bmp", 3)
    clinic.score()
    clinic.build("image,diagnosis,patient_id\na,nevus,P0\nagain,nevus,P5\nc,nevus,P1\n")
    assert clinic.add().revised == 0
    assert dermray.remove_from_index(clinic.index, patients=erased).removed == 1
    assert clinic.cases("patient_id") == {"c.bmp": "P1"}


def test_an_erased_patient_stays_out_when_a_spreadsheet_strips_the_zeros(tmp_path):
    clinic = Clinic(tmp_path)
    clinic.put("a.bmp", 1), clinic.put("b.bmp", 2)
    clinic.score()
    clinic.build("image,diagnosis,patient_id\na,nevus,00482\nb,nevus,00007\n")
    dermray.remove_from_index(clinic.index, patients="00482")
    clinic.put("new.bmp", 3)
    clinic.score()
    clinic.add("image,diagnosis,patient_id\nnew,nevus,482\n")
    assert clinic.cases("patient_id") == {"b.bmp": "00007"}


def test_malignancy_is_the_models_where_no_table_has_it_and_else_unknown(tmp_path):
    archive = Archive(tmp_path, width=2, malignant={"guess": True})
    archive.score(["a", "b"], [[1, 0], [0, 1]])
    tables = archive.tables(["a", "b"], label=["guess", "oddity"])
    dermray.build_index(archive.results, tmp_path / "index", tables)
    assert Clinic(tmp_path).cases("malignant") == {"a.jpg": True, "b.jpg": None}


@pytest.mark.parametrize("has_copies", [False, True])
def test_the_latest_word_on_a_patient_holds_whichever_command_got_it(tmp_path, has_copies):
    clinic = Clinic(tmp_path)
    for number, name in enumerate("abc"):
        clinic.put(f"{name}.bmp", number)
    clinic.put("d.bmp", 2 if has_copies else 3)
    clinic.score("image,patient_id\na,P1\nb,P2\nc,P3\n"), clinic.build()

    def patients():
        return [clinic.cases("patient_id")[f"{name}.bmp"] for name in "abc"]

    clinic.add("image,diagnosis,patient_id\na,nevus,P9\nb,nevus,\n")
    assert patients() == ["P9", None, "P3"]
    clinic.add("image,diagnosis\nc,nevus\n")
    assert (clinic.add().revised, patients()) == (0, ["P9", None, "P3"])
    clinic.score("image,patient_id\na,P7\nc,\nd,\n"), clinic.add()
    assert patients() == ["P7", None, None]


def test_a_corrected_patient_is_not_merged_with_the_mistaken_one(tmp_path):
    clinic = Clinic(tmp_path)
    for number, name in enumerate("abc"):
        clinic.put(f"{name}.bmp", number)
    clinic.score("image,patient_id\na,P1\nb,P1\n")
    clinic.build("image,diagnosis,patient_id\na,nevus,P2\nc,nevus,P2\n")
    assert clinic.cases("patient_id") == {"a.bmp": "P2", "b.bmp": "P1", "c.bmp": "P2"}


def test_a_blank_cell_does_not_hide_a_photo_from_its_patients_erasure(tmp_path):
    clinic, blank = Clinic(tmp_path), "image,diagnosis,patient_id\na,nevus,\nb,nevus,P2\nc,nevus,\n"
    clinic.put("a.bmp", 1), clinic.put("b.bmp", 2)
    clinic.score("image,patient_id\na,P1\n"), clinic.build(blank)
    dermray.remove_from_index(clinic.index, patients="P1")
    clinic.put("c.bmp", 3)
    clinic.score("image,patient_id\nc,P1\n"), clinic.add(blank)
    assert clinic.cases("patient_id") == {"b.bmp": "P2"}
