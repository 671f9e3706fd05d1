"""Where a compressed tar's photos are unpacked. They must not outlive the run, however it ends."""

import fcntl
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from dermray.storage.locations import disk_faults

_PREFIX = "dermray-unpacked-"


class Scratch:
    """One file for a whole listing, made when it is first needed. Any thread may append to it."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._lock = stack, threading.Lock()
        self._opened: tuple[BinaryIO, Path] | None = None

    def append(self, data: bytes) -> tuple[str, int]:
        """The path and offset at which any process of this machine can read `data`."""
        with self._lock, disk_faults("write", f"{tempfile.gettempdir()} (TMPDIR sets the place)"):
            file, path = self._opened = self._opened or self._stack.enter_context(_scratch_file())
            offset = file.tell()
            file.write(data)
            file.flush()
        return str(path), offset


@contextmanager
def scratch_space() -> Iterator[Scratch]:
    _remove_abandoned()
    with ExitStack() as stack:
        yield Scratch(stack)


@contextmanager
def _scratch_file() -> Iterator[tuple[BinaryIO, Path]]:
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as folder, _locked(Path(folder), wait=True):
        path = Path(folder, "photos")
        with path.open("wb") as file:
            # On Linux the file needs no name of its own, so a kill frees it at once.
            if (handle := Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")).exists():
                path.unlink()
                path.symlink_to(handle)
            yield file, path


def _remove_abandoned() -> None:
    """A killed run no longer holds its folder's lock. An empty folder is about to be locked."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError), _locked(folder, wait=False):
            if any(folder.iterdir()):
                shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path, wait: bool) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)
