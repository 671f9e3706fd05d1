"""Which source each stored row came from, and whether its file is really gone from there."""

import hashlib
import os
import posixpath
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dermray.errors import ImageError, OutageError, StorageError, UserError
from dermray.images.sources import ImageFile, image_files
from dermray.results import Results
from dermray.results.details import as_mask, is_among
from dermray.storage.locations import Location
from dermray.tables.options import TABLE_SUFFIXES

_SAMPLE = 31  # stored images of a source that are looked for, to tell whether it has moved
_READS_AT_ONCE = 8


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


def place_source(
    source: Location, images: pa.Table, results: Results
) -> tuple[int, tuple[str, ...]]:
    """This source's number, and the manifest's `sources` with it at that place.

    A source that holds most of an earlier one's images is that source, moved. Any other is new,
    and is refused if it would overwrite a row.
    """
    if not len(results):
        return 0, (source.url,)
    sources = list(results.manifest.sources or [""])
    rows = results.read(["path", "image_id", "sha256", "size", "status", "source_number"])
    rows = rows.filter(pc.equal(rows["status"], "ok"))
    numbers = rows["source_number"].fill_null(0).to_numpy()
    if source.url in sources:
        number = sources.index(source.url)
    elif not results.manifest.sources and images["path"][:2].to_pylist() == [source.name]:
        number = 0  # nothing says where these rows came from, and the user named this very file
    else:
        moved = _moved_source(images, rows, numbers)
        number = len(sources) if moved is None else moved
    _refuse_namesakes(source, images, rows.filter(numbers != number), sources, results.folder)
    return number, (*sources[:number], source.url, *sources[number + 1 :])


def unreachable(listing: pa.Table) -> list[str]:
    """The dangling links and damaged archives. What they hold is unknown, not gone."""
    is_faulty = pc.or_(listing["fault"].is_valid(), pc.equal(listing["version"], ""))
    return listing["path"].filter(is_faulty).to_pylist()


def find_absent(
    source: Location, number: int, images: pa.Table, faults: Collection[str], results: Results
) -> Absent:
    """Call it once the listed images have their rows, as those show which files only moved.

    `faults` are from `unreachable`.
    """
    rows = results.read(
        ["path", "sha256", "patient_id", "size", "version", "retry", "source_number"]
    )
    is_listed = is_among(rows["path"], images["path"])
    is_ours = as_mask(pc.equal(rows["source_number"].fill_null(0), number))
    present, absent = rows.filter(is_listed), rows.filter(is_ours & ~is_listed)
    if not len(absent):
        return Absent(absent["path"], absent["path"])

    @cache
    def is_out_of_reach(folder: str) -> bool:
        if not folder:
            return False
        if folder in faults or is_out_of_reach(posixpath.dirname(folder).rstrip("/")):
            return True
        return source.is_local and _is_empty_folder(source / folder)

    folders = (posixpath.dirname(path) for path in absent["path"].to_pylist())
    in_doubt = np.fromiter(map(is_out_of_reach, folders), bool, len(absent))
    # A file that could not be read tonight may be one of these under a new name.
    in_doubt |= is_among(absent["size"], present["size"].filter(present["retry"]))
    # Files that were moved out of a folder leave it empty, too.
    in_doubt &= ~is_among(_identities(absent), _identities(present))
    return Absent(absent["path"].filter(~in_doubt), absent["path"].filter(in_doubt))


def _identities(rows: pa.Table) -> pa.ChunkedArray:
    """What a file keeps when it is moved."""
    patients = rows["patient_id"].fill_null("")
    return pc.binary_join_element_wise(rows["sha256"], rows["version"], patients, " ")


def _is_empty_folder(folder: Location) -> bool:
    """As a mount point is while its share is away."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder.url) as children:
        return all(child.name.startswith(".") for child in children)
    return False


def _moved_source(images: pa.Table, rows: pa.Table, numbers: np.ndarray) -> int | None:
    for number in np.unique(numbers)[::-1].tolist():
        own = np.flatnonzero(numbers == number)
        sample = rows.take(np.random.default_rng(0).permutation(own)[:_SAMPLE])
        # Each image's likeliest files: the one with its path, its name and its size.
        places = {
            place
            for key in ("path", "image_id", "size")
            for place in pc.index_in(sample[key], images[key]).drop_null().to_pylist()
        }
        files = images.take(pa.array(places, pa.int64()))
        found = is_among(sample["sha256"], pa.array(list(_hashes(files)), pa.string()))
        if found.mean() > 0.5:
            return number
    return None


def _refuse_namesakes(
    source: Location, images: pa.Table, others: pa.Table, sources: list[str], out: Location
) -> None:
    files = images.filter(is_among(images["path"], others["path"]))
    rows = others.take(pc.index_in(files["path"], others["path"]))
    for row, found in zip(rows.to_pylist(), _hashes(files), strict=True):
        earlier, path = sources[row["source_number"] or 0], row["path"]
        if found != row["sha256"] and file_in(earlier, path) != file_in(source.url, path):
            raise UserError(
                f"{out} holds {path} of {earlier or 'another source'}, and {source} has another "
                "file of that name. Give it its own --out, or score a folder that holds both."
            )


def _hashes(listing: pa.Table) -> Iterator[str | None]:
    def read(file: ImageFile) -> str | None:
        try:
            return hashlib.sha256(file.read()).hexdigest()
        except OutageError:
            raise
        except ImageError, StorageError:
            return None

    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        for batch in listing.to_batches(_READS_AT_ONCE * 8):
            yield from pool.map(read, image_files(batch))
