import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from dermray import Tables, UserError, add_to_index, build_index, open_index, remove_from_index
from dermray.model.folder import Model, open_model
from dermray.results import ResultsManifest
from dermray.retrieval import draft
from dermray.retrieval.manifest import IndexManifest
from dermray.storage.store import Writer
from tests.retrieval.archive import Archive, sha256_of, thumbnail_of

NAMES = ["ann-1", "ann-2", "ann-3", "bob-1", "bob-2", "cat-1"]
LESIONS = ["mole-a", "mole-a", "mole-b", "mole-c", "mole-c", "mole-d"]
PATIENTS = ["patient-ann"] * 3 + ["patient-bob"] * 2 + ["patient-cat"]
LABELS = ["rarity", "rarity", "nv", "mel", "mel", "nv"]
VECTORS = np.random.default_rng(0).normal(size=(12, 8)).astype(np.float32)


@pytest.fixture
def archive(tmp_path):
    archive = Archive(tmp_path / "archive")
    return archive.score(NAMES, VECTORS[:6], lesion_id=LESIONS, patient_id=PATIENTS)


@pytest.fixture
def index(archive, tmp_path):
    tables = archive.tables(NAMES, label=LABELS, dx_type=["histo"] * 6)
    build_index(archive.results, tmp_path / "index", tables)
    return tmp_path / "index"


def held(index):
    found = open_index(index).search(VECTORS[:1], 1000, distinct=False)[0]
    return {case.image_id: case for case in found}


def files(folder):
    return {file.name for file in folder.rglob("*") if file.is_file()}


def test_adding_the_same_results_again_changes_no_file(archive, index):
    before, version = files(index), open_index(index).version
    summary = add_to_index(index, archive.results)
    assert (summary.cases, summary.added, summary.revised, summary.removed) == (6, 0, 0, 0)
    assert (files(index), open_index(index).version) == (before, version)


def test_add_writes_only_the_new_cases_and_old_ones_keep_their_records(archive, index):
    before = files(index)
    archive.score(["new"], VECTORS[6:7])
    summary = add_to_index(index, archive.results, archive.tables(["new"], label=["bcc"]))
    assert (summary.added, summary.revised) == (1, 0)
    assert before < files(index)
    labels = {name: case.label for name, case in held(index).items()}
    assert labels == dict(zip(NAMES, LABELS, strict=True)) | {"new": "bcc"}


def test_a_corrected_diagnosis_does_not_inherit_the_old_ones_confirmation(archive, index):
    before = files(index)
    add_to_index(index, archive.results, archive.tables(["bob-1"], label=["nv"]))
    case = held(index)["bob-1"]
    assert (case.label, case.malignant, case.confirmation) == ("nv", False, None)
    assert held(index)["bob-2"].confirmation == "histopathology"
    assert [name.rpartition(".")[2] for name in files(index) - before] == ["arrow"]


def test_an_image_is_held_once_whatever_its_name_or_results(archive, index, tmp_path):
    archive.score(["a-copy"], VECTORS[:1], sha256=[sha256_of("ann-1")])
    add_to_index(index, archive.results)
    other = Archive(tmp_path / "other")
    other.score(["again", "fresh"], VECTORS[[0, 7]], sha256=[sha256_of("ann-1"), sha256_of("f")])
    add_to_index(index, other.results)
    assert held(index).keys() == {*NAMES, "fresh"}


def test_of_two_identical_files_the_labelled_one_is_kept(tmp_path):
    archive = Archive(tmp_path).score(["x", "y"], VECTORS[[0, 0]], sha256=[sha256_of("x")] * 2)
    build_index(archive.results, tmp_path / "index", archive.tables(["y"], label=["mel"]))
    assert {name: case.label for name, case in held(tmp_path / "index").items()} == {"y": "mel"}


