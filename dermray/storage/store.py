"""A folder of immutable parts and one small manifest, with one writer at a time.

RESULTS and INDEX are both kept this way. The manifest alone says which parts count, and it is
replaced in one step, so a run that is killed leaves the last commit whole.
"""

import os
import re
import time
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import BinaryIO, Self

from pydantic import BaseModel, ValidationError

from dermray.errors import StorageError, UserError
from dermray.storage.lease import LOCK, MANIFEST, NO_MANIFEST, lease_on
from dermray.storage.locations import Location
from dermray.storage.s3 import DeniedError

_TOKEN = "dr[0-9a-f]{22}"
# Parts lie at the top or in folders that start with "_". A user's "backup/" is neither.
_PART = re.compile(rf"(_.*/)?[^/ ]*{_TOKEN}[^ ]*(?<!\.bak)")
_STORED_FILE = re.compile(
    rf"(part-|_remembered-|_model-|_extras/|_segments/){_TOKEN}|_heatmaps/[\w-]*-[0-9a-f]{{12}}\."
)
_HALF_WRITTEN_MANIFEST = f".{MANIFEST}."
_FILES_LOOKED_AT = 1000  # in a folder that is refused either way, to say why


class Manifest(BaseModel):
    """A subclass gives `format` and `version` their defaults, and says which files it needs."""

    format: str
    version: int

    def files(self) -> set[str]:
        """The files that this manifest refers to, relative to its folder."""
        raise NotImplementedError


class StoreManifest(Manifest):
    """What RESULTS and INDEX have in common."""

    checksums: dict[str, str] = {}  # by file; version 1 recorded none
    erased_file: str | None = None

    def parts_to_check(self) -> set[str]:
        """The files that get a checksum."""
        return self.files()


class _Header(BaseModel):
    format: str
    version: int


def parse_versioned[Versioned: BaseModel](
    data: bytes, kind: type[Versioned], where: object
) -> Versioned:
    """Parse JSON whose `format` is the default of `kind`, and whose `version` is no newer."""
    known_format, known_version = (kind.model_fields[key].default for key in ("format", "version"))
    try:
        header = _Header.model_validate_json(data)
        if header.format != known_format:
            raise UserError(f"{where} holds {header.format}, not {known_format}. Check the path.")
        if header.version > known_version:
            raise UserError(
                f"{where} is {header.format} version {header.version}, and this dermray reads "
                f"up to version {known_version}. Upgrade dermray."
            )
        return kind.model_validate_json(data)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = ": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"]]))
        raise UserError(f"{where} is damaged, or is not {known_format} ({cause}).") from None


def read_manifest[M: Manifest](folder: Location, kind: type[M]) -> M | None:
    """The last commit, or None if there has been none."""
    file = Location.of(folder) / MANIFEST
    try:
        data = file.read_bytes()
    except FileNotFoundError:
        return None
    return None if data.strip() == NO_MANIFEST else parse_versioned(data, kind, file)


def stored_format(folder: Location) -> str | None:
    """What the folder's manifest says that it holds, such as "dermray-index"."""
    with suppress(FileNotFoundError, ValidationError):
        return _Header.model_validate_json((folder / MANIFEST).read_bytes()).format
    return None


def is_stored_file(path: str) -> bool:
    """Whether a path in a listing is a part, model copy or heat map of some RESULTS or INDEX."""
    return bool(_STORED_FILE.search(path))


def checksum(data: bytes | BinaryIO) -> str:
    """CRC-32, which finds accidental damage about as fast as a file can be read."""
    if isinstance(data, bytes):
        return f"{zlib.crc32(data):08x}"
    value = 0
    while block := data.read(1 << 22):
        value = zlib.crc32(block, value)
    return f"{value:08x}"


def is_intact(file: Location, recorded: str | None) -> bool:
    """Whether a file has its recorded checksum, or at least exists if it has none."""
    try:
        with file.open() as opened:
            return recorded is None or checksum(opened) == recorded
    except FileNotFoundError:
        return False


def refuse_lost_manifest(folder: Location, paths: Iterable[str]) -> None:
    """A writer makes the manifest before any part, so parts without one are a copy's remains."""
    part = next(filter(_PART.fullmatch, paths), None)
    if part and not (folder / MANIFEST).entry():
        raise UserError(
            f"{folder} holds {part} but has lost its {MANIFEST}, so nothing was changed. Some copy "
            "tools skip names that start with _. Copy the whole folder again, or use a new one."
        )


def _store_folders(paths: Iterable[str]) -> tuple[str, ...]:
    """The prefixes in a listing, such as "runs/results/", that may be stores."""
    marks = (f"/{MANIFEST}", f"/{LOCK}")
    return tuple({path[: path.rindex("/") + 1] for path in paths if path.endswith(marks)})


