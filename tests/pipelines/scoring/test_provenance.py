"""No row is lost to another source, or to an absence that may be an accident."""

import json
import os
import shutil

import pytest

from dermray import UserError
from tests.clinic import Clinic, hash_of, photo


@pytest.fixture
def clinic(tmp_path):
    clinic = Clinic(tmp_path)
    for number, path in enumerate(["x.bmp", "y.bmp", "share/2020/z.bmp"]):
        clinic.put(path, number)
    return clinic


@pytest.fixture
def other(tmp_path):
    return Clinic(tmp_path / "other")


def test_another_source_may_not_overwrite_a_row(clinic, other):
    clinic.score()
    stat = (clinic.photos / "x.bmp").stat()
    os.utime(other.put("x.bmp", 7), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    with pytest.raises(UserError, match=f"holds x.bmp of {clinic.photos}.*its own --out"):
        clinic.score(source=other.photos)
    assert clinic.rows("sha256")["x.bmp"] == hash_of(photo(0))


def test_each_source_replaces_and_prunes_only_its_own_rows(clinic, other):
    clinic.score()
    other.put("v.bmp", 7), other.put("w.bmp", 8)
    clinic.score(source=other.photos, prune=True)
    (other.photos / "w.bmp").unlink()
    assert clinic.score(source=other.photos, prune=True).vanished == 1
    assert clinic.score(prune=True).vanished == 0
    assert clinic.rows("status").keys() == {"x.bmp", "y.bmp", "share/2020/z.bmp", "v.bmp"}
    other.put("x.bmp", 9)
    with pytest.raises(UserError, match=r"holds x\.bmp"):
        clinic.score(source=other.photos)


def test_a_file_of_the_source_may_be_scored_again_alone_or_from_a_list(clinic):
    clinic.score()
    (tonight := clinic.photos / "tonight.txt").write_text("y.bmp\n")
    for number, source in [(7, clinic.photos / "y.bmp"), (8, tonight), (9, clinic.photos)]:
        clinic.put("y.bmp", number)
        assert clinic.score(source=source, prune=True).vanished == 0
        assert clinic.rows("sha256")["y.bmp"] == hash_of(photo(number))


def test_a_source_that_moved_is_the_same_source(clinic, other):
    clinic.score()
    shutil.move(clinic.photos, other.photos)
    other.put("x.bmp", 7)
    (other.photos / "y.bmp").rename(other.photos / "renamed.bmp")
    summary = clinic.score(source=other.photos, prune=True)
    assert (summary.scored, summary.vanished) == (2, 1)
    assert clinic.rows("sha256")["x.bmp"] == hash_of(photo(7))


@pytest.mark.parametrize("absence", ["dangling link", "empty mount point", "cluttered mount point"])
def test_a_share_that_is_away_for_a_night_loses_nothing(clinic, absence):
    share, server, away = clinic.photos / "share", clinic.folder / "server", clinic.folder / "away"
    share.rename(server)
    share.symlink_to(server)
    clinic.score("image,patient_id\nz,P1\n")
    clinic.build("image,diagnosis\nx,nevus\nz,melanoma\n")
    server.rename(away)
    if absence == "empty mount point":
        server.mkdir()
    elif absence == "cluttered mount point":
        (server / "incoming").mkdir(parents=True), (server / "Thumbs.db").touch()
    (clinic.photos / "y.bmp").unlink()
    clinic.score(prune=True), clinic.add()
    shutil.rmtree(server, ignore_errors=True)
    away.rename(server)
    clinic.score(prune=True), clinic.add()
    assert clinic.cases("label") == {"x.bmp": "nevus", "share/2020/z.bmp": "melanoma"}
    assert clinic.rows("patient_id") == {"x.bmp": None, "share/2020/z.bmp": "P1"}


def test_a_copy_elsewhere_is_no_sign_that_a_shares_photo_has_moved(clinic):
    shutil.copy2(on_share := clinic.photos / "share/2020/z.bmp", clinic.photos / "copy.bmp")
    clinic.score()
    on_share.unlink()
    assert clinic.score(prune=True).vanished == 0


def test_a_linked_photo_that_is_away_for_a_night_keeps_its_case(clinic):
    link, server, away = clinic.photos / "x.bmp", clinic.folder / "x.bmp", clinic.folder / "away"
    link.rename(server)
    link.symlink_to(server)
    clinic.score(), clinic.build("image,diagnosis\nx,nevus\n")
    for old, new in [(server, away), (away, server)]:
        old.rename(new)
        clinic.score(prune=True), clinic.add()
    assert clinic.cases("label")["x.bmp"] == "nevus"


def test_an_emptied_folder_is_pruned_once_it_is_deleted_or_its_files_turn_up(clinic, capsys):
    clinic.put("old/moved.bmp", 7)
    clinic.score()
    (clinic.photos / "old/moved.bmp").rename(clinic.photos / "moved.bmp")
    (clinic.photos / "share/2020/z.bmp").unlink()
    summary = clinic.score(prune=True)
    assert (summary.vanished, summary.out_of_reach) == (1, 1)
    assert "delete their emptied folder" in capsys.readouterr().err
    shutil.rmtree(clinic.photos / "share")
    clinic.score(prune=True)
    assert clinic.rows("status").keys() == {"x.bmp", "y.bmp", "moved.bmp"}


def test_a_source_that_shares_most_photos_with_another_is_not_that_source(clinic, other):
    clinic.score()
    shutil.copytree(clinic.photos, other.photos)
    other.put("x.bmp", 7)
    with pytest.raises(UserError, match=r"holds x\.bmp"):
        clinic.score(source=other.photos)
    (other.photos / "x.bmp").unlink()
    summary = clinic.score(source=other.photos, prune=True)
    assert (summary.scored, summary.vanished) == (0, 0)
    other.put("y.bmp", 8)  # its row is now this source's, where it was last seen
    clinic.score(source=other.photos)
    assert [clinic.rows("sha256")[f"{n}.bmp"] for n in "xy"] == [hash_of(photo(n)) for n in (0, 8)]


def test_a_source_may_move_back(clinic, other):
    clinic.score()
    shutil.copytree(clinic.photos, other.photos)
    clinic.score(source=other.photos)
    shutil.rmtree(other.photos)
    clinic.put("x.bmp", 7)
    assert clinic.score().scored == 1


def test_only_what_dermray_wrote_is_left_out_of_a_source(clinic, other):
    other.put("v.bmp", 7)
    other.score(heatmaps=True), other.build()
    for store in (other.results, other.index):
        shutil.copytree(store, clinic.photos / store.name)
    shutil.copy(other.results / "_manifest.json", clinic.photos / "share")
    clinic.put("results/mine.bmp", 8), clinic.put("site/_lock", b""), clinic.put("site/w.bmp", 9)
    clinic.score()
    mine = {"x.bmp", "y.bmp", "share/2020/z.bmp", "results/mine.bmp", "site/w.bmp"}
    assert clinic.rows("status").keys() == mine


def test_rows_of_an_unrecorded_source_go_to_the_folder_that_holds_their_files(clinic, other):
    clinic.score()
    manifest = json.loads((file := clinic.results / "_manifest.json").read_text())
    file.write_text(json.dumps(manifest | {"sources": []}))
    other.put("x.bmp", 7)
    with pytest.raises(UserError, match=r"holds x\.bmp of another source"):
        clinic.score(source=other.photos)
    clinic.put("x.bmp", 8), shutil.rmtree(clinic.photos / "share")
    summary = clinic.score(prune=True)
    assert (summary.scored, summary.vanished) == (1, 1)
