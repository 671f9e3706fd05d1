"""Reading a RESULTS folder, a few columns and one part at a time."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dermray.errors import UserError
from dermray.model.spec import ModelSpec
from dermray.results.schema import EXTRAS, Part, ResultsManifest, results_schema
from dermray.storage.locations import Location
from dermray.storage.store import read_manifest

_READS_AT_ONCE = 16  # to hide an object store's latency


@dataclass(frozen=True)
class Results:
    folder: Location
    manifest: ResultsManifest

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
        with ThreadPoolExecutor(1 if self.folder.is_local else _READS_AT_ONCE) as pool:
            parts = pool.map(lambda part: self.read_part(part, columns), self.manifest.parts)
            return pa.concat_tables([empty, *parts])

    def read_part(self, part: Part, columns: Sequence[str]) -> pa.Table:
        """A column that the part was stored without is null."""
        schema = pa.schema(list(map(self.schema.field, columns)))
        arrays = {field.name: pa.nulls(part.rows, field.type) for field in schema}
        for name, is_extra in [(part.file, False), (part.extras_file, True)]:
            if wanted := [column for column in columns if (column in EXTRAS.names) == is_extra]:
                try:
                    with (self.folder / name).open() as file:
                        table = pq.ParquetFile(file).read(wanted)
                except (FileNotFoundError, pa.ArrowInvalid):
                    raise UserError(
                        f"{self.folder / name} is missing or damaged. If `score` is running, wait "
                        "for it; otherwise copy the folder again, or score into a new one."
                    ) from None
                arrays |= {column: table[column] for column in table.column_names}
        return pa.table(arrays, schema)


def open_results(source: "str | os.PathLike[str] | Location | Results") -> Results:
    if isinstance(source, Results):
        return source
    folder = Location.of(source)
    if (manifest := read_manifest(folder, ResultsManifest)) is None:
        raise UserError(f"{source} holds no results. Give the --out folder of `dermray score`.")
    return Results(folder, manifest)
