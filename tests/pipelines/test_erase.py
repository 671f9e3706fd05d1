import shutil

import pytest
from typer.testing import CliRunner

import dermray
from dermray import UserError
from dermray.__main__ import app
from dermray.results import open_results
from dermray.storage.locations import Location
from tests.clinic import Clinic, hash_of, photo, stored_bytes

TABLE = (
    "image,patient_id,lesion_id\nankle,patient-ann,mole-a\nelbow,patient-ann,mole-b\nkept,bob,c\n"
)


@pytest.fixture
def clinic(tmp_path):
    clinic = Clinic(tmp_path)
    for path, number in {"ankle": 1, "elbow": 2, "kept": 3, "teaching/case1": 1}.items():
        clinic.put(f"{path}.bmp", number)
    clinic.score(TABLE, heatmaps=True)
    clinic.build()
    return clinic


def traces_left(clinic, *more):
    stored = stored_bytes(clinic.results) + stored_bytes(clinic.index)
    names = ["patient-ann", "mole-a", "ankle", "elbow", "case1", hash_of(photo(1))]
    return [trace for trace in [*map(str.encode, names), *more] if trace in stored]


def test_a_patient_leaves_no_byte_and_needs_no_source(clinic):
    rows = open_results(clinic.results).read(["path", "thumbnail"]).to_pylist()
    picture = next(row["thumbnail"] for row in rows if row["path"] == "elbow.bmp")
    assert len(traces_left(clinic, picture)) == 7
    shutil.rmtree(clinic.photos)
    summary = dermray.erase([clinic.results, clinic.index], patients="Patient-Ann")
    assert traces_left(clinic, picture) == []
    assert summary.removed == {str(clinic.results): 3, str(clinic.index): 2}
    names = ["ankle.bmp", "elbow.bmp", "teaching/case1.bmp"]
    assert (summary.source_files, summary.models) == ([str(clinic.photos / n) for n in names], [])
    assert clinic.rows("patient_id") == clinic.cases("patient_id") == {"kept.bmp": "bob"}
    assert len(list(clinic.results.glob("_heatmaps/kept-*"))) == 2


def test_later_runs_take_back_no_copy_and_no_new_photo_of_the_patient(clinic):
    dermray.erase([clinic.results, clinic.index], patients="patient-ann")
    summary = clinic.score(heatmaps=True)
    assert (summary.images, summary.erased, summary.backend) == (1, 3, "none")
    clinic.put("renamed.bmp", 2), clinic.put("knee.bmp", 4), clinic.put("knee-copy.bmp", 4)
    assert clinic.score("image,patient_id\nknee,patient-ann\n", heatmaps=True).erased == 6
    clinic.put("knee-still.bmp", 4)
    clinic.score(heatmaps=True), clinic.add()
    assert clinic.rows("status").keys() == clinic.cases("label").keys() == {"kept.bmp"}
    assert traces_left(clinic, b"knee") == []


def test_results_that_were_erased_to_nothing_still_remember(clinic):
    dermray.erase(clinic.results, patients=["patient-ann", "bob"])
    assert clinic.score(views=2).images == 0
    assert str(clinic.photos).encode() not in stored_bytes(clinic.results)


def test_a_photo_that_is_unreadable_tonight_is_erased_too(clinic):
    clinic.put("elbow.bmp", b"")
    clinic.score(heatmaps=True)
    dermray.erase([clinic.results, clinic.index], patients="patient-ann")
    assert traces_left(clinic) == []
    clinic.put("elbow.bmp", 2)
    assert clinic.score(heatmaps=True).images == 1


@pytest.mark.parametrize("together", [True, False])
def test_ids_that_only_the_index_has_reach_the_results(tmp_path, together):
    clinic = Clinic(tmp_path)
    clinic.put("a.bmp", 1), clinic.put("b.bmp", 2)
    clinic.score(), clinic.build("image,diagnosis,patient_id\na,nevus,P1\n")
    if not together:
        dermray.remove_from_index(clinic.index, patients="P1")
    dermray.erase([clinic.results, clinic.index], patients="P1")
    assert clinic.rows("status").keys() == {"b.bmp"}


def test_a_mistake_in_any_id_or_folder_removes_nothing(clinic):
    with pytest.raises(UserError, match="no patient 'nobody'"):
        dermray.erase([clinic.results, clinic.index], patients=["bob", "nobody"])
    with pytest.raises(UserError, match="slip holds no results and no index"):
        dermray.erase([clinic.results, clinic.folder / "slip"], patients="bob")
    assert (len(clinic.rows("status")), (clinic.folder / "slip").exists()) == (4, False)


def test_the_command_lists_the_files_and_the_model_that_learnt_from_them(
    tiny_model, tiny_results, tmp_path
):
    results = shutil.copytree(tiny_results, tmp_path / "results")
    rows = open_results(results).read(["path", "lesion_id", "split"]).to_pylist()
    for split, is_listed in [("train", True), ("test", False)]:
        row = next(row for row in rows if row["split"] == split)
        run = CliRunner().invoke(app, ["erase", str(results), "--lesion", row["lesion_id"]])
        assert (run.exit_code, row["path"] in run.stdout) == (0, True)
        assert (str(tiny_model) in run.stdout) == is_listed


@pytest.mark.slow
def test_folders_in_s3_are_erased_from(clinic, s3):
    copies = [Location.of(f"{s3}/erase/{folder.name}") for folder in (clinic.results, clinic.index)]
    for folder, copy in zip((clinic.results, clinic.index), copies, strict=True):
        for entry in Location.of(folder).walk():
            (copy / entry.path).upload(folder / entry.path)
    assert list(dermray.erase(copies, images="case1").removed.values()) == [2, 1]
    assert len(list((copies[0] / "_heatmaps").walk())) == 4


def test_heat_maps_of_a_killed_run_do_not_outlive_their_photos(clinic, monkeypatch):
    class Killed(BaseException):
        pass

    def write_all_but_parts(file, data, write=Location.write_bytes):
        if file.name.endswith(".parquet"):
            raise Killed
        write(file, data)

    file = clinic.put("doomed.bmp", 9)
    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        patch.setattr(Location, "write_bytes", write_all_but_parts)
        clinic.score(heatmaps=True)
    file.unlink()
    (clinic.results / "_heatmaps/left-by-0_3-0123456789ab.jpg").touch()
    next(clinic.results.glob("_heatmaps/kept-*")).unlink()
    clinic.score(heatmaps=True, prune=True)
    names = [file.name.split("-")[0] for file in clinic.results.glob("_heatmaps/*")]
    assert sorted(names) == sorted(["ankle", "elbow", "kept", "case1"] * 2)


def test_erasing_again_finds_a_later_photo_that_only_the_index_turned_away(clinic):
    dermray.erase([clinic.results, clinic.index], patients="patient-ann")
    clinic.put("knee.bmp", 4)
    clinic.score(heatmaps=True), clinic.add("image,diagnosis,patient_id\nknee,nevus,patient-ann\n")
    dermray.erase([clinic.results, clinic.index], patients="patient-ann")
    assert traces_left(clinic, b"knee") == []
