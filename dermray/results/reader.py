"""Reading a RESULTS folder, a few columns and one part at a time."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dermray.errors import UserError
from dermray.model.spec import ModelSpec
from dermray.results.erasure import Erased
from dermray.results.schema import EXTRAS, REMEMBERED, Part, ResultsManifest, results_schema
from dermray.storage.locations import Location
from dermray.storage.store import is_intact, read_manifest

READS_AT_ONCE = 16  # to hide an object store's latency


class DamagedError(UserError):
    """A stored file is missing, or is not what was written."""


@dataclass(frozen=True)
class Results:
    folder: Location
    manifest: ResultsManifest
    intact: set[str] = field(default_factory=set, compare=False, repr=False)  # files checked so far

    @property
    def spec(self) -> ModelSpec:
        return self.manifest.model

    @property
    def schema(self) -> pa.Schema:
        """Users' columns and the extras, any of which can be read."""
        return pa.schema([*results_schema(self.spec), *EXTRAS])

    def __len__(self) -> int:
        return sum(part.rows for part in self.manifest.parts)

    def scan(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """These columns a part at a time, always in the same order."""
        return (self.read_part(part, columns) for part in self.manifest.parts)

    def scan_rows(self, columns: Sequence[str], rows: np.ndarray) -> Iterator[pa.Table]:
        """These columns of these ascending rows, from only the parts that hold them."""
        start = 0
        for part in self.manifest.parts:
            first, last = rows.searchsorted([start, start + part.rows])
            if first < last:
                yield self.read_part(part, columns).take(rows[first:last] - start)
            start += part.rows

    def read(self, columns: Sequence[str]) -> pa.Table:
        empty = self.schema.empty_table().select(columns)
        with ThreadPoolExecutor(1 if self.folder.is_local else READS_AT_ONCE) as pool:
            parts = pool.map(lambda part: self.read_part(part, columns), self.manifest.parts)
            return pa.concat_tables([empty, *parts])

    def read_part(self, part: Part, columns: Sequence[str]) -> pa.Table:
        """A column that the part was stored without is null."""
        schema = pa.schema(list(map(self.schema.field, columns)))
        arrays = {column.name: pa.nulls(part.rows, column.type) for column in schema}
        for name, is_extra in [(part.file, False), (part.extras_file, True)]:
            if wanted := [column for column in columns if (column in EXTRAS.names) == is_extra]:
                # Thumbnails are most of a folder. Where they are not wanted, page checksums do.
                table = self.read_file(name, wanted, check=not is_extra or "thumbnail" in wanted)
                arrays |= {column: table[column] for column in table.column_names}
        return pa.table(arrays, schema)

    def remembered(self) -> pa.Table:
        """What is known of the images that have no row for now."""
        if name := self.manifest.remembered_file:
            return self.read_file(name, REMEMBERED)
        return self.schema.empty_table().select(REMEMBERED)

    def erased(self) -> Erased:
        return Erased.read(self.folder, self.manifest)

    def read_file(self, name: str, columns: Sequence[str], *, check: bool = True) -> pa.Table:
        """Each page that is read is held to its own checksum; `check` is for the whole file's."""
        file, recorded = self.folder / name, self.manifest.checksums.get(name)
        with suppress(OSError, pa.ArrowException, UnicodeError):
            if not check or name in self.intact or is_intact(file, recorded):
                with file.open() as opened:
                    table = pq.ParquetFile(opened, page_checksum_verification=True).read(columns)
                if check:
                    self.intact.add(name)
                return table
        raise DamagedError(
            f"{file} is missing or damaged. If `score` is running, wait for it. Otherwise copy "
            "the folder again, or run the same `score` command, which scores those images again."
        )


def open_results(source: "str | os.PathLike[str] | Location | Results") -> Results:
    if isinstance(source, Results):
        return source
    folder = Location.of(source)
    if (manifest := read_manifest(folder, ResultsManifest)) is None:
        raise UserError(f"{source} holds no results. Give the --out folder of `dermray score`.")
    return Results(folder, manifest)
