"""Files that hold many images. Each is listed once, and then any image can be read alone."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf")
PARQUET_SUFFIXES = (".parquet",)
SUFFIXES = (*ARCHIVE_SUFFIXES, *HDF5_SUFFIXES, *PARQUET_SUFFIXES)

# How an image is read, beside the methods that zip numbers from 0.
RAW = -1  # it is the bytes at the offset
LOOSE = -2  # it is a file of its own
PARQUET = -3  # it is in the column `key`, and the offset is its row
HDF5 = -4  # it is the dataset `key`, or that dataset's element at the offset


class Member(NamedTuple):
    """An image in a folder or a container."""

    name: str
    size: int
    version: str
    file: str  # the container, or the scratch file that it was unpacked to
    file_version: str | None
    offset: int
    length: int
    method: int
    fault: str | None = None
    key: str | None = None
    fields: str | None = None  # what the container says about it, from `as_fields`


def as_fields(values: Mapping[str, Any]) -> str | None:
    """A JSON object of text cells, as a table's row would have them."""
    cells = {
        name: json.dumps(value, default=str) if isinstance(value, list) else str(value).strip()
        for name, value in values.items()
        if value is not None and value == value and value != ""  # NaN is not itself
    }
    return json.dumps(cells) if cells else None


def numbered(members: list[Member]) -> list[Member]:
    """Members that share a name become `a.jpg#1` and `a.jpg#2`, so that none hides another."""
    uses, seen = Counter(member.name for member in members), Counter[str]()
    for place, member in enumerate(members):
        if uses[member.name] > 1:
            seen[member.name] += 1
            members[place] = member._replace(name=f"{member.name}#{seen[member.name]}")
    return members
