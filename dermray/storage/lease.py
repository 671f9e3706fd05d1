"""Keeps a store to one writer: by `flock` on a disk, and by a lease with a heartbeat in S3.

Both use the file `_lock`. It stays when they are done, and marks the folder as dermray's.
"""

import fcntl
import os
import threading
import time
from contextlib import suppress

from dermray.console import say
from dermray.errors import StorageError, UserError
from dermray.storage import s3
from dermray.storage.locations import Location, disk_faults

LOCK = "_lock"
MANIFEST = "_manifest.json"
NO_MANIFEST = b"null"

HEARTBEAT_SECONDS = 4.0
LEASE_SECONDS = 30.0


class BusyError(UserError):
    """Another run is writing to the folder."""

    @classmethod
    def at(cls, folder: Location) -> "BusyError":
        return cls(f"Another run is writing to {folder}. Wait for it to end, or write elsewhere.")


class LeaseLostError(UserError):
    """This run was silent for so long that another took its folder over."""

    @classmethod
    def at(cls, folder: Location) -> "LeaseLostError":
        return cls(f"Another run took over {folder}, so this one stopped. Its commits are kept.")


class DiskLease:
    """The kernel drops the lock when its process dies, so a killed run holds nobody up."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._lock = (folder / LOCK).path

    def acquire(self) -> None:
        with disk_faults("write", self._folder):
            self._folder.path.mkdir(parents=True, exist_ok=True)
            self._file = self._lock.open("ab")
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._file.close()
                raise BusyError.at(self._folder) from None

    def confirm(self) -> None:
        """Someone may have deleted the folder and started another run in its place."""
        with suppress(FileNotFoundError, ValueError):
            if os.path.samestat(os.fstat(self._file.fileno()), self._lock.stat()):
                return
        raise LeaseLostError.at(self._folder)

    def write_manifest(self, data: bytes) -> None:
        self.confirm()
        (self._folder / MANIFEST).write_bytes(data)

    def release(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)  # closing would leave it with any forked child
        self._file.close()


class S3Lease:
    """The lock object is empty when free. Its holder keeps rewriting it, conditionally."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._lock, self._manifest = str(folder / LOCK), str(folder / MANIFEST)
        self._holder = os.urandom(8).hex().encode()
        self._manifest_version: str | None = None
        self._renewing = threading.Lock()
        self._released = threading.Event()

    def acquire(self) -> None:
        found = s3.snapshot(self._lock)
        if found and found.data:
            self._wait_out(found)
        try:
            self._version = s3.write_over(self._lock, self._beat(), found and found.version)
        except s3.ChangedError:
            raise BusyError.at(self._folder) from None
        self._adopt_manifest(fence=bool(found and found.data))
        threading.Thread(target=self._keep_alive, name="dermray-lease", daemon=True).start()

    def confirm(self) -> None:
        self._rewrite(self._beat())

    def write_manifest(self, data: bytes) -> None:
        self.confirm()
        try:
            self._manifest_version = s3.write_over(self._manifest, data, self._manifest_version)
        except s3.ChangedError:
            # With the lease still ours, the change was a commit of ours whose reply got lost.
            self._adopt_manifest(fence=False)
            self.confirm()
            self._manifest_version = s3.write_over(self._manifest, data, self._manifest_version)

    def release(self) -> None:
        self._released.set()
        with suppress(LeaseLostError):
            self._rewrite(b"")

    def _wait_out(self, held: s3.Snapshot) -> None:
        """Watch a held lock until it runs out. One heartbeat shows that its holder lives."""
        end = time.monotonic() + LEASE_SECONDS - max(held.age, 0)
        if time.monotonic() < end:
            say(f"{self._folder} is locked. Waiting to see whether that run is still alive.")
        while time.monotonic() < end:
            time.sleep(HEARTBEAT_SECONDS / 4)
            if (now := s3.snapshot(self._lock)) and now.version != held.version:
                raise BusyError.at(self._folder)

    def _adopt_manifest(self, *, fence: bool) -> None:
        """Note the version to commit over. A fence changes it, though not its meaning, so that
        a commit which the last holder has already sent can no longer land."""
        while True:
            found = s3.snapshot(self._manifest)
            self._manifest_version = found.version if found else None
            if not fence:
                return
            padded = (found.data if found else NO_MANIFEST) + b"\n"
            with suppress(s3.ChangedError):
                self._manifest_version = s3.write_over(
                    self._manifest, padded, self._manifest_version
                )
                return

    def _beat(self) -> bytes:
        return b"%s %d" % (self._holder, time.time_ns())

    def _rewrite(self, data: bytes) -> None:
        with self._renewing:
            if data and self._released.is_set():
                raise LeaseLostError.at(self._folder)
            try:
                self._version = s3.write_over(self._lock, data, self._version)
            except s3.ChangedError:
                found = s3.snapshot(self._lock)
                if not found or not found.data.startswith(self._holder):
                    raise LeaseLostError.at(self._folder) from None
                # A beat of ours arrived, though its reply did not.
                self._version = s3.write_over(self._lock, data, found.version)

    def _keep_alive(self) -> None:
        with suppress(LeaseLostError):  # the next commit reports it
            while not self._released.wait(HEARTBEAT_SECONDS):
                with suppress(StorageError):  # an outage costs the lease only if another wants it
                    self.confirm()


def lease_on(folder: Location) -> DiskLease | S3Lease:
    return DiskLease(folder) if folder.is_local else S3Lease(folder)
