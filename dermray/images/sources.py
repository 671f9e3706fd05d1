"""Lists the images in folders, containers and tables of paths. `files` describes a listing."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from types import MappingProxyType

import pyarrow as pa

from dermray.console import counted, warn
from dermray.errors import ImageError, UserError
from dermray.images import containers
from dermray.images.containers import LOOSE, Member
from dermray.images.containers.archives import Archive
from dermray.images.containers.scratch import Scratch, scratch_space
from dermray.images.containers.sidecars import Sidecars
from dermray.images.files import SCHEMA, ImageFile, image_files, inner_table, mask_files
from dermray.images.masks import set_masks_aside
from dermray.storage.locations import Entry, Location
from dermray.storage.store import is_stored_file
from dermray.tables.options import TABLE_SUFFIXES

__all__ = ["ImageFile", "image_files", "inner_table", "mask_files", "open_sources", "path_columns"]

_WITH_FIELDS = SCHEMA.append(pa.field("fields", pa.large_string()))
_ROWS_A_BATCH = 20_000
_LISTINGS_AT_ONCE = 16
# An extension says little about an image, so this names what is none. The rest is tried.
_NOT_IMAGES = re.compile(
    r"""(^|/)(\.[^./]|\.\.[^/]|__MACOSX/|__pycache__/|@eaDir/|\$RECYCLE\.BIN/|~\$)
    |(^|/)((licen[cs]e|readme|copying|notice|attribution)[^./]*|dicomdir|_success|_lock|icon\r)$
    |\.(csv|tsv|xls[xm]?|ods|cls|txt|md|rst|rtf|pdf|docx?|pptx?|html?|xml|xmp|aae|jsonl?|ya?ml
       |toml|ini|cfg|log|db|sqlite|lnk|url|py|ipynb|r|sh|md5|sha256|npy|npz|pkl|pt|pth|ckpt
       |tab|ndjson|manifest|safetensors|onnx|faiss|prom|mov|mp4|avi|tmp|part|crdownload)$""",
    re.IGNORECASE | re.VERBOSE,
)
# A DICOM UID's last number is no extension. `#2` tells members of one name apart.
_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,4}(#\d+)?$")


@contextmanager
def open_sources(
    sources: Sequence[str | os.PathLike[str] | Location],
    *,
    columns: Mapping[str, str] = MappingProxyType({}),
) -> Iterator[pa.Table]:
    """List the images of each source, which can be read until the block ends.

    Rows are in the order of the sources, then of file names, then of places in a container.
    `columns["image"]` names the column to use in a table of paths.
    """
    locations = list(dict.fromkeys(map(Location.of, sources)))
    with scratch_space() as scratch:
        names = dict(zip(locations, _source_names(locations), strict=True))
        tables = [
            _list_source(location, name, columns.get("image"), scratch)
            for location, name in names.items()
        ]
        used = {name: "" for table in tables for name in path_columns(table)}
        listing = pa.concat_tables([_WITH_FIELDS.empty_table(), *tables])
        if listing["fields"].null_count == len(listing):
            listing = listing.drop_columns("fields")
        named = [
            name
            for (file, name), table in zip(names.items(), tables, strict=True)
            if len(table) and table["method"][0].as_py() == LOOSE and file.entry()
        ]
        yield set_masks_aside(listing, named).replace_schema_metadata(used)


def path_columns(listing: pa.Table) -> list[str]:
    """The columns in which a listing's tables of paths had them, kept in its schema."""
    return [name.decode() for name in listing.schema.metadata or ()]


