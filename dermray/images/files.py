"""A listing is an Arrow table with a row for each image. This reads the image of a row.

Besides `path`, `image_id`, `source`, `size` and `version`, a row holds all that another process
needs for that.
"""

import json
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa

from dermray.errors import ImageError, StorageError
from dermray.images.containers import HDF5, LOOSE, PARQUET, RAW, archives
from dermray.images.limits import MAX_BYTES, check_bytes
from dermray.storage.locations import Location

if TYPE_CHECKING:
    import pandas as pd

SCHEMA = pa.schema(
    [
        ("path", pa.large_string()),
        ("image_id", pa.large_string()),
        ("source", pa.large_string()),
        ("size", pa.int64()),
        ("version", pa.large_string()),
        ("file", pa.large_binary()),  # not a string: a name on disk need not be valid UTF-8
        ("file_version", pa.large_string()),
        ("offset", pa.int64()),
        ("length", pa.int64()),
        ("method", pa.int32()),
        ("fault", pa.large_string()),
        ("key", pa.large_string()),
    ]
)


@dataclass(frozen=True, slots=True)
class ImageFile:
    """One row of a listing."""

    path: str
    image_id: str
    source: str
    size: int
    version: str
    file: bytes
    file_version: str | None
    offset: int
    length: int
    method: int
    fault: str | None
    key: str | None

    @property
    def location(self) -> Location:
        """The file that holds the image: itself, or a container."""
        return Location(os.fsdecode(self.file))

    def read(self) -> bytes:
        """The image's bytes. ImageError is a lasting fault, and StorageError may pass."""
        if self.fault:
            raise ImageError(self.fault)
        check_bytes(self.size)
        try:
            if self.method == LOOSE:
                return self._read_loose()
            if self.method in (PARQUET, HDF5):
                return self._read_cell()
            stored = self.location.read_range(self.offset, self.length, self.file_version)
        except FileNotFoundError:
            if not self.version:  # already missing when listed; if it appears, its version changes
                raise ImageError("the file does not exist") from None
            raise StorageError(f"{self.location} was listed, but is not there now.") from None
        if self.method != RAW:
            return archives.unzip(stored, self.method, self.size, self.version)
        if len(stored) < self.size:
            raise ImageError("the file is truncated, as its container ends too early")
        return stored

    def _read_cell(self) -> bytes:
        if self.method == PARQUET:
            from dermray.images.containers.parquet import read
        else:
            from dermray.images.containers.hdf5 import read
        return read(self.location, self.version, str(self.key), self.offset)

    def _read_loose(self) -> bytes:
        data = self.location.read_range(0, self.size + 1)
        if len(data) != self.size:  # it has changed since the listing
            data = self.location.read_range(0, MAX_BYTES + 1)
            check_bytes(len(data))
        return data


def image_files(table: pa.Table) -> list[ImageFile]:
    """The rows of a listing, or of any part of one."""
    return list(map(ImageFile, *(table[name].to_pylist() for name in SCHEMA.names)))


def mask_files(listing: pa.Table) -> list[ImageFile | None]:
    """For each row of a listing, or of any part of one, the mask that outlines its lesion."""
    if "mask" not in listing.column_names:
        return [None] * len(listing)
    return [row and ImageFile(**row) for row in listing["mask"].to_pylist()]


def inner_table(listing: pa.Table) -> "pd.DataFrame | None":
    """What sidecar files and Parquet columns say about each row of a listing, as text cells."""
    import pandas as pd

    if "fields" not in listing.column_names:
        return None
    rows = [json.loads(fields or "{}") for fields in listing["fields"].to_pylist()]
    return pd.DataFrame(rows, range(len(rows)), dtype="str")
