"""Changing a RESULTS folder."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dermray.errors import UserError
from dermray.results.reader import Results
from dermray.results.schema import EXTRAS, HEATMAP_FILES, Part, ResultsManifest, heatmap_stem
from dermray.storage.locations import Location
from dermray.storage.store import Writer

_PART_ROWS = 4096  # parts are merged until they have this many
_MAX_SMALL_PARTS = 8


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
        if self.results.manifest.version < 2:  # other tools need all parts to have one schema
            rewritten = {part.name for part in parts}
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
        if manifest != store.manifest and manifest.version > 1:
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
