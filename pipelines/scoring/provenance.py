"""Which source each stored row came from, and whether its file is really gone from there."""

import posixpath
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dermray.errors import StorageError, UserError
from dermray.pipelines.scoring.stamps import hashes_of
from dermray.results import Results
from dermray.results.details import is_among
from dermray.storage.locations import Location
from dermray.tables.options import TABLE_SUFFIXES

_SAMPLE = 31  # stored images of a source that are looked for, to tell whether it has moved


@dataclass(frozen=True)
class Absent:
    """The paths of a source's rows that its listing lacks."""

    gone: pa.ChunkedArray
    out_of_reach: pa.ChunkedArray  # their absence may be an accident


def file_in(source: str | None, path: str) -> str:
    """Where a row's file is, as far as its source is known."""
    if not source or path.startswith(("/", "s3://")):
        return path
    location = Location(source)
    is_beside = location.name == path or source.lower().endswith((*TABLE_SUFFIXES, ".txt"))
    return str((location.parent if is_beside else location) / path)


def place_source(source: Location, images: pa.Table, results: Results) -> tuple[str, ...]:
    """The manifest's `sources` with this one, in place of any earlier one that has moved here.

    It is refused if it would overwrite another source's row.
    """
    if not (len(results) or results.manifest.remembered_file):
        return (source.url,)
    sources = list(results.manifest.sources or [""])
    if not results.manifest.sources and images["path"][:2].to_pylist() == [source.name]:
        return (source.url,)  # nothing says where the rows came from, and this very file was named
    if set(sources) == {source.url}:
        return tuple(sources)
    rows = results.read(["path", "image_id", "sha256", "size", "status", "source_number"])
    rows = rows.filter(pc.equal(rows["status"], "ok"))
    numbers = rows["source_number"].fill_null(0).to_numpy()
    is_namesake = is_among(rows["path"], images["path"])
    for number in np.unique(numbers[is_namesake] if source.url in sources else numbers).tolist():
        theirs = np.flatnonzero(numbers == number)
        if sources[number] != source.url and _has_moved(sources[number], rows.take(theirs), images):
            sources[number] = source.url
    is_foreign = np.array([url != source.url for url in sources])[numbers]
    _refuse_namesakes(source, images, rows.filter(is_foreign), sources, results.folder)
    return tuple(sources if source.url in sources else [*sources, source.url])


def unreachable(listing: pa.Table) -> list[str]:
    """The dangling links and damaged archives. What they hold is unknown, not gone."""
    is_faulty = pc.or_(listing["fault"].is_valid(), pc.equal(listing["version"], ""))
    return listing["path"].filter(is_faulty).to_pylist()


def find_absent(
    source: Location,
    numbers: list[int],
    images: pa.Table,
    faults: Collection[str],
    results: Results,
) -> Absent:
    """Call it once the listed images have their rows, as those show which files only moved.

    `faults` are from `unreachable`.
    """
    columns = ["path", "sha256", "patient_id", "size", "source_number"]
    rows, remembered = results.read([*columns, "version", "inode", "retry"]), results.remembered()
    rowless = remembered.select(columns).filter(~is_among(remembered["path"], rows["path"]))
    rows = pa.concat_tables([rows, rowless], promote_options="default")
    is_listed = is_among(rows["path"], images["path"])
    is_ours = np.isin(rows["source_number"].fill_null(0).to_numpy(), numbers)
    present, absent = rows.filter(is_listed), rows.filter(is_ours & ~is_listed)
    if not len(absent):
        return Absent(absent["path"], absent["path"])

    with_images = _folders_of(images["path"])

    @cache
    def is_out_of_reach(folder: str) -> bool:
        if not folder:
            return False
        if folder in faults or is_out_of_reach(posixpath.dirname(folder).rstrip("/")):
            return True
        # While its share is away, a mount point holds at most a note or some empty folders.
        return source.is_local and folder not in with_images and (source / folder).is_dir()

    folders = (posixpath.dirname(path) for path in absent["path"].to_pylist())
    in_doubt = np.fromiter(map(is_out_of_reach, folders), bool, len(absent))
    # A file that could not be read tonight may be one of these under a new name.
    in_doubt |= is_among(absent["size"], present["size"].filter(present["retry"]))
    # Files that were moved out of a folder leave it empty, too.
    in_doubt &= ~is_among(_identities(absent), _identities(present))
    return Absent(absent["path"].filter(~in_doubt), absent["path"].filter(in_doubt))


def _identities(rows: pa.Table) -> pa.ChunkedArray:
    """What a file keeps when it is moved, but not when it is copied."""
    file = pc.coalesce(rows["inode"].cast(pa.string()), rows["version"])
    return pc.binary_join_element_wise(rows["sha256"], file, rows["patient_id"].fill_null(""), " ")


def _folders_of(paths: pa.ChunkedArray) -> set[str]:
    """Every folder that has one of these somewhere below it."""
    folders: set[str] = set()
    while len(paths := paths.filter(pc.match_substring(paths, "/"))):
        paths = pc.replace_substring_regex(paths, "/[^/]*$", "").unique()
        folders.update(paths.to_pylist())
    return folders


def _has_moved(earlier: str, rows: pa.Table, images: pa.Table) -> bool:
    """Whether most of a source's images are among `images`, and no longer where they were.

    Version 1 did not record where that was. Then it is enough that half of the files with a row's
    name are that row's image, since a folder may have lost most of its photos over the years.
    """
    if by_name := not earlier and (is_named := is_among(rows["path"], images["path"])).any():
        rows = rows.filter(is_named)
    sample = rows.take(np.random.default_rng(0).permutation(len(rows))[:_SAMPLE])
    # Each image's likeliest files: the one with its path, its name and its size.
    places = {
        place
        for key in ("path", "image_id", "size")
        for place in pc.index_in(sample[key], images[key]).drop_null().to_pylist()
    }
    found = pa.array(list(hashes_of(images.take(pa.array(places, pa.int64())))), pa.string())
    share = is_among(sample["sha256"], found).mean()
    if share < 0.5 or (share == 0.5 and not by_name):
        return False
    files = [earlier, *(file_in(earlier, path) for path in sample["path"].to_pylist())]
    with suppress(StorageError):
        return not (earlier and any(Location(file).entry() for file in files))
    return True


def _refuse_namesakes(
    source: Location, images: pa.Table, others: pa.Table, sources: list[str], out: Location
) -> None:
    files = images.filter(is_among(images["path"], others["path"]))
    rows = others.take(pc.index_in(files["path"], others["path"]))
    for row, found in zip(rows.to_pylist(), hashes_of(files), strict=True):
        earlier, path = sources[row["source_number"] or 0], row["path"]
        if found != row["sha256"] and file_in(earlier, path) != file_in(source.url, path):
            raise UserError(
                f"{out} holds {path} of {earlier or 'another source'}, and {source} has another "
                "file of that name. Give it its own --out, or score a folder that holds both. If "
                "it is a copy that takes the first one's place, rename or delete the first."
            )
