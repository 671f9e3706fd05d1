"""RESULTS: a Parquet dataset with one row for each image, read and written only here.

Each part has a twin under `_extras/` with the same rows, which holds what is not for users' tools.
Its extension is not `.parquet`, so that no reader's wildcard takes it for a part.
"""

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import BaseModel

from dermray.errors import UserError
from dermray.model.spec import ModelSpec
from dermray.storage.locations import Location
from dermray.storage.store import Manifest, Writer, read_manifest

METADATA = pa.schema(
    {
        "lesion_id": pa.string(),
        "patient_id": pa.string(),
        "age": pa.float64(),
        "sex": pa.string(),
        "site": pa.string(),
    }
)
EXTRAS = pa.schema(
    {
        "size": pa.int64(),
        "version": pa.string(),  # the file's time, ETag or checksum when it was read
        "retry": pa.bool_(),  # it failed for a reason that may pass
        "thumbnail": pa.binary(),  # JPEG
        "precision": pa.string(),  # the manifest's, or fp32 where a machine lacked that
    }
)
# Columns of a scored batch that are stored as files under `_heatmaps/`, with their extensions.
HEATMAP_FILES = {"overlay": ".jpg", "heat": ".npy"}

_PART_ROWS = 4096  # parts are merged until they have this many
_MAX_SMALL_PARTS = 8
_READS_AT_ONCE = 16  # to hide an object store's latency


def results_schema(spec: ModelSpec) -> pa.Schema:
    """The columns that users see."""
    text, number = pa.string(), pa.float32()
    return pa.schema(
        [
            *[(name, text) for name in ("path", "image_id", "sha256", "phash", "status", "error")],
            ("label", text),
            ("confidence", number),
            *[(f"prob_{name}", number) for name in spec.classes],
            ("tags", pa.list_(text)),
            *[(f"tag_{name}", number) for name in spec.tags],
            ("embedding", pa.list_(number)),
            ("unfamiliar", pa.bool_()),
            ("novelty", number),
            ("split", text),
            ("views", pa.int32()),
            ("model", text),
            *METADATA,
        ]
    )


def heatmap_stem(path: str) -> str:
    """Where an image's heat map is kept. A path is users' text, so it never becomes a file name."""
    readable = re.sub(r"[^\w-]+", "_", path.rpartition("/")[2].rsplit(".", 1)[0])[:50]
    return f"_heatmaps/{readable}-{hashlib.sha256(path.encode()).hexdigest()[:12]}"


class Part(BaseModel, frozen=True):
    name: str
    rows: int

    @property
    def file(self) -> str:
        return f"part-{self.name}.parquet"

    @property
    def extras_file(self) -> str:
        return f"_extras/{self.name}.pq"


class ResultsManifest(Manifest):
    format: str = "dermray-results"
    version: int = 1
    id: str = ""  # stays the same as the folder is updated, moved or copied
    model: ModelSpec
    model_name: str  # what `open_model` was given
    views: int | Literal["auto"]
    precision: str
    heatmaps: bool = False
    out_of_fold: bool = False  # rows come from several models, so embeddings do not compare
    parts: tuple[Part, ...] = ()

    def files(self) -> set[str]:
        return {name for part in self.parts for name in (part.file, part.extras_file)}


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
        arrays = {"precision": pa.nulls(part.rows, pa.string())}  # release 0.1 recorded none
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
        schema = self.schema
        return pa.table(arrays, pa.schema([schema.field(column) for column in columns]))


def open_results(source: "str | os.PathLike[str] | Location | Results") -> Results:
    if isinstance(source, Results):
        return source
    folder = Location.of(source)
    if (manifest := read_manifest(folder, ResultsManifest)) is None:
        raise UserError(f"{source} holds no results. Give the --out folder of `dermray score`.")
    return Results(folder, manifest)


