import errno
import io
import os
import pickle
import socket
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dermray.errors import OutageError, StorageError, UserError
from dermray.storage.locations import Location
from dermray.storage.outputs import check_output, write_output


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("s3://bucket/a/b/", "s3://bucket/a/b"),
        ("S3://bucket", "s3://bucket"),
        (Path("s3://bucket/a"), "s3://bucket/a"),
        ("/a/./b/../c/", "/a/c"),
        ("~/photos", f"{Path.home()}/photos"),
    ],
)
def test_a_location_has_one_spelling(typed, url):
    assert str(Location.of(typed)) == url
    assert pickle.loads(pickle.dumps(Location.of(typed))) == Location(url)


def test_a_bucket_is_its_own_parent():
    file = Location.of("s3://bucket") / "a.jpg"
    assert (file.name, str(file.parent), str(file.parent.parent)) == ("a.jpg", *["s3://bucket"] * 2)


def test_other_kinds_of_url_are_refused():
    with pytest.raises(UserError, match="s3://BUCKET"):
        Location.of("gs://bucket/images")


def test_local_work_does_not_import_boto3(tmp_path):
    code = "import sys, dermray.storage.locations as s;"
    code += "list(s.Location.of('.').walk()); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert "botocore" not in modules


def test_files_are_written_read_listed_and_deleted(place):
    file = place / "a b/родинка+%20#?.jpg"
    file.write_bytes(b"0123456789")
    (place / "empty").write_bytes(b"")
    assert file.read_bytes() == b"0123456789"
    assert (file.read_range(2, 3), file.read_range(8, 5)) == (b"234", b"89")
    assert (place / "empty").read_range(0, 1) == b""
    assert sorted(entry[:2] for entry in place.walk()) == [
        ("a b/родинка+%20#?.jpg", 10),
        ("empty", 0),
    ]
    assert [entry.version for entry in file.parent.walk()] == [file.entry().version]
    assert (file.is_dir(), file.parent.is_dir(), file.parent.exists()) == (False, True, True)
    assert not (place / "a").exists()
    file.delete()
    file.delete()
    assert not file.exists()


def test_a_missing_file_raises_file_not_found(place, tmp_path):
    missing = place / "missing"
    for action in (missing.read_bytes, missing.open, lambda: missing.download(tmp_path / "x")):
        with pytest.raises(FileNotFoundError):
            action()
    assert list(missing.walk()) == []


def test_a_range_of_a_changed_file_is_refused(place):
    (place / "a").write_bytes(b"new")
    with pytest.raises(StorageError, match="changed"):
        (place / "a").read_range(0, 3, version="1")


def test_pyarrow_reads_parquet_both_ways(place):
    table, buffer = pa.table({"n": range(50_000)}), io.BytesIO()
    pq.write_table(table, buffer)
    file = place / "t.parquet"
    file.write_bytes(buffer.getvalue())
    filesystem, path = file.arrow()
    with file.open() as opened:
        assert pq.read_table(opened) == table == pq.read_table(path, filesystem=filesystem)


def test_a_big_file_goes_up_and_comes_down(place, tmp_path):
    data = os.urandom(9 * 2**20)  # past the size at which boto3 uploads in parts
    (tmp_path / "up").write_bytes(data)
    (place / "big").upload(tmp_path / "up")
    (place / "big").download(tmp_path / "new/down")
    assert (tmp_path / "new/down").read_bytes() == data