def test_add_drops_what_was_pruned_from_that_results_alone(archive, index, tmp_path):
    add_to_index(index, Archive(tmp_path / "other").score(["far"], VECTORS[7:8]).results)
    archive.prune(["ann-3"])
    assert add_to_index(index, archive.results).removed == 1
    assert held(index).keys() == {*NAMES, "far"} - {"ann-3"}
    add_to_index(index, archive.score(["ann-3"], VECTORS[2:3]).results)
    assert "ann-3" in held(index)


def test_results_that_were_pruned_to_nothing_empty_the_index(archive, index):
    archive.prune(NAMES)
    assert add_to_index(index, archive.results).cases == 0


def test_a_changed_file_replaces_its_vector(archive, index):
    add_to_index(index, archive.score(["cat-1"], VECTORS[:1], sha256=[sha256_of("new")]).results)
    assert len(held(index)) == 6
    assert held(index)["cat-1"].distance == pytest.approx(0, abs=1e-6)


def test_images_that_could_not_be_scored_are_left_out(archive, index):
    archive.score(["bad"], VECTORS[:1], status=["error"], embedding=[None], sha256=[None])
    assert add_to_index(index, archive.results).cases == 6


def test_the_conditions_of_a_build_hold_for_later_adds(tmp_path):
    archive = Archive(tmp_path).score(["a", "b"], VECTORS[:2], split=["train", "test"])
    build_index(archive.results, index := tmp_path / "index", where="split=train")
    add_to_index(index, archive.score(["c", "d"], VECTORS[2:4], split=["train", "test"]).results)
    assert held(index).keys() == {"a", "c"}
    add_to_index(index, archive.results, where="split=test")
    assert held(index).keys() == {"b", "d"}


def test_a_rebuild_keeps_the_conditions_until_it_is_told_to_take_all(archive, tmp_path):
    tables = archive.tables(NAMES, label=LABELS, consent=["yes"] * 2 + ["no"] * 4)
    build_index(archive.results, index := tmp_path / "index", tables, where="consent=yes")
    assert build_index(archive.results, index, tables).cases == 2
    rescored = Archive(tmp_path / "rescored").score(NAMES, VECTORS[:6])
    assert build_index(rescored.results, index, tables, replace=True).cases == 2
    more = Archive(tmp_path / "more").score(["new", "unwilling"], VECTORS[6:8])
    answers = more.tables(["new", "unwilling"], consent=["yes", "no"])
    assert add_to_index(index, more.results, answers).added == 1
    assert add_to_index(index, more.results, where="all").added == 1
    with pytest.raises(UserError, match="only with consent=yes"):
        build_index(archive.results, index, tables, replace=True)
    assert build_index(archive.results, index, tables, where="all", replace=True).cases == 6


def test_a_file_that_is_locked_for_a_night_keeps_its_case_but_not_against_consent(
    archive, tmp_path
):
    tables = archive.tables(NAMES, label=LABELS, consent=["yes"] * 6)
    build_index(archive.results, index := tmp_path / "index", tables, where="consent=yes")
    failed = {"status": ["error"] * 4, "embedding": [None] * 4, "sha256": [None] * 4}
    names = ["ann-1", "bob-1", "cat-1", "new"]
    archive.score(names, VECTORS[:4], retry=[True, True, False, True], **failed)
    add_to_index(index, archive.results, archive.tables(["ann-1"], label=["nv"], consent=["no"]))
    assert held(index).keys() == {"ann-2", "ann-3", "bob-1", "bob-2", "cat-1"}
    assert held(index)["bob-1"].label == "mel"


def test_a_label_map_renames_folders(tmp_path):
    archive = Archive(tmp_path).score(["Muttermal/a", "mel/b", "tuesday/c"], VECTORS[:3])
    (tmp_path / "map.csv").write_text("name,merged_into\nMuttermal,mole of ours\n")
    build_index(archive.results, tmp_path / "index", Tables(label_map=tmp_path / "map.csv"))
    labels = {name: case.label for name, case in held(tmp_path / "index").items()}
    assert labels == {"a": "mole of ours", "b": "mel", "c": None}


