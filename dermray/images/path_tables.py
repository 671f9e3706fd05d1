"""A table as a source: finds its column of paths, and the file that each cell names."""

import os
import posixpath
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from dermray.errors import UserError, suggestion
from dermray.storage.locations import Entry, Location

_IMAGE_NAME = re.compile(r"\.(jpe?g|jfif|png|webp|tiff?|bmp|hei[cf]|avif|gif|dcm|dicom)$", re.I)
_SAMPLE = 200  # rows looked at to tell which column holds the paths
_WORTH_LISTING = 500  # files in one S3 folder, above which listing it beats asking for each


def listed_files(table: Location, column: str | None) -> tuple[str, list[tuple[Entry, str]]]:
    """The column of paths, if it has a name, and each file's entry and URL.

    Relative paths start at the table's folder. A file that is missing has an empty version, so
    that it becomes an error row.
    """
    column, cells = _cells(table, column)
    files = {_locate(cell, table.parent): cell for cell in cells}
    entries = _entries(list(files))
    if files and not any(entries.values()):
        raise UserError(
            f"No file that {table} lists exists: {cells[0]!r} would be {next(iter(files))}. "
            "Paths must be absolute, s3:// URLs, or relative to the table's folder."
        )
    inside = (table.parent / "").url
    found = []
    for file, cell in files.items():
        key = file.url.removeprefix(inside) if file.url.startswith(inside) else cell
        found.append(((entries.get(file) or Entry("", 0, ""))._replace(path=key), file.url))
    return column, found


def _cells(table: Location, column: str | None) -> tuple[str, list[str]]:
    if table.name.lower().endswith(".txt"):
        lines = os.fsdecode(table.read_bytes()).removeprefix("\ufeff").splitlines()
        paths = [line.strip() for line in lines if line.strip()]
        if not paths or _IMAGE_NAME.search(paths[0]):  # a plain list, as `find` writes
            return "", paths

    from dermray.tables.columns import columns_named
    from dermray.tables.reading import read_table

    frame = read_table(table)
    if column is None:
        if frame.empty and not any(map(_IMAGE_NAME.search, frame.columns)):
            return "", []
        samples = {name: [name, *frame[name].dropna()[:_SAMPLE]] for name in frame.columns}
        column = _path_column(table, samples)
    if not (named := columns_named(frame, column)):
        raise UserError(
            f"{table} has no column {column!r}. {suggestion(column, frame.columns)} "
            "Where tables differ, name each one's: --column image=A,B."
        )
    header = named[:1] if _IMAGE_NAME.search(named[0]) else []  # the table has none: it is a path
    return named[0], [*header, *frame[named[0]].dropna()]


def _path_column(table: Location, samples: dict[str, list[str]]) -> str:
    likely = [
        name
        for name, cells in samples.items()
        if 2 * sum(bool(_IMAGE_NAME.search(cell)) for cell in cells) >= len(cells)
    ]
    if len(likely) > 1:  # such as a file's name beside its path: only one leads to the files
        likely = [
            name
            for name in likely
            if any(_locate(cell, table.parent).entry() for cell in samples[name][:20])
        ] or likely
    if len(likely) == 1:
        return likely[0]
    doubt = f"Several columns ({', '.join(likely)})" if likely else "No column"
    raise UserError(
        f"{doubt} of {table} seem{'' if likely else 's'} to hold paths of images. Name one with "
        "--column image=NAME, or give the images' folder as the source."
    )


def _locate(cell: str, folder: Location) -> Location:
    if cell.startswith(("/", "~/", "s3://")):
        return Location.of(cell)
    relative = cell.replace("\\", "/")  # as typed on Windows
    if folder.is_local:
        return Location(posixpath.normpath(f"{folder}/{relative}"))
    return Location("s3://" + posixpath.normpath(f"{folder}/{relative}".removeprefix("s3://")))


def _entries(files: list[Location]) -> dict[Location, Entry | None]:
    entries = {file: file.entry() for file in files if file.is_local}
    folders = defaultdict(list)
    for file in files:
        if not file.is_local:
            folders[file.parent].append(file)
    single = []
    for folder, inside in folders.items():
        if len(inside) < _WORTH_LISTING:
            single += inside
            continue
        names = {file.name for file in inside}
        entries |= {folder / entry.path: entry for entry in folder.walk() if entry.path in names}
    with ThreadPoolExecutor(64) as pool:
        return entries | dict(zip(single, pool.map(Location.entry, single), strict=True))
