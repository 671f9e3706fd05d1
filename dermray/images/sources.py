"""Lists the images in folders, archives and tables of paths, and reads them one by one.

A listing is an Arrow table with a row for each image. Besides `path`, `image_id`, `source`,
`size` and `version`, a row holds all that another process needs to read its image.
"""

import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from types import MappingProxyType

import pyarrow as pa

from dermray.errors import ImageError, StorageError, UserError
from dermray.images import archives
from dermray.images.archives import RAW, Archive, Member
from dermray.images.limits import MAX_BYTES, check_bytes
from dermray.images.masks import set_masks_aside
from dermray.storage.locations import Entry, Location
from dermray.storage.store import store_folders
from dermray.tables.options import TABLE_SUFFIXES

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
    ]
)

_LOOSE = -2  # in place of a zip method: the image is a file of its own
_ROWS_A_BATCH = 20_000
_LISTINGS_AT_ONCE = 16
# An extension says little about an image, so this names what is none. The rest is tried.
_NOT_IMAGES = re.compile(
    r"""(^|/)(\.[^./]|\.\.[^/]|__MACOSX/|__pycache__/|@eaDir/|\$RECYCLE\.BIN/|~\$)
    |(^|/)((licen[cs]e|readme|copying|notice|attribution)[^./]*|dicomdir|_success|icon\r)$
    |\.(csv|tsv|xls[xm]?|ods|parquet|txt|md|rst|rtf|pdf|docx?|pptx?|html?|xml|xmp|aae|jsonl?|ya?ml
       |toml|ini|cfg|log|db|sqlite|lnk|url|py|ipynb|r|sh|md5|sha256|npy|npz|pkl|pt|pth|ckpt
       |safetensors|onnx|faiss|prom|mov|mp4|avi|tmp|part|crdownload)$""",
    re.IGNORECASE | re.VERBOSE,
)
_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,4}$")  # a DICOM UID's last number is not one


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

    @property
    def location(self) -> Location:
        """The file that holds the image: itself, or an archive."""
        return Location(os.fsdecode(self.file))

    def read(self) -> bytes:
        """The image's bytes. ImageError is a lasting fault, and StorageError may pass."""
        if self.fault:
            raise ImageError(self.fault)
        check_bytes(self.size)
        try:
            if self.method == _LOOSE:
                return self._read_loose()
            stored = self.location.read_range(self.offset, self.length, self.file_version)
        except FileNotFoundError:
            if not self.version:  # already missing when listed; if it appears, its version changes
                raise ImageError("the file does not exist") from None
            raise StorageError(f"{self.location} was listed, but is not there now.") from None
        if self.method != RAW:
            return archives.unzip(stored, self.method, self.size, self.version)
        if len(stored) < self.size:
            raise ImageError("the file is truncated, as its archive ends too early")
        return stored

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


@contextmanager
def open_sources(
    sources: Sequence[str | os.PathLike[str] | Location],
    *,
    columns: Mapping[str, str] = MappingProxyType({}),
) -> Iterator[pa.Table]:
    """List the images of each source, which can be read until the block ends.

    Rows are in the order of the sources, then of file names, then of places in an archive.
    `columns["image"]` names the column to use in a table of paths.
    """
    locations = list(dict.fromkeys(map(Location.of, sources)))
    with tempfile.TemporaryDirectory(prefix="dermray-") as scratch:
        names = dict(zip(locations, _source_names(locations), strict=True))
        tables = [
            _list_source(location, name, columns.get("image"), Path(scratch))
            for location, name in names.items()
        ]
        used = {name: "" for table in tables for name in path_columns(table)}
        listing = pa.concat_tables([SCHEMA.empty_table(), *tables])
        named = [name for file, name in names.items() if not _is_archive(name) and file.entry()]
        yield set_masks_aside(listing, named).replace_schema_metadata(used)


def path_columns(listing: pa.Table) -> list[str]:
    """The columns in which a listing's tables of paths had them, kept in its schema."""
    return [name.decode() for name in listing.schema.metadata or ()]


