"""Writes a single file that the user named, never over one that dermray did not write.

A CSV has no room for a mark, so the hash of what was written is kept beside it: in the object's
metadata in S3, and otherwise in the user's cache folder. A file edited since is the user's.
"""

import os
from contextlib import suppress
from hashlib import file_digest, sha256

from dermray.errors import StorageError, UserError
from dermray.storage import s3
from dermray.storage.locations import Location, cache_folder

_MARK = "dermray-sha256"


def check_output(out: str | os.PathLike[str] | Location) -> Location:
    """Refuse `out` now if `write_output` would, before the work is done."""
    location = Location.of(out)
    _check(location, None)
    return location


def write_output(out: str | os.PathLike[str] | Location, data: bytes) -> Location:
    location, digest = Location.of(out), sha256(data).hexdigest()
    _check(location, digest)
    if not location.is_local:
        s3.write(location.url, data, Metadata={_MARK: digest})
    elif location.path.is_char_device() or location.path.is_fifo():  # such as /dev/stdout
        location.path.write_bytes(data)
    else:
        location.write_bytes(data)
        with suppress(StorageError):  # with no cache folder, the file just counts as the user's
            _record(location).write_bytes(digest.encode())
    return location


def _check(location: Location, new_digest: str | None) -> None:
    if location.is_dir():
        raise UserError(f"{location} is a folder. Name a file to write to.")
    if (entry := location.entry()) is None or entry.size == 0:
        return
    with location.open() as file:
        digest = file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    if digest not in (new_digest, _recorded_digest(location)):
        raise UserError(
            f"{location} exists, and dermray did not write it or it has been edited since. "
            "Name another file, or delete that one."
        )


def _recorded_digest(location: Location) -> str | None:
    if not location.is_local:
        return s3.metadata(location.url).get(_MARK)
    record = _record(location)
    return record.read_bytes().decode() if record.exists() else None


def _record(location: Location) -> Location:
    return cache_folder() / "outputs" / sha256(os.fsencode(location.path.resolve())).hexdigest()
