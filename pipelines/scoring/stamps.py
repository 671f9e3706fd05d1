"""Whether a file with its old size and time is still the same file.

Copy tools keep a file's time, and a camera or a zip may give many files the same one. So where a
file's `STAMP` has changed, its bytes decide.
"""

import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dermray.console import progress
from dermray.errors import ImageError, OutageError, StorageError
from dermray.images.containers import LOOSE
from dermray.images.sources import ImageFile, image_files
from dermray.results import Results
from dermray.results.details import as_mask, differs, with_columns
from dermray.results.schema import STAMP

_READS_AT_ONCE = 8
_ROWS_AT_ONCE = 20_000  # as Python objects


def with_stamps(listing: pa.Table) -> pa.Table:
    """Null in S3 and in archives, where a file's version comes from its bytes or its container."""
    is_loose = pc.and_not(
        pc.equal(listing["method"], LOOSE), pc.starts_with(listing["file"], "s3:")
    )
    files = pc.if_else(is_loose, listing["file"], None)
    inodes, times = np.zeros(len(files), np.uint64), np.zeros(len(files), np.int64)
    for start in range(0, len(files), _ROWS_AT_ONCE):
        for row, file in enumerate(files.slice(start, _ROWS_AT_ONCE).to_pylist(), start):
            if file:
                with suppress(OSError):  # reading it will say why
                    stat = os.stat(file)  # noqa: PTH116
                    inodes[row], times[row] = stat.st_ino, stat.st_ctime_ns
    columns = [pa.array(values, mask=times == 0) for values in (inodes, times)]
    return with_columns(listing, pa.table(columns, STAMP))


def recognised(images: pa.Table, results: Results, sources: list[int]) -> pa.Table:
    """The `path`, `STAMP` and `source_number` of the rows whose file has only a new stamp, or has
    turned up in this source. `sources` are its numbers."""
    stored = results.read(["path", "sha256", "size", "version", "source_number", *STAMP.names])
    before = stored.take(pc.index_in(images["path"], stored["path"]))
    looks_the_same = ~differs(images, before, ["size", "version"])
    is_restamped = differs(images, before, STAMP.names)
    # Version 1 has no stamps, so its rows are trusted once more rather than all read again.
    is_in_doubt = looks_the_same & is_restamped & as_mask(before["inode"].is_valid())
    is_same = looks_the_same & ~is_in_doubt
    if is_in_doubt.any():
        found = pa.array(list(hashes_of(images.filter(is_in_doubt))), pa.string())
        is_same[is_in_doubt] = as_mask(pc.equal(found, before["sha256"].filter(is_in_doubt)))
    is_foreign = ~np.isin(before["source_number"].fill_null(0).to_numpy(), sources)
    rows = images.select(["path", *STAMP.names]).filter(is_same & (is_restamped | is_foreign))
    return rows.append_column("source_number", pa.repeat(sources[0], len(rows)))


def hashes_of(listing: pa.Table) -> Iterator[str | None]:
    """None for a file that cannot be read."""

    def read(file: ImageFile) -> str | None:
        try:
            return hashlib.sha256(file.read()).hexdigest()
        except OutageError:
            raise
        except ImageError, StorageError:
            return None

    if not len(listing):
        return
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool, progress("Comparing", len(listing)) as advance:
        for batch in listing.to_batches(_READS_AT_ONCE * 8):
            yield from pool.map(read, image_files(batch))
            advance(len(batch))
