import gzip
import io
import itertools
import os
import pickle
import random
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from types import SimpleNamespace

import pytest

from dermray.errors import ImageError, StorageError, UserError
from dermray.images import path_tables
from dermray.images.sources import image_files, open_sources
from dermray.storage.locations import Location

IMAGES = {
    "MEL/a.JPG": b"first" * 40,
    "MEL/with space.v2.png": b"second",
    "NV/a.JPG": b"third",
    "NV/deep/родинка 痣.jpeg": b"fourth",
    "dicom/1.2.840.17": b"fifth",
    "empty.jpg": b"",
    "wrong.dat": b"sixth",
}
CLUTTER = dict.fromkeys(
    ["__MACOSX/MEL/a.JPG", "MEL/._a.JPG", ".cache/b.jpg", "LICENSE", "NV/LICENSE.txt", "truth.csv"],
    b"clutter",
)
NOISE = {f"{number}.jpg": random.Random(number).randbytes(20_480) for number in range(4)}


def zipped(files, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def tarred(files, compression=""):
    """A text in place of bytes makes a hard link to that name."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(f"./{name}")
            if isinstance(data, str):
                info.type, info.linkname, data = tarfile.LNKTYPE, f"./{data}", b""
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def fill(folder, files):
    for name, data in files.items():
        (Location.of(folder) / name).write_bytes(data)
    return folder


def read_all(source, **options):
    """Each image's bytes, or its error's text, as a worker that was sent its row gets them."""

    def outcome(row):
        try:
            return image_files(pickle.loads(pickle.dumps(row)))[0].read()
        except ImageError as error:
            return str(error)

    with open_sources([source], **options) as table:
        paths = table["path"].to_pylist()
        assert len(set(paths)) == len(paths)
        return {path: outcome(table.slice(row, 1)) for row, path in enumerate(paths)}


def listed(sources, name):
    with open_sources(sources) as table:
        return table[name].to_pylist()


def test_a_folder_gives_its_images_in_order_without_the_clutter(place):
    assert list(read_all(fill(place, CLUTTER | IMAGES)).items()) == list(IMAGES.items())
    ids = ["a", "with space.v2", "a", "родинка 痣", "1.2.840.17", "empty", "wrong"]
    assert listed([place], "image_id") == ids
    assert listed([place], "size") == [200, 6, 5, 6, 5, 0, 5]


@pytest.mark.parametrize(
    ("name", "pack", "how"),
    [
        ("stored.zip", zipped, zipfile.ZIP_STORED),
        ("deflated.ZIP", zipped, zipfile.ZIP_DEFLATED),
        ("bzip2.zip", zipped, zipfile.ZIP_BZIP2),
        ("lzma.zip", zipped, zipfile.ZIP_LZMA),
        ("a.tar", tarred, ""),
        ("a.tar.gz", tarred, "gz"),
        ("a.tar.xz", tarred, "xz"),
        ("unpacked by the browser.tgz", tarred, ""),
    ],
)
def test_an_archive_gives_what_its_folder_would(place, name, pack, how):
    fill(place, {name: pack(CLUTTER | IMAGES, how)})
    assert read_all(place / name) == IMAGES
    assert read_all(place) == {f"{name}/{path}": data for path, data in IMAGES.items()}


def test_a_single_file_is_a_source(place):
    assert read_all(fill(place, IMAGES) / "NV/a.JPG") == {"a.JPG": b"third"}


def test_an_empty_source_is_empty_and_a_missing_one_an_error(tmp_path):
    fill(tmp_path, {"a.zip": zipped({}), "b.tar": tarred({}), "c.tgz": tarred({}, "gz")})
    assert read_all(tmp_path) == {}
    with pytest.raises(UserError, match="typo does not exist"):
        read_all(tmp_path / "typo")


def test_sources_get_short_distinct_names(tmp_path):
    names = ["ham/images", "isic/images", "clinic"]
    folders = [fill(tmp_path / name, {"a.jpg": b"a"}) for name in names]
    assert listed([*folders, folders[0]], "source") == names


def test_dermrays_own_output_is_no_input_but_another_programs_folder_is(place):
    ours = {
        "_manifest.json": b'{"format": "dermray-results", "version": 1}',
        "_heatmaps/a-0123456789ab.jpg": b"",
    }
    fill(place / "out", ours)
    fill(place, {"a/_manifest.json": b'{"n": 1}', "a/a.jpg": b"a", "b/_lock": b"", "b/b.jpg": b"b"})
    assert read_all(place) == {"a/a.jpg": b"a", "b/b.jpg": b"b"}


def test_folders_that_link_to_each_other_give_each_photo_once(tmp_path):
    source = fill(tmp_path / "set", {f"{name}/1.jpg": name.encode() for name in ("a", "b", ".c")})
    fill(tmp_path, {"share/1.jpg": b"shared", "stranger.jpg": b""})
    for folder, target in itertools.permutations(("a", "b", ".c"), 2):
        (source / folder / f"to_{target}").symlink_to(source / target)
    for name, target in {"x": "../share", "y": "../share", "up": "..", "away": "../gone"}.items():
        (source / name).symlink_to(target)
    assert read_all(source) == {
        "a/1.jpg": b"a",
        "a/to_.c/1.jpg": b".c",
        "away": "the file does not exist",
        "b/1.jpg": b"b",
        "x/1.jpg": b"shared",
    }


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(("name", "pack"), [("a.zip", zipped), ("a.tar", tarred)])
def test_two_members_of_one_name_are_both_read(tmp_path, name, pack):
    twins = SimpleNamespace(items=lambda: [("a.jpg", b"1"), ("b.jpg", b"2"), ("a.jpg", b"3")])
    fill(tmp_path, {name: pack(twins)})
    assert read_all(tmp_path / name) == {"a.jpg#1": b"1", "b.jpg": b"2", "a.jpg#2": b"3"}
    assert listed([tmp_path / name], "image_id") == ["a", "b", "a"]


@pytest.mark.parametrize("name", ["{}.jpg", "{}.txt"])
def test_a_small_tar_that_would_fill_the_disk_is_refused(tmp_path, name):
    """Gzip streams can be joined, so 4 GB of zeros takes no time to make."""
    header = tarfile.TarInfo()
    header.size, zeros = 2**23, gzip.compress(bytes(2**23))
    with (tmp_path / "a.tar.gz").open("wb") as file:
        for number in range(500):
            header.name = name.format(number)
            file.write(gzip.compress(header.tobuf()) + zeros)
    with pytest.raises(UserError, match="could fill the disk"):
        read_all(tmp_path / "a.tar.gz")


def test_a_killed_run_leaves_no_unpacked_photo(tmp_path, monkeypatch):
    scratch = tmp_path / "tmp"
    scratch.mkdir()
    source = fill(tmp_path, {"a.tgz": tarred({"a.jpg": b"photo"}, "gz")}) / "a.tgz"
    code = (
        "import os, sys, dermray\nwith dermray.open_sources(sys.argv[1:]): os.kill(os.getpid(), 9)"
    )
    run = subprocess.run([sys.executable, "-c", code, source], env=os.environ | {"TMPDIR": scratch})
    assert run.returncode == -9
    if sys.platform == "linux":
        assert not [path for path in scratch.rglob("*") if path.is_file()]

    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    with open_sources([source]) as running:
        read_all(source)
        assert image_files(running)[0].read() == b"photo"
    assert not list(scratch.iterdir())


def test_a_name_that_is_not_utf8_is_still_read(tmp_path):
    fill(tmp_path, {os.fsdecode(b"caf\xe9.jpg"): b"a"})
    assert read_all(tmp_path) == {"caf\\xe9.jpg": b"a"}


def test_zips_made_by_windows_and_macos_keep_their_names(tmp_path):
    data = zipped({"MEL\\a.jpg": b"a", "nXXvus.jpg": b"b"}).replace(b"XX", "æ".encode())
    fill(tmp_path, {"a.zip": data})
    assert read_all(tmp_path / "a.zip") == {"MEL/a.jpg": b"a", "nævus.jpg": b"b"}


@pytest.mark.parametrize("compression", ["", "gz"])
def test_a_link_in_a_tar_gives_its_target(tmp_path, compression):
    fill(tmp_path, {"a.tar": tarred({"a.jpg": b"a", "b.jpg": "a.jpg"}, compression)})
    assert read_all(tmp_path / "a.tar") == {"a.jpg": b"a", "b.jpg": b"a"}


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
def test_only_a_changed_member_gets_a_new_version(tmp_path, name):
    def versions(second):
        files = {"a.jpg": b"same", "b.jpg": second}
        fill(tmp_path, {name: zipped(files) if name == "a.zip" else tarred(files, "gz")})
        return listed([tmp_path], "version")

    before, after = versions(b"old"), versions(b"new")
    assert (before[0] == after[0], before[1] == after[1]) == (True, False)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.zip", zipped(NOISE)[:50_000]),
        ("a.zip", b""),
        ("a.tar", tarred(NOISE)[:50_000]),
        ("a.tar", tarred(NOISE)[: 2 * (512 + 20_480)]),
        ("a.tar", tarred(NOISE).replace(b"./2.jpg", b"garbled")),
        ("a.tgz", tarred(NOISE, "gz")[:50_000]),
        ("a.tgz", tarred(NOISE, "gz")[:-8] + bytes(8)),
    ],
    ids=["zip", "empty", "tar", "tar cut between members", "tar header", "gzip", "gzip checksum"],
)
def test_a_damaged_archive_is_never_passed_over(tmp_path, name, data):
    found = read_all(fill(tmp_path, {name: data, "b.jpg": b"b"}))
    assert "archive is damaged" in found[name]
    assert found["b.jpg"] == b"b"
    with pytest.raises(UserError, match=f"{name}: the archive is damaged"):
        read_all(tmp_path / name)


def test_a_damaged_member_costs_only_itself(tmp_path):
    data = zipped({"a.jpg": b"spoil me", "b.jpg": b"b", "c.zip": b"PK"}, zipfile.ZIP_STORED)
    found = read_all(fill(tmp_path, {"a.zip": data.replace(b"spoil", b"SPOIL")}) / "a.zip")
    assert "checksum" in found["a.jpg"]
    assert found["b.jpg"] == b"b"
    assert "archive in an archive" in found["c.zip"]


@pytest.mark.parametrize(("claimed", "cause"), [(200_000_001, "200 MB"), (10, "damaged")])
def test_a_member_is_never_inflated_past_the_limit_or_its_stated_size(tmp_path, claimed, cause):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.jpg", bytes(10**6))
        archive.infolist()[0].file_size = claimed
    assert cause in read_all(tmp_path / "a.zip")["a.jpg"]


def test_a_file_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "huge.tif").open("wb") as file:
        file.truncate(10**11)
    assert "limit of 200 MB" in read_all(tmp_path)["huge.tif"]


def test_a_file_that_changes_after_the_listing_is_no_bad_image(place):
    fill(place, {"a.jpg": b"a", "b.jpg": b"b", "c.tar": tarred({"c.jpg": b"c"})})
    with open_sources([place]) as table:
        grown, gone, repacked = image_files(table)
        (place / "b.jpg").delete()
        fill(place, {"a.jpg": b"longer", "c.tar": tarred({"new.jpg": b"n", "c.jpg": b"c"})})
        assert grown.read() == b"longer"
        for file in (gone, repacked):
            with pytest.raises(StorageError):
                file.read()


@pytest.mark.slow
def test_a_zip_member_in_s3_costs_one_request(s3, relay):
    with open_sources([fill(Location.of(s3), {"one.zip": zipped(NOISE)}) / "one.zip"]) as table:
        relay.requests.clear()
        assert [file.read() for file in image_files(table)] == list(NOISE.values())
    assert len(relay.requests) == len(NOISE)


@pytest.mark.parametrize("worth_listing", [1, 500])
def test_a_table_of_paths_is_a_source(place, monkeypatch, worth_listing):
    monkeypatch.setattr(path_tables, "_WORTH_LISTING", worth_listing)
    rows = ["name,file", "a.JPG,MEL\\a.JPG", f"a.JPG,{place}/NV/a.JPG", "b.jpg,./b.jpg"]
    fill(place, IMAGES | {"list.csv": "\n".join([*rows, rows[1]]).encode()})
    assert read_all(place / "list.csv") == {
        "MEL/a.JPG": b"first" * 40,
        "NV/a.JPG": b"third",
        "b.jpg": "the file does not exist",
    }


@pytest.mark.parametrize("name", ["list.txt", "list.csv"])
def test_a_list_without_a_header_keeps_its_first_path(tmp_path, name):
    fill(tmp_path, IMAGES | {name: b"./NV/a.JPG\r\n./empty.jpg\r\n"})
    assert read_all(tmp_path / name) == {"NV/a.JPG": b"third", "empty.jpg": b""}


def test_doubt_about_the_column_of_paths_is_the_users_to_settle(tmp_path):
    fill(tmp_path, IMAGES | {"t.csv": b"photo,mask,id\nNV/a.JPG,MEL/a.JPG,ISIC_1\n"})
    with pytest.raises(UserError, match=r"photo, mask.*--column image=NAME"):
        read_all(tmp_path / "t.csv")
    with pytest.raises(UserError, match=r"No file that .* lists exists: 'ISIC_1'"):
        read_all(tmp_path / "t.csv", columns={"image": "id"})
    assert read_all(tmp_path / "t.csv", columns={"image": "photo"}) == {"NV/a.JPG": b"third"}
