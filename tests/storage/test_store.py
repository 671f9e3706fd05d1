import signal
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dermray.errors import UserError
from dermray.storage import lease as storage_lease
from dermray.storage.lease import BusyError, LeaseLostError, S3Lease
from dermray.storage.locations import Location
from dermray.storage.store import StoreManifest, Writer, parse_versioned, read_manifest


class Parts(StoreManifest):
    format: str = "test-parts"
    version: int = 2
    parts: list[str]

    def files(self):
        return set(self.parts)

    def parts_to_check(self):
        return {name for name in self.parts if name.endswith(".bin")}


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setattr(storage_lease, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(storage_lease, "LEASE_SECONDS", 3.0)


def add_part(writer, pattern="part-{}.bin"):
    name = pattern.format(writer.new_name())
    (writer.folder / name).write_bytes(b"rows")
    return name


def contents(folder):
    return {entry.path for entry in folder.walk()} - {"_lock", "_manifest.json"}


def test_a_commit_swaps_the_manifest_and_drops_the_parts_it_replaces(place):
    assert read_manifest(place, Parts) is None
    with Writer(place, Parts) as writer:
        assert writer.manifest is None
        kept, replaced = add_part(writer), add_part(writer, "_thumbnails/{}.bin")
        writer.commit(Parts(parts=[kept, replaced]))
    with Writer(place, Parts) as writer:
        assert writer.manifest.parts == [kept, replaced]
        added = add_part(writer)
        writer.commit(Parts(parts=[kept, added]))
        assert contents(place) == {kept, added}
        add_part(writer)
    assert read_manifest(place, Parts).parts == [kept, added]
    assert contents(place) == {kept, added}


def test_a_manifest_changed_in_place_still_drops_its_old_parts(place):
    with Writer(place, Parts) as writer:
        manifest = Parts(parts=[add_part(writer)])
        writer.commit(manifest)
        manifest.parts.clear()
        writer.commit(manifest)
        assert contents(place) == set()


def test_a_second_writer_is_told_so(place):
    with Writer(place, Parts) as first:
        part = add_part(first)
        with pytest.raises(BusyError, match="Another run is writing"), Writer(place, Parts):
            pass
        first.commit(Parts(parts=[part]))
    assert contents(place) == {part}


def test_of_writers_that_start_together_one_at_a_time_gets_in(place):
    start, inside, crowds = threading.Barrier(6), [], []

    def write(_):
        start.wait()
        try:
            with Writer(place, Parts):
                inside.append(1)
                time.sleep(0.3)
                crowds.append(len(inside))
                inside.pop()
        except BusyError:
            pass

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, range(6)))
    assert set(crowds) == {1}


def test_a_folder_of_the_users_is_refused_and_left_alone(place):
    (place / "photos/a.jpg").write_bytes(b"a")
    with pytest.raises(UserError, match=r"photos/a\.jpg"), Writer(place, Parts):
        pass
    with pytest.raises(UserError, match="is a file"), Writer(place / "photos/a.jpg", Parts):
        pass
    assert [entry.path for entry in place.walk()] == ["photos/a.jpg"]


@pytest.mark.parametrize("lost", [["_manifest.json"], ["_manifest.json", "_lock"]])
def test_a_store_that_lost_its_manifest_is_refused_and_left_alone(place, lost):
    with Writer(place, Parts) as writer:
        writer.commit(Parts(parts=[add_part(writer)]))
    for name in lost:
        (place / name).delete()
    before = set(place.walk())
    with pytest.raises(UserError, match=r"has lost its _manifest\.json"), Writer(place, Parts):
        pass
    assert set(place.walk()) == before


def test_another_programs_lock_does_not_make_a_store(place):
    (place / "locked/_lock").write_bytes(b"")
    (place / "locked/a.jpg").write_bytes(b"a")
    with pytest.raises(UserError, match="did not write"), Writer(place / "locked", Parts):
        pass


KILLED_RUN = """
import os, signal, sys
from tests.storage.test_store import Location, Parts, Writer, add_part
with Writer(Location.of(sys.argv[1]), Parts) as writer:
    if sys.argv[2] == "True":
        writer.commit(Parts(parts=[add_part(writer, "kept-{}")]))
    add_part(writer, "orphan-{}")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
@pytest.mark.parametrize("committed", [True, False])
def test_a_killed_run_loses_only_its_uncommitted_parts(place, committed):
    command = [sys.executable, "-c", KILLED_RUN, str(place), str(committed)]
    assert subprocess.call(command, cwd=Path(__file__).parents[2]) == -signal.SIGKILL
    (place / "notes.txt").write_bytes(b"the user's")
    with Writer(place / "inner", Parts) as inner:
        inner.commit(Parts(parts=[add_part(inner)]))
    with Writer(place, Parts) as writer:
        assert (writer.manifest is not None) == committed
        kinds = {name.split("-")[0] for name in contents(place) if "/_" not in name}
        assert kinds == {"notes.txt", "inner/part", *(["kept"] if committed else [])}
        writer.commit(Parts(parts=[]))
    assert read_manifest(place, Parts).parts == []


def test_a_users_copy_of_a_part_is_not_swept(place):
    with Writer(place, Parts) as writer:
        part = add_part(writer)
        writer.commit(Parts(parts=[part]))
    (place / f"backup/{part}").write_bytes(b"rows")
    with Writer(place, Parts):
        assert contents(place) == {part, f"backup/{part}"}


def test_a_writer_whose_lock_was_taken_cannot_commit(place):
    with Writer(place, Parts) as first:
        (place / "_lock").delete()
        with Writer(place, Parts) as second:
            second.commit(Parts(parts=["second"]))
            with pytest.raises(LeaseLostError):
                first.commit(Parts(parts=["first"]))
    assert read_manifest(place, Parts).parts == ["second"]


@pytest.mark.slow
def test_a_commit_held_up_past_a_takeover_cannot_land(s3, monkeypatch):
    folder = Location.of(s3) / uuid.uuid4().hex
    monkeypatch.setattr(S3Lease, "_keep_alive", lambda self: None)
    with Writer(folder, Parts) as slow:
        confirm = slow._lease.confirm

        def confirm_then_stall():
            confirm()
            with Writer(folder, Parts):
                pass

        monkeypatch.setattr(slow._lease, "confirm", confirm_then_stall)
        with pytest.raises(LeaseLostError):
            slow.commit(Parts(parts=["swept meanwhile"]))
    assert read_manifest(folder, Parts) is None


@pytest.mark.slow
@pytest.mark.parametrize("faults", [["lost"], [None, "lost"]], ids=["lease", "manifest"])
def test_a_commit_survives_a_lost_reply(s3, relay, monkeypatch, faults):
    folder = Location.of(s3) / uuid.uuid4().hex
    monkeypatch.setattr(storage_lease, "HEARTBEAT_SECONDS", 60)
    with Writer(folder, Parts) as writer:
        relay.faults += faults
        writer.commit(Parts(parts=["a"]))
        writer.commit(Parts(parts=["b"]))
    assert read_manifest(folder, Parts).parts == ["b"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"format": "test-parts", "version": 3, "new": 1}', "version 3.*Upgrade"),
        (b'{"format": "dermray-index", "version": 1}', "holds dermray-index, not test-parts"),
        (b'{"format": "test-parts", "version": 2}', "damaged.*parts"),
        (b'{"format": "test-pa', "damaged"),
    ],
)
def test_a_manifest_that_cannot_be_used_is_refused_by_name(data, message):
    with pytest.raises(UserError, match=f"the-file.*{message}"):
        parse_versioned(data, Parts, "the-file")