def test_a_build_can_choose_by_any_column_of_the_tables(archive, tmp_path):
    tables = archive.tables(NAMES, label=LABELS, consent=["Yes", "yes", "no", "no", "no", None])
    build_index(archive.results, tmp_path / "index", tables, where="consent=yes")
    assert held(tmp_path / "index").keys() == {"ann-1", "ann-2"}
    with pytest.raises(UserError, match="consent"):
        add_to_index(tmp_path / "index", archive.results)


def test_a_table_of_changes_drops_only_the_cases_that_it_rules_out(archive, tmp_path):
    tables = archive.tables(NAMES, label=LABELS, consent=["yes"] * 3 + ["no"] * 3)
    build_index(archive.results, index := tmp_path / "index", tables, where="consent=yes")
    archive.score(["new", "unasked"], VECTORS[6:8])
    add_to_index(index, archive.results, archive.tables(["new"], label=["nv"], consent=["yes"]))
    assert held(index).keys() == {"ann-1", "ann-2", "ann-3", "new"}
    add_to_index(index, archive.results, archive.tables(["ann-3"], label=["nv"], consent=["no"]))
    assert held(index).keys() == {"ann-1", "ann-2", "new"}
    tables = archive.tables(["new"], label=["nv"], ward=["east"])
    add_to_index(index, archive.results, tables, where="ward=east")
    assert held(index).keys() == {"new"}


def test_a_file_moved_to_another_folder_takes_its_diagnosis(tmp_path):
    archive = Archive(tmp_path).score(["nv/a", "nv/b", "mel/c"], VECTORS[:3])
    build_index(archive.results, index := tmp_path / "index")
    add_to_index(index, archive.results, archive.tables(["b"], label=["bcc"]))
    archive.prune(["nv/a"])
    add_to_index(index, archive.score(["mel/a"], VECTORS[:1], sha256=[sha256_of("nv/a")]).results)
    labels = {name: (case.label, case.malignant) for name, case in held(index).items()}
    assert labels == {"a": ("mel", True), "b": ("bcc", True), "c": ("mel", True)}


def test_folders_give_labels_only_where_they_name_a_diagnosis(tmp_path):
    archive = Archive(tmp_path).score(["mel/a", "Nevus/b", "tuesday/c"], VECTORS[:3])
    build_index(archive.results, tmp_path / "index")
    labels = {name: case.label for name, case in held(tmp_path / "index").items()}
    assert labels == {"a": "mel", "b": "Nevus", "c": None}


def test_vectors_of_another_model_are_refused(index, tmp_path):
    other = Archive(tmp_path / "other", model="other").score(["x"], VECTORS[:1])
    with pytest.raises(UserError, match="another model"):
        add_to_index(index, other.results)
    assert len(held(index)) == 6


def test_out_of_fold_results_are_refused(archive, tmp_path):
    with Writer(archive.results, ResultsManifest) as store:
        store.commit(store.manifest.model_copy(update={"out_of_fold": True}))
    with pytest.raises(UserError, match="several folds"):
        build_index(archive.results, tmp_path / "index")


def test_a_model_that_moved_must_be_named_and_be_the_same(archive, tmp_path):
    shutil.move((archive.folder / "model").path, tmp_path / "moved")
    with pytest.raises(UserError, match="--model"):
        build_index(archive.results, tmp_path / "index")
    other = Archive(tmp_path / "other", model="other").folder / "model"
    with pytest.raises(UserError, match="is not the model"):
        build_index(archive.results, tmp_path / "index", model=other)
    assert build_index(archive.results, tmp_path / "index", model=tmp_path / "moved").cases == 6