class Writer[M: StoreManifest]:
    """The right to change a store, held for the length of a `with` block.

    `write` parts under names that contain `new_name()`, then `commit` a manifest that lists them.
    Parts that no commit lists are deleted: at the end of the block, or by the next writer.
    """

    def __init__(self, folder: Location, kind: type[M]) -> None:
        self.folder = Location.of(folder)
        self.manifest: M | None = None
        self.checksums: dict[str, str] = {}  # of the parts, committed or not
        self._kind = kind
        self._lease = lease_on(self.folder)
        self._needed: set[str] = set()
        self._may_have_parts = False

    def __enter__(self) -> Self:
        self.refuse_foreign_folder()
        self._lease.acquire()
        try:
            self._sweep()
            # Never over another, as that could bring back an ETag that a takeover had retired.
            if not (self.manifest or (self.folder / MANIFEST).entry()):
                self._lease.write_manifest(NO_MANIFEST)
        except BaseException:
            self._lease.release()
            raise
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            # After a fault a commit may still be on its way, so its parts must stay.
            if self._may_have_parts and error_type is None:
                self._sweep()
        finally:
            with suppress(StorageError):  # the lease then runs out by itself
                self._lease.release()

    def new_name(self) -> str:
        """A unique token for a file's name, which marks it as ours. Later ones sort later."""
        self._may_have_parts = True
        return f"dr{time.time_ns() // 1000:014x}{os.urandom(4).hex()}"

    def write(self, name: str, data: bytes) -> None:
        (self.folder / name).write_bytes(data)
        self.checksums[name] = checksum(data)

    def commit(self, manifest: M) -> None:
        """Make `manifest` the current one, then delete the files that only the last one needed.

        This gives it today's format version and its parts' checksums.
        """
        checked = manifest.parts_to_check()
        for name in checked - self.checksums.keys():
            with (self.folder / name).open() as file:
                self.checksums[name] = checksum(file)
        manifest.checksums = {name: self.checksums[name] for name in sorted(checked)}
        manifest.version = self._kind.model_fields["version"].default
        self._lease.write_manifest(manifest.model_dump_json().encode())
        before, self._needed, self.manifest = self._needed, manifest.files().copy(), manifest
        self._delete(before - self._needed)

    def refuse_foreign_folder(self) -> None:
        """Entering does this too. Call it sooner to spare the user a long wait for the news."""
        with suppress(DeniedError):  # a policy may allow only what lies below the name
            if self.folder.entry():
                raise UserError(f"{self.folder} is a file. Name a new or empty folder to write to.")
        if read_manifest(self.folder, self._kind):
            return
        paths = (entry.path for entry in self.folder.walk())
        others = (path for path in paths if path[0] != "." and path not in (LOCK, MANIFEST))
        some = list(islice(others, _FILES_LOOKED_AT))
        refuse_lost_manifest(self.folder, some)
        # Looked for last: a writer that starts meanwhile makes its manifest before any part.
        if some and not (self.folder / MANIFEST).entry():
            raise UserError(
                f"{self.folder} already holds files that dermray did not write, such as "
                f"{some[0]}. Name a new or empty folder to write to."
            )

    def _sweep(self) -> None:
        # In this order, nothing that is listed can belong to a writer that came after us.
        paths = [entry.path for entry in self.folder.walk()]
        self._lease.confirm()
        self.manifest = read_manifest(self.folder, self._kind)
        self._needed = self.manifest.files().copy() if self.manifest else set()
        if self.manifest:
            self.checksums |= self.manifest.checksums
        else:
            refuse_lost_manifest(self.folder, paths)
        nested = _store_folders(paths)
        unlisted = [path for path in set(paths) - self._needed if not path.startswith(nested)]
        strays = sorted(filter(_PART.fullmatch, unlisted))
        # A kill leaves strays, but nothing missing. Both at once mean another commit's manifest.
        if strays and self.manifest and (missing := self.manifest.parts_to_check() - set(paths)):
            raise UserError(
                f"{self.folder} lacks {min(missing)}, and holds {strays[-1]}, which its {MANIFEST} "
                "does not list. They may come from different copies, so nothing was changed. Copy "
                "the whole folder again, or move the unlisted files away."
            )
        self._delete(strays + [p for p in unlisted if p.startswith(_HALF_WRITTEN_MANIFEST)])

    def _delete(self, names: Iterable[str]) -> None:
        # A manifest may have come from elsewhere, and must not reach outside its folder.
        files = [self.folder / name for name in names if ".." not in name.split("/")]
        with ThreadPoolExecutor(1 if self.folder.is_local else 16) as pool:
            list(pool.map(Location.delete, files))
