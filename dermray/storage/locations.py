"""One way to name, read and write files, whether they are on a disk or in S3."""

import errno
import heapq
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from dermray.errors import StorageError, UserError
from dermray.storage import s3

if TYPE_CHECKING:
    import pyarrow.fs

_SYSTEM_FOLDERS = (".", "$", "lost+found", "System Volume Information")


class Entry(NamedTuple):
    """A file in a listing."""

    path: str  # relative to the folder listed, with "/" between its parts
    size: int
    version: str  # the modification time in nanoseconds, or the ETag


@dataclass(frozen=True, order=True)
class Location:
    """A file or folder: an absolute local path, or an `s3://` URL. Make one with `Location.of`.

    A missing file raises FileNotFoundError, and any other fault StorageError.
    """

    url: str

    @classmethod
    def of(cls, where: "str | os.PathLike[str] | Location") -> "Location":
        if isinstance(where, Location):
            return where
        text = os.fspath(where)
        scheme, is_url, rest = text.partition("://")
        if scheme.lower() == "s3" and rest.strip("/"):
            return cls(f"s3://{rest.rstrip('/')}")
        if is_url and scheme.isalnum():
            raise UserError(f"Cannot use {text}. Give a local path, or s3://BUCKET/PATH.")
        if text.startswith("s3:/"):  # what pathlib makes of a URL
            return cls.of(f"s3://{text.removeprefix('s3:/')}")
        return cls(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url.rstrip('/')}/{name}")

    @property
    def is_local(self) -> bool:
        return not self.url.startswith("s3://")

    @property
    def path(self) -> Path:
        if not self.is_local:
            raise ValueError(f"{self} is not on this machine")
        return Path(self.url)

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        if self.is_local:
            return Location(str(self.path.parent))
        return Location(self.url.rpartition("/")[0]) if self.url.count("/") > 2 else self

    def entry(self) -> Entry | None:
        """This file's name, size and version. None for a folder, or if nothing is here."""
        with suppress(FileNotFoundError):
            if not self.is_local:
                return Entry(self.name, *s3.size_and_version(self.url))
            with disk_faults("read", self):
                stat = self.path.stat()
            if S_ISREG(stat.st_mode):
                return Entry(self.name, stat.st_size, str(stat.st_mtime_ns))
        return None

    def exists(self) -> bool:
        return self.entry() is not None or self.is_dir()

    def is_dir(self) -> bool:
        with disk_faults("read", self):
            return self.path.is_dir() if self.is_local else s3.is_folder(self.url)

    def walk(self) -> Iterator[Entry]:
        """Every file below this folder, in no set order. A missing folder holds none."""
        if not self.is_local:
            yield from map(Entry._make, s3.walk(self.url))
        elif self.is_dir():
            yield from _walk(self.url)

    def read_bytes(self) -> bytes:
        if not self.is_local:
            return s3.read(self.url)
        with disk_faults("read", self):
            return self.path.read_bytes()

    def read_range(self, start: int, length: int, version: str | None = None) -> bytes:
        """Up to `length` bytes. With `version`, a file that has changed is a StorageError."""
        if not self.is_local:
            return s3.read_range(self.url, start, length, version)
        with disk_faults("read", self), self.path.open("rb") as file:
            if version and version != str(os.fstat(file.fileno()).st_mtime_ns):
                raise StorageError(f"{self} changed while it was being read. Run again.")
            file.seek(start)
            return file.read(length)

    def open(self) -> BinaryIO:
        """A seekable file to read from."""
        if not self.is_local:
            return s3.open_object(self.url)
        with disk_faults("read", self):
            return self.path.open("rb")

    def write_bytes(self, data: bytes) -> None:
        """Replace the file in one step, so that no reader sees half of it."""
        if not self.is_local:
            s3.write(self.url, data)
            return
        with self._replacing() as temporary:
            temporary.write_bytes(data)

    def upload(self, local_file: str | os.PathLike[str]) -> None:
        """Like `write_bytes`, for a file too large to hold in memory."""
        if not self.is_local:
            s3.upload(os.fspath(local_file), self.url)
            return
        with (
            Location.of(local_file).open() as file,
            self._replacing() as temporary,
            temporary.open("wb") as copy,
        ):
            shutil.copyfileobj(file, copy, 2**20)

    def download(self, local_file: str | os.PathLike[str]) -> None:
        target = Location.of(local_file)
        if self.is_local:
            target.upload(self.url)
            return
        try:
            with target._replacing() as temporary:
                s3.download(self.url, str(temporary))
        except StorageError:
            if self.entry() is None:  # it is missing, or was deleted meanwhile
                raise FileNotFoundError(errno.ENOENT, "No such file", self.url) from None
            raise

    def delete(self) -> None:
        """Delete this file, if it exists."""
        with suppress(FileNotFoundError), disk_faults("delete", self):
            if self.is_local:
                self.path.unlink()
            else:
                s3.delete(self.url)

    def arrow(self) -> "tuple[pyarrow.fs.FileSystem, str]":
        """The file system and path by which pyarrow and Ray know this location."""
        from pyarrow.fs import LocalFileSystem

        if self.is_local:
            return LocalFileSystem(), self.url
        return s3.arrow_filesystem(self.url), self.url.removeprefix("s3://")

    @contextmanager
    def _replacing(self) -> Iterator[Path]:
        # The dot hides it from Parquet readers; the name lets a store know its own leftovers.
        temporary = self.path.with_name(f".{self.name[:200]}.{os.urandom(4).hex()}.tmp")
        with disk_faults("write", self):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                yield temporary
                with temporary.open("rb+") as file:
                    os.fsync(file.fileno())  # or a power cut could leave the name without the data
                temporary.replace(self.path)
            finally:
                temporary.unlink(missing_ok=True)