def test_an_index_and_its_results_outlast_their_models_replacement(archive, tmp_path):
    """As when an upgrade ships another starter."""
    (archive.folder / "model" / "README.md").write_bytes(b"Its licence")
    build_index(archive.results, index := tmp_path / "index")
    copy = open_index(index).model.folder
    newer = Archive(tmp_path / "newer", model="newer").score(NAMES, VECTORS[6:])
    Model(newer.spec).save(archive.folder / "model")

    assert add_to_index(index, archive.score(["new"], VECTORS[6:7]).results).added == 1
    assert build_index(archive.results, index).cases == 7
    assert (open_model(copy).spec, open_model(copy).card()) == (archive.spec, "Its licence")
    with pytest.raises(UserError, match=f"--model {copy}\n.* --replace"):
        add_to_index(index, newer.results)
    with pytest.raises(UserError, match=r"been replaced\. Score the images again"):
        build_index(archive.results, tmp_path / "second")
    assert build_index(archive.results, tmp_path / "second", model=copy).cases == 7
    build_index(newer.results, index, replace=True)
    assert (open_index(index).model.spec, list(copy.walk())) == (newer.spec, [])


def test_a_build_replaces_other_results_only_when_told_and_erasures_last(index, tmp_path):
    remove_from_index(index, patients="patient-ann")
    other = Archive(tmp_path / "other", model="other").score(NAMES, VECTORS[:6])
    with pytest.raises(UserError, match="--replace"):
        build_index(other.results, index)
    build_index(other.results, index, replace=True)
    assert held(index).keys() == {"bob-1", "bob-2", "cat-1"}


def test_no_byte_of_an_erased_patient_is_left(archive, place):
    build_index(archive.results, place, archive.tables(NAMES, label=LABELS), metric="euclidean")
    traces = [b"ann-", b"patient-ann", b"mole-a", b"rarity", thumbnail_of("ann-1")]
    traces += [vector.tobytes() for vector in VECTORS[:3]]

    def left():
        stored = b"".join((place / entry.path).read_bytes() for entry in place.walk())
        return [trace for trace in traces if trace in stored]

    assert left() == traces
    assert remove_from_index(place, patients="Patient-Ann").removed == 3
    assert left() == []
    index = open_index(place)
    assert [index.thumbnail(case) for case in held(index).values()] == list(
        map(thumbnail_of, held(index))
    )


@pytest.mark.parametrize(
    ("what", "gone"),
    [
        ({"images": "ann-1"}, {"ann-1", "renamed"}),
        ({"lesions": "mole-a"}, {"ann-1", "ann-2", "renamed", "same-mole", "unclaimed"}),
        (
            {"patients": "patient-ann"},
            {"ann-1", "ann-2", "ann-3", "renamed", "same-mole", "unclaimed", "new-mole"},
        ),
    ],
)
def test_add_brings_back_nothing_that_was_erased(archive, index, what, gone):
    remove_from_index(index, **what)
    names = ["renamed", "same-mole", "unclaimed", "new-mole", "namesake"]
    archive.score(
        names,
        VECTORS[6:11],
        sha256=list(map(sha256_of, ["ann-1", *names[1:]])),
        lesion_id=[None, "mole-a", "mole-a", "mole-z", "mole-a"],
        patient_id=[None, "patient-ann", None, "PATIENT-ANN", "patient-dan"],
    )
    add_to_index(index, archive.results)
    assert held(index).keys() == {*NAMES, *names} - gone


def test_a_later_photo_of_an_erased_patient_stays_out_without_its_table(archive, index):
    remove_from_index(index, patients="patient-ann")
    archive.score(["later"], VECTORS[6:7])
    add_to_index(index, archive.results, archive.tables(["later"], patient_id=["patient-ann"]))
    add_to_index(index, archive.results)
    assert held(index).keys() == {"bob-1", "bob-2", "cat-1"}


