import io
import json

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from dermray import UserError, audit
from dermray.__main__ import app
from dermray.images.thumbnails import as_jpeg, perceptual_hash, shrink
from dermray.model.spec import sha256
from dermray.retrieval import nearest
from dermray.retrieval.vectors import threads_for
from tests.images.textured import photo
from tests.retrieval.archive import Archive

T = Image.Transpose


def scored(folder, photos, vectors=None, **columns):
    files = [
        as_jpeg(image, 90) if isinstance(image, Image.Image) else image for image in photos.values()
    ]
    thumbnails = [shrink(Image.open(io.BytesIO(file))) for file in files]
    return Archive(folder).score(
        list(photos),
        np.random.default_rng(0).normal(size=(len(photos), 8)) if vectors is None else vectors,
        sha256=list(map(sha256, files)),
        phash=list(map(perceptual_hash, thumbnails)),
        thumbnail=list(map(as_jpeg, thumbnails)),
        **columns,
    )


def names(pairs):
    return {(pair.first.image_id, pair.second.image_id) for pair in pairs}


def links(pairs):
    return {pair.first.image_id: (pair.link, pair.second.image_id) for pair in pairs}


def test_identical_files_are_paired_with_the_first_and_conflicts_are_marked(tmp_path):
    archive = scored(tmp_path, {"a": photo(0), "b": photo(1), "c": photo(0), "d": photo(0)})
    tables = archive.tables(list("acd"), label=["mel", "Melanoma", "nv"], lesion_id=[1, 1, 2])
    found = audit(archive.results, tables)
    marks = {p.second.image_id: (p.same_lesion, p.labels_conflict) for p in found.identical}
    assert names(found.identical) == {("a", "c"), ("a", "d")}
    assert marks == {"c": (True, False), "d": (False, True)}
    assert found.near_identical == []


@pytest.mark.parametrize("vignette", [False, True])
def test_resized_recompressed_flipped_and_turned_copies_are_found_and_no_others(tmp_path, vignette):
    changes = [
        lambda image: image.resize((120, 90)),
        lambda image: image.resize((224, 224)),
        lambda image: as_jpeg(image, 25),
        *(lambda image, way=way: image.transpose(way) for way in T),
    ]
    photos = {f"o{n}": photo(n, vignette=vignette) for n in range(len(changes))}
    photos |= {f"c{n}": change(photos[f"o{n}"]) for n, change in enumerate(changes)}
    photos |= {f"alike{n}": photo(100 + n, shape_seed=0, vignette=vignette) for n in range(4)}
    found = audit(scored(tmp_path, photos).results)
    assert names(found.near_identical) == {(f"o{n}", f"c{n}") for n in range(len(changes))}


def test_augmented_copies_leak_by_their_pixels_or_by_their_names(tmp_path):
    photos = {
        "train/a": photo(0),
        "train/b": photo(0).crop((10, 5, 230, 170)),
        "test/c": photo(0).crop((20, 10, 240, 175)).transpose(T.ROTATE_90),
        f"train/d_jpg.rf.{'1' * 32}": photo(1),
        f"test/d_jpg.rf.{'2' * 32}": photo(2),
        f"test/e_jpg.rf.{'3' * 32}": photo(3),
    }
    leaks = audit(scored(tmp_path, photos).results).leaks
    assert {pair.first.image_id[0]: pair.link for pair in leaks} == {
        "c": "near-identical",
        "d": "same original",
    }


def test_against_gives_each_leaked_image_once_with_its_plainest_link(tmp_path):
    train = scored(tmp_path / "train", {f"t{n}": photo(n) for n in range(5)} | {"t5": photo(4)})
    mirrored = photo(1).transpose(T.FLIP_LEFT_RIGHT)
    ours = {"same": photo(0), "flip": mirrored, "mole": photo(7), "kin": photo(8), "new": photo(9)}
    test = scored(tmp_path / "test", ours)
    tables = test.tables(
        ["t0", "t2", "t3", "same", "mole", "kin", "new"],
        lesion_id=["L0", "L2", "L3", "L0", "L2", "L4", "L3"],
        patient_id=["P0", "P2", "P3", "P0", "P2", "P3", "P9"],
    )
    found = audit(test.results, tables, against=train.results)
    assert links(found.leaks) == {
        "same": ("identical", "t0"),
        "flip": ("near-identical", "t1"),
        "mole": ("same lesion", "t2"),
        "kin": ("same patient", "t3"),
    }
    assert (found.images, names(found.identical)) == (5, {("same", "t0")})
    assert any("Without a lesion or patient id" in note for note in found.notes)