def cache_folder() -> Location:
    """Where dermray keeps what may be deleted at any time."""
    return Location.of(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "dermray"


@contextmanager
def disk_faults(action: str, where: object) -> Iterator[None]:
    """Turn what the operating system raises into FileNotFoundError or a one-line StorageError."""
    try:
        yield
    except OSError as error:
        if isinstance(error, FileNotFoundError) and action != "write":
            raise
        if isinstance(error, NotADirectoryError) and action != "write":
            raise FileNotFoundError(errno.ENOENT, "No such file", str(where)) from error
        cause = error.strerror or str(error)
        if isinstance(error, FileExistsError | NotADirectoryError):
            cause = "a file stands where a folder is needed"
        elif error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = "the disk is full. Free some space and run again"
        raise StorageError(f"Cannot {action} {where}: {cause}.") from error


def _walk(top: str) -> Iterator[Entry]:
    """Follows links, as data sets are often made of them, but enters each folder only once.

    A folder goes by its own name where it has one below `top`, and otherwise by its first link.
    Hidden names come last, as a cache often keeps its files in a hidden folder and links to them.
    """
    real = Path(top).resolve()
    entered = set(map(str, real.parents))  # a link to one of these leads round in a circle
    # A resolved name only identifies a folder. It may not lead there, as under /proc/PID/root.
    waiting = [(False, False, "", top, str(real))]
    while waiting:
        is_hidden, is_linked, prefix, folder, resolved = heapq.heappop(waiting)
        if resolved in entered:
            continue
        entered.add(resolved)
        subfolders: list[os.DirEntry[str]] = []
        yield from _files_in(folder, prefix, subfolders)
        for child in subfolders:
            # A drive's own folders, such as lost+found, are closed to users and hold no photos.
            if child.name.startswith(_SYSTEM_FOLDERS) and not os.access(child.path, os.R_OK):
                continue
            rank = is_hidden or child.name.startswith("."), is_linked or child.is_symlink()
            names = child.path, str(Path(resolved, child.name))
            if child.is_symlink():
                names = (target := os.path.realpath(child.path)), target
            heapq.heappush(waiting, (*rank, f"{prefix}{child.name}/", *names))


def _files_in(folder: str, prefix: str, subfolders: "list[os.DirEntry[str]]") -> Iterator[Entry]:
    with suppress(FileNotFoundError), disk_faults("list", folder), os.scandir(folder) as children:
        for child in children:
            try:
                if child.is_dir():
                    subfolders.append(child)
                elif S_ISREG((stat := child.stat()).st_mode):
                    yield Entry(prefix + child.name, stat.st_size, str(stat.st_mtime_ns))
            except OSError:
                if child.is_symlink():  # a broken link is listed, so that reading it reports it
                    yield Entry(prefix + child.name, 0, "")
                elif os.path.lexists(child.path) or not os.access(folder, os.X_OK):
                    raise