def test_erasing_a_patient_spares_anothers_lesion_of_the_same_id(tmp_path):
    archive = Archive(tmp_path)
    archive.score(["a", "b", "c"], VECTORS[:3], lesion_id=["1"] * 3, patient_id=["p", None, "q"])
    build_index(archive.results, index := tmp_path / "index")
    remove_from_index(index, patients="p")
    add_to_index(index, archive.results)
    assert held(index).keys() == {"c"}


def test_a_case_that_turns_out_to_be_an_erased_patients_leaves(archive, index):
    remove_from_index(index, patients="patient-ann")
    add_to_index(index, archive.score(["cat-1"], VECTORS[5:6], patient_id=["patient-ann"]).results)
    assert held(index).keys() == {"bob-1", "bob-2"}


def test_remove_rewrites_only_the_segments_that_held_the_patient(archive, index):
    before = files(index)
    add_to_index(index, archive.score(["x", "y"], VECTORS[6:8], patient_id=["x", "y"]).results)
    remove_from_index(index, patients="x")
    assert before < files(index)


def test_an_id_that_fits_nothing_or_several_removes_nothing(tmp_path):
    archive = Archive(tmp_path)
    archive.score(["a/1", "b/1"], VECTORS[:2], lesion_id=["L", "L"], patient_id=["p", "q"])
    build_index(archive.results, index := tmp_path / "index")
    for what, message in [
        ({"patients": ["p", "nobody"]}, "no patient 'nobody'"),
        ({"images": "1"}, "fits 2 cases"),
        ({"lesions": "L"}, "--lesion p/L"),
        ({}, "Say what to remove"),
    ]:
        with pytest.raises(UserError, match=message):
            remove_from_index(index, **what)
    assert remove_from_index(index, images="a/1.jpg").cases == 1
    assert remove_from_index(index, lesions="q/L").cases == 0


def test_many_small_adds_do_not_leave_many_segments(archive, index):
    for number in range(12):
        add_to_index(index, archive.score([f"n{number}"], VECTORS[number : number + 1]).results)
    opened = open_index(index)
    assert len(opened.manifest.segments) <= 8
    assert all(opened.thumbnail(case) == thumbnail_of(name) for name, case in held(opened).items())
    assert len(opened) == 18


def test_a_second_writer_is_refused(archive, index):
    with Writer(index, IndexManifest), pytest.raises(UserError, match="writ"):
        add_to_index(index, archive.results)


def test_a_mistyped_index_is_not_created(archive, tmp_path):
    with pytest.raises(UserError, match="holds no index"):
        add_to_index(tmp_path / "slip", archive.results)
    assert not (tmp_path / "slip").exists()


KILLED_AT = """
import os, signal, sys, dermray
from dermray.storage.locations import Location
from dermray.storage.store import Writer
def die(*_): os.kill(os.getpid(), signal.SIGKILL)
if sys.argv[2] == "commit": Writer.commit = die
else: Location.delete = die
dermray.remove_from_index(sys.argv[1], patients="patient-ann")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("moment", "cases"), [("commit", 6), ("clearing up", 3)])
def test_a_killed_writer_leaves_the_old_index_or_the_new(archive, index, moment, cases):
    command = [sys.executable, "-c", KILLED_AT, os.fspath(index), moment]
    assert subprocess.run(command, timeout=600).returncode == -signal.SIGKILL
    assert len(held(index)) == cases
    assert add_to_index(index, archive.results).cases == cases
    assert len(files(index / "_segments")) == 3


def test_a_build_writes_each_segment_as_it_fills(tmp_path, monkeypatch):
    monkeypatch.setattr(draft, "SEGMENT_ROWS", 2)
    archive = Archive(tmp_path)
    for first in (0, 2, 4):
        archive.score(NAMES[first : first + 2], VECTORS[first : first + 2])
    build_index(archive.results, tmp_path / "index")
    assert [s.rows for s in open_index(tmp_path / "index").manifest.segments] == [2, 2, 2]