class ResultsWriter:
    """Every commit leaves one row for each path, so a run can stop anywhere."""

    def __init__(self, store: Writer[ResultsManifest], results: Results) -> None:
        self._store = store
        self.results = results
        self._homes: dict[str, str] = {}  # the part of each row that is due to be replaced

    def expect_changes(self, paths: pa.Array | pa.ChunkedArray) -> None:
        """Name the stored rows that `add` may replace or `remove` drop."""
        if len(paths):
            stored, parts = self.results.read(["path"])["path"], self.results.manifest.parts
            rows = np.flatnonzero(pc.is_in(stored, paths))
            homes = np.cumsum([part.rows for part in parts]).searchsorted(rows, side="right")
            for path, home in zip(stored.take(rows).to_pylist(), homes, strict=True):
                self._homes[path] = parts[home].name

    def add(self, batch: pa.Table) -> None:
        """Commit scored rows, in place of any earlier ones for the same paths."""
        paths = batch["path"].to_pylist()
        replaced = [path for path in paths if path in self._homes]
        self._delete_heatmaps(replaced)
        for column in HEATMAP_FILES.keys() & batch.column_names:
            for path, data in zip(paths, batch[column].to_pylist(), strict=True):
                if data is not None:
                    name = heatmap_stem(path) + HEATMAP_FILES[column]
                    (self.results.folder / name).write_bytes(data)
        self._commit(replaced, [batch.select(self.results.schema.names)])

    def remove(self, paths: Collection[str]) -> None:
        self._delete_heatmaps(paths)
        self._commit(paths, [])

    def _delete_heatmaps(self, paths: Collection[str]) -> None:
        for path in paths if self.results.manifest.heatmaps else ():
            for extension in HEATMAP_FILES.values():
                (self.results.folder / (heatmap_stem(path) + extension)).delete()

    def _commit(self, dropped: Collection[str], added: list[pa.Table]) -> None:
        parts = self.results.manifest.parts
        rewritten = {self._homes.pop(path) for path in dropped}
        small = {part.name for part in parts if part.rows < _PART_ROWS}
        if len(small) >= _MAX_SMALL_PARTS:
            rewritten |= small
        survives = ~pc.field("path").isin(pa.array(list(dropped), pa.string()))
        survivors = (
            self.results.read_part(part, self.results.schema.names).filter(survives)
            for part in parts
            if part.name in rewritten
        )
        kept = [part for part in parts if part.name not in rewritten]
        written = [self._write(table) for table in _merged(chain(survivors, added))]
        manifest = self.results.manifest.model_copy(update={"parts": (*kept, *written)})
        self._store.commit(manifest)
        self.results = Results(self.results.folder, manifest)

    def _write(self, table: pa.Table) -> Part:
        part = Part(name=self._store.new_name(), rows=len(table))
        public = table.drop_columns(EXTRAS.names)
        for name, columns in [(part.extras_file, table.select(EXTRAS.names)), (part.file, public)]:
            buffer = pa.BufferOutputStream()
            pq.write_table(columns, buffer, use_dictionary=False)
            (self.results.folder / name).write_bytes(buffer.getvalue().to_pybytes())
        moved = self._homes.keys() & table["path"].to_pylist()
        self._homes |= dict.fromkeys(moved, part.name)
        return part


@contextmanager
def write_results(folder: Location, settings: ResultsManifest) -> Iterator[ResultsWriter]:
    """Become the one writer of a RESULTS folder, which is started with `settings` if it is empty.

    Out-of-fold rows are written all at once, so a resumed run starts them again.
    """
    with Writer(folder, ResultsManifest) as store:
        manifest = store.manifest
        if not (manifest and manifest.parts) or (manifest.out_of_fold and settings.out_of_fold):
            manifest = settings.model_copy(update={"id": store.new_name()})
        else:
            _require_same(folder, manifest, settings)
            manifest = manifest.model_copy(update={"model_name": settings.model_name})
        if manifest != store.manifest:
            store.commit(manifest)
        yield ResultsWriter(store, Results(folder, manifest))


def _require_same(folder: Location, stored: ResultsManifest, wanted: ResultsManifest) -> None:
    if stored.out_of_fold:
        raise UserError(f"{folder} holds a training run's out-of-fold rows. Choose a new --out.")
    name, fingerprint = stored.model_name, stored.model.fingerprint
    if fingerprint != wanted.model.fingerprint:
        if name and name == wanted.model_name:
            raise UserError(
                f"{folder} was scored with an earlier version of {name} (fingerprint "
                f"{fingerprint}). Choose a new --out to score every image with today's, or give "
                "--model a copy of the earlier one's folder."
            )
        was = f"another model ({name}, fingerprint {fingerprint})"
    elif stored.views != wanted.views:
        was = f"--views {stored.views}"
    elif stored.precision != wanted.precision:
        was = f"--precision {stored.precision}"
    elif stored.heatmaps != wanted.heatmaps:
        was = "--heatmaps" if stored.heatmaps else "no --heatmaps"
    else:
        return
    raise UserError(f"{folder} was scored with {was}. Use the same again, or choose a new --out.")


def _merged(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The same rows in tables of full size, but for the last."""
    waiting: list[pa.Table] = []
    for table in tables:
        waiting.append(table)
        if sum(map(len, waiting)) >= _PART_ROWS:
            yield pa.concat_tables(waiting)
            waiting = []
    if any(map(len, waiting)):
        yield pa.concat_tables(waiting)