def test_leaks_are_sought_between_the_splits_of_one_archive(tmp_path):
    archive = scored(tmp_path, {"a": photo(0), "b": photo(1), "c": photo(2), "d": photo(3)})
    splits, lesions = ["test", "train", "train", "train"], ["l1", "L1", "L2", "L2"]
    found = audit(archive.results, archive.tables(list("abcd"), split=splits, lesion_id=lesions))
    assert (found.sides, links(found.leaks)) == (["train", "test"], {"a": ("same lesion", "b")})


def test_folders_named_for_splits_are_sides(tmp_path):
    photos = {"train/mel/a": photo(0), "train/nv/b": photo(1), "val/nv/c": photo(0)}
    found = audit(scored(tmp_path, photos).results)
    assert (found.sides, links(found.leaks)) == (["train", "validation"], {"c": ("identical", "a")})
    assert found.leaks[0].labels_conflict


def test_an_archive_of_unreadable_images_has_no_findings(tmp_path):
    archive = Archive(tmp_path).score(["bad"], [[0] * 8], status=["error"], sha256=[None])
    found = audit(archive.results, report=tmp_path / "audit.html")
    assert (found.images, found.unreadable, found.identical) == (0, 1, [])


def test_the_page_may_not_be_written_into_either_results(tmp_path):
    ours, theirs = (scored(tmp_path / name, {name: photo(0)}).results for name in "ab")
    for folder in (ours, theirs):
        with pytest.raises(UserError, match="is inside"):
            audit(ours, against=theirs, report=folder / "audit.html")


def test_what_could_not_be_checked_is_not_reported_as_clean(tmp_path):
    archive = scored(tmp_path, {"a": photo(0)})
    archive.score(["bad"], [[0] * 8], status=["error"], sha256=[None])
    found = audit(archive.results, report=tmp_path / "audit.html")
    assert [count for _, count in found.tally()] == [None, 0, 0, None]
    assert (found.images, found.unreadable, len(found.notes)) == (1, 1, 2)
    with pytest.raises(UserError, match="itself"):
        audit(archive.results, against=archive.results)


@pytest.mark.parametrize("exact_cases", [10_000, pytest.param(100, marks=pytest.mark.slow)])
def test_a_wrong_label_is_doubted_though_its_own_lesion_repeats_it(
    tmp_path, monkeypatch, exact_cases
):
    monkeypatch.setattr(nearest, "EXACT_VALUES", exact_cases * 8)
    random, ids = np.random.default_rng(0), [f"n{n}" for n in range(90)]
    archive = Archive(tmp_path).score(
        ids,
        np.eye(8)[np.arange(90) // 45] + random.normal(0, 0.05, (90, 8)),
        thumbnail=[as_jpeg(Image.new("RGB", (8, 8)))] * 90,
    )
    # 0 and 1 are one lesion. 2 is of a class too rare to judge, and 45 is only spelled otherwise.
    labels = ["mel", "mel", "df", *["nv"] * 42, "Melanoma", *["mel"] * 44]
    with threads_for(1):
        found = audit(
            archive.results, archive.tables(ids, label=labels, lesion_id=["n1", *ids[1:]])
        )
    assert {d.image.image_id: d.suggested for d in found.doubtful_labels} == {
        "n0": "nv",
        "n1": "nv",
    }


def test_the_command_prints_a_table_or_json_and_the_page_keeps_names_as_text(tmp_path):
    archive = scored(tmp_path, {"<b>[red]x": photo(0), "y": photo(0)})
    command = ["audit", str(archive.results)]
    table = CliRunner().invoke(app, [*command, "--report", str(tmp_path / "audit.html")])
    assert "<b>[red]x.jpg" in table.stdout
    page = (tmp_path / "audit.html").read_text()
    assert "&lt;b&gt;[red]x.jpg" in page
    assert page.count("data:image/jpeg;base64,/9j/") == 2
    (pair,) = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)["identical"]
    assert (pair["first"]["path"], pair["second"]["path"]) == ("<b>[red]x.jpg", "y.jpg")