def _list_source(location: Location, name: str, column: str | None, scratch: Scratch) -> pa.Table:
    entry = location.entry()
    if entry is None:
        if not location.is_dir():
            raise UserError(f"{location} does not exist. Name a folder, image, archive or table.")
        return _list_folder(location, name, scratch)
    if _is_container(entry.path):
        members, damage = _list_container(location, entry.version, scratch)
        if damage:
            advice = " Copy or download it again." if "damaged" in damage else ""
            raise UserError(f"Cannot read {location}: {damage}.{advice}")
        if members or not entry.path.lower().endswith(TABLE_SUFFIXES):
            return _table(members, name)
    if entry.path.lower().endswith((*TABLE_SUFFIXES, ".txt")):
        from dermray.images.path_tables import listed_files

        column, files = listed_files(location, column)
        table = _table((_loose(*found) for found in files), name).sort_by("path")
        return table.replace_schema_metadata({column: ""})
    return _table([_loose(entry, location.url)], name)


def _list_folder(folder: Location, name: str, scratch: Scratch) -> pa.Table:
    prefix = (folder / "").url
    packed: list[Entry] = []

    def loose_files() -> Iterator[Member]:
        for entry in folder.walk():
            if not _may_be_image(entry.path):
                continue
            if _is_container(entry.path):
                packed.append(entry)
            else:
                yield _loose(entry, prefix + entry.path)

    def contents(entry: Entry) -> pa.Table:
        members, damage = _list_container(folder / entry.path, entry.version, scratch)
        members = [member._replace(name=f"{entry.path}/{member.name}") for member in members]
        if damage:  # a row of its own, so that it is counted and shown like any bad image
            members.append(_loose(entry, prefix + entry.path)._replace(fault=damage))
        return _table(members, name)

    loose = _table(loose_files(), name)
    with ThreadPoolExecutor(_LISTINGS_AT_ONCE) as pool:
        return pa.concat_tables([loose.sort_by("path"), *pool.map(contents, sorted(packed))])


def _list_container(
    location: Location, version: str, scratch: Scratch
) -> tuple[list[Member], str | None]:
    """The members that could be listed, and what stopped the listing, if anything did."""
    members, damage, sidecars = [], None, Sidecars()
    if location.name.lower().endswith(containers.PARQUET_SUFFIXES):
        from dermray.images.containers import parquet

        found = parquet.members(location, version)
    elif location.name.lower().endswith(containers.HDF5_SUFFIXES):
        from dermray.images.containers import hdf5

        found = hdf5.members(location, version)
    else:
        found = Archive(location, version, _may_be_member, sidecars).members(scratch)
    try:
        for member in found:
            if _is_container(member.name):
                member = member._replace(fault="it is an archive in an archive. Unpack the outer")
            members.append(member)
    except ImageError as error:
        damage = str(error)
    except FileNotFoundError:
        damage = "the file does not exist"
    if unread := sidecars.unreadable:
        warn(f"{location}: cannot read {counted(len(unread), 'sidecar')}, such as {unread[0]}.")
    return sidecars.describe(containers.numbered(members)), damage


def _loose(entry: Entry, url: str) -> Member:
    return Member(entry.path, entry.size, entry.version, url, None, 0, entry.size, LOOSE)


def _table(members: Iterable[Member], source: str) -> pa.Table:
    """Built a batch at a time, as Python's objects are several times the size of Arrow's."""
    batches = []
    members = iter(members)
    while batch := list(islice(members, _ROWS_A_BATCH)):
        names, sizes, versions, files, *rest = zip(*batch, strict=True)
        paths = list(map(_printable, names))
        ids = [_EXTENSION.sub("", path.rpartition("/")[2]) for path in paths]
        keys = [paths, ids, [source] * len(batch), sizes, versions]
        batches.append(pa.record_batch([*keys, list(map(os.fsencode, files)), *rest], _WITH_FIELDS))
    return pa.Table.from_batches(batches, _WITH_FIELDS)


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
    return not (_NOT_IMAGES.search(path) or is_stored_file(path))


def _may_be_member(path: str) -> bool:
    """A Parquet file inside an archive is nearly always an ordinary table."""
    return _may_be_image(path) and not path.lower().endswith(containers.PARQUET_SUFFIXES)


def _is_container(path: str) -> bool:
    return path.lower().endswith(containers.SUFFIXES)