def _list_source(location: Location, name: str, column: str | None, scratch: Path) -> pa.Table:
    entry = location.entry()
    if entry is None:
        if not location.is_dir():
            raise UserError(f"{location} does not exist. Name a folder, image, archive or table.")
        return _list_folder(location, name, scratch)
    if _is_archive(entry.path):
        members, damage = _list_archive(Archive(location, entry.version), scratch)
        if damage:
            raise UserError(f"Cannot read {location}: {damage}. Copy or download it again.")
        return _table(members, name)
    if entry.path.lower().endswith((*TABLE_SUFFIXES, ".txt")):
        from dermray.images.path_tables import listed_files

        column, files = listed_files(location, column)
        table = _table((_loose(*found) for found in files), name).sort_by("path")
        return table.replace_schema_metadata({column: ""})
    return _table([_loose(entry, location.url)], name)


def _list_folder(folder: Location, name: str, scratch: Path) -> pa.Table:
    prefix = (folder / "").url
    packed: list[Entry] = []
    marks: list[str] = []

    def loose_files() -> Iterator[Member]:
        for entry in folder.walk():
            if "/_" in entry.path:
                marks.extend(store_folders([entry.path]))
            if not _may_be_image(entry.path):
                continue
            if _is_archive(entry.path):
                packed.append(entry)
            else:
                yield _loose(entry, prefix + entry.path)

    def unpacked(entry: Entry) -> pa.Table:
        members, damage = _list_archive(Archive(folder / entry.path, entry.version), scratch)
        members = [member._replace(name=f"{entry.path}/{member.name}") for member in members]
        if damage:  # a row of its own, so that it is counted and shown like any bad image
            members.append(_loose(entry, prefix + entry.path)._replace(fault=damage))
        return _table(members, name)

    loose = _table(loose_files(), name)
    outputs = tuple(set(marks))
    if outputs:
        loose = loose.filter([not path.startswith(outputs) for path in loose["path"].to_pylist()])
    packed = sorted(entry for entry in packed if not entry.path.startswith(outputs))
    with ThreadPoolExecutor(_LISTINGS_AT_ONCE) as pool:
        return pa.concat_tables([loose.sort_by("path"), *pool.map(unpacked, packed)])


def _list_archive(archive: Archive, scratch: Path) -> tuple[list[Member], str | None]:
    """The members that could be listed, and what stopped the listing, if anything did."""
    members: dict[str, Member] = {}
    damage = None
    try:
        for member in archive.members(_may_be_image, scratch / os.urandom(8).hex()):
            if _is_archive(member.name):
                member = member._replace(fault="it is an archive in an archive. Unpack the outer")
            members[member.name] = member  # of two with one name, unpacking leaves the later
    except ImageError as error:
        damage = str(error)
    except FileNotFoundError:
        damage = "the file does not exist"
    return list(members.values()), damage


def _loose(entry: Entry, url: str) -> Member:
    return Member(entry.path, entry.size, entry.version, url, None, 0, entry.size, _LOOSE)


def _table(members: Iterable[Member], source: str) -> pa.Table:
    """Built a batch at a time, as Python's objects are several times the size of Arrow's."""
    batches = []
    members = iter(members)
    while batch := list(islice(members, _ROWS_A_BATCH)):
        names, sizes, versions, files, *rest = zip(*batch, strict=True)
        paths = list(map(_printable, names))
        ids = [_EXTENSION.sub("", path.rpartition("/")[2]) for path in paths]
        keys = [paths, ids, [source] * len(batch), sizes, versions]
        batches.append(pa.record_batch([*keys, list(map(os.fsencode, files)), *rest], SCHEMA))
    return pa.Table.from_batches(batches, SCHEMA)


def _source_names(locations: list[Location]) -> list[str]:
    """Each source's last name, with as many of its parents as it takes to tell them apart."""
    parts = [_printable(location.url).split("/") for location in locations]
    depths = [1] * len(parts)
    while True:
        names = ["/".join(path[-depth:]) for path, depth in zip(parts, depths, strict=True)]
        uses = Counter(names)
        if len(uses) == len(names):
            return names
        depths = [depth + (uses[name] > 1) for name, depth in zip(names, depths, strict=True)]


def _printable(name: str) -> str:
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def _may_be_image(path: str) -> bool:
    return not _NOT_IMAGES.search(path)


def _is_archive(path: str) -> bool:
    return path.lower().endswith(archives.SUFFIXES)