def test_a_full_disk_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    file = Location.of(tmp_path / "a")
    file.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StorageError, match="disk is full"):
        file.write_bytes(b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_links_are_followed_but_not_in_a_circle(tmp_path):
    (Location.of(tmp_path) / "real/a.jpg").write_bytes(b"a")
    (tmp_path / "set").mkdir()
    (tmp_path / "set/linked").symlink_to(tmp_path / "real")
    (tmp_path / "set/loop").symlink_to(tmp_path / "set")
    (tmp_path / "set/broken.jpg").symlink_to(tmp_path / "nowhere")
    listed = sorted(entry.path for entry in Location.of(tmp_path / "set").walk())
    assert listed == ["broken.jpg", "linked/a.jpg"]


def test_an_output_replaces_only_what_dermray_wrote(place, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    out = place / "map.csv"
    write_output(out, b"first")
    write_output(out, b"second")
    assert out.read_bytes() == b"second"
    out.write_bytes(b"second, edited")
    for action in (lambda: check_output(out), lambda: write_output(out, b"third")):
        with pytest.raises(UserError, match="did not write it"):
            action()
    assert out.read_bytes() == b"second, edited"
    with pytest.raises(UserError, match="is a folder"):
        check_output(place)


@pytest.mark.slow
class TestS3:
    @pytest.fixture
    def file(self, s3):
        file = Location.of(s3) / uuid.uuid4().hex / "file"
        file.write_bytes(b"x" * 1000)
        return file

    def test_a_listing_goes_past_its_first_page(self, file):
        files = [file.parent / f"{number}" for number in range(1010)]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda each: each.write_bytes(b""), files))
        assert {entry.path for entry in file.parent.walk()} == {"file", *(f.name for f in files)}

    @pytest.mark.parametrize("fault", ["busy", "cut", "lost"])
    def test_a_passing_fault_is_retried(self, file, relay, fault):
        relay.faults.append(fault)
        assert file.read_bytes() == b"x" * 1000
        assert len(relay.requests) == 2

    def test_reading_a_file_through_takes_few_requests(self, file, relay):
        data = os.urandom(4 * 2**20)
        file.write_bytes(data)
        with file.open() as opened:
            assert b"".join(iter(lambda: opened.read(5000), b"")) == data
        assert len(relay.requests) < 8

    @pytest.mark.parametrize(
        ("setting", "cause"),
        [("AWS_SECRET_ACCESS_KEY", "AWS_SECRET"), ("AWS_ACCESS_KEY_ID", "AWS_ACCESS_KEY_ID")],
    )
    def test_wrong_credentials_give_one_line(self, file, monkeypatch, setting, cause):
        monkeypatch.setenv(setting, "wrong")
        for action in (file.read_bytes, file.exists, lambda: list(file.parent.walk())):
            with pytest.raises(StorageError, match=rf"^Cannot \w+ s3://.*{cause}.*\.$"):
                action()

    def test_a_folder_is_found_though_its_bare_name_is_denied(self, file, relay):
        relay.faults.append("denied")
        assert file.parent.exists()

    def test_a_missing_bucket_is_named(self, s3):
        file = Location.of("s3://no-such-bucket/a.jpg")
        for action in (file.read_bytes, file.exists, file.arrow, lambda: list(file.walk())):
            with pytest.raises(StorageError, match="no such bucket"):
                action()

    def test_a_server_that_is_down_is_a_storage_error(self, file, monkeypatch):
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
            monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
            with pytest.raises(OutageError, match="Could not connect"):
                file.read_bytes()

    def test_every_request_waits_out_a_short_outage(self, file, monkeypatch):
        waits = []
        monkeypatch.setattr("botocore.endpoint.time", SimpleNamespace(sleep=waits.append))
        monkeypatch.setattr("random.random", lambda: 0.5)
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
            for _ in range(20):  # as many as a shard has in flight
                with pytest.raises(OutageError):
                    file.read_bytes()
        assert waits == [0.5, 1, 2, 4, 8] * 20

    @pytest.mark.parametrize(
        ("setting", "value"), [("AWS_ENDPOINT_URL", "127.0.0.1:9"), ("AWS_PROFILE", "absent")]
    )
    def test_a_wrong_setting_is_named_and_blames_no_file(self, file, monkeypatch, setting, value):
        monkeypatch.setenv(setting, value)
        with pytest.raises(OutageError, match=value):
            file.read_bytes()


@pytest.mark.slow
def test_a_server_that_drops_every_request_is_an_outage(s3, relay, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    relay.faults += ["lost"] * 3
    with pytest.raises(OutageError):
        Location.of(f"{s3}/any").read_bytes()
