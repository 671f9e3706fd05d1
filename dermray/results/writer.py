"""Changing a RESULTS folder. Each commit leaves one row a path, so a run can stop anywhere."""

import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dermray.console import counted, warn
from dermray.errors import UserError
from dermray.results import heatmap_files
from dermray.results.damage import find_damage
from dermray.results.details import as_mask, differs, digests, image_hashes, is_among, with_columns
from dermray.results.erasure import IMAGES, Erased
from dermray.results.reader import Results
from dermray.results.schema import EXTRAS, METADATA, REMEMBERED, Part, ResultsManifest
from dermray.storage.locations import Location
from dermray.storage.store import Writer

_PART_ROWS = 4096  # parts are merged until they have this many
_MAX_SMALL_PARTS = 8
_LASTING = {"id", "erased_file", "remembered_file", "checksums"}  # these outlive a folder's rows


class ResultsWriter:
    """It lets no erased image in, and remembers the details of an image whose row it replaces.

    That image may only have moved, or its file may be unreadable for a night.
    """

    def __init__(self, store: Writer[ResultsManifest], manifest: ResultsManifest) -> None:
        self._store = store
        self.results = Results(store.folder, manifest)
        self.erased = self.results.erased()
        self._part_of: dict[str, str] = {}  # by path, for the rows that are due to change
        self._repair()
        self.without_heatmap = heatmap_files.sweep(self.results)

    def expect_changes(self, paths: pa.Array | pa.ChunkedArray) -> None:
        """Name the stored rows that `add` may replace."""
        if len(paths):
            stored, parts = self.results.read(["path"])["path"], self.results.manifest.parts
            rows = np.flatnonzero(pc.is_in(stored, paths))
            numbers = np.cumsum([part.rows for part in parts]).searchsorted(rows, side="right")
            for path, number in zip(stored.take(rows).to_pylist(), numbers, strict=True):
                self._part_of[path] = parts[number].name

    def add(self, batch: pa.Table, source_number: int = 0) -> None:
        """Commit scored rows, in place of any earlier ones for the same paths."""
        paths, images = batch["path"].to_pylist(), _with_digests(batch)
        if (is_erased := self.erased.covers(images)).any():
            # Later tables may not say whose these are.
            self.erase(self.erased.with_later_photos(images.filter(is_erased)))
        replaced = [path for path in paths if path in self._part_of]
        remembered, batch = self._displaced_by(batch, replaced), batch.filter(~is_erased)
        if replaced or len(batch):
            marks = {"source_number": source_number, "stored_at": time.time_ns()}
            rows = with_columns(batch, {n: pa.repeat(v, len(batch)) for n, v in marks.items()})
            rows = rows.select(self.results.schema.names).cast(self.results.schema)
            self._commit(replaced, [rows], remembered=remembered)
            heatmap_files.write(self.results.folder, batch)

    def remove(self, paths: pa.Array | pa.ChunkedArray) -> None:
        """Drop these rows, or what is remembered of a path that has none."""
        self.expect_changes(paths)
        rows = [path for path in paths.to_pylist() if path in self._part_of]
        remembered = self.results.remembered()
        rowless = pa.array(set(paths.to_pylist()).difference(rows), pa.string())
        self._commit(rows, remembered=remembered.filter(~is_among(remembered["path"], rowless)))

    def amend(self, changes: pa.Table) -> None:
        """Put these columns in place of those that the rows with the same `path` have."""

        def amended(part: Part) -> pa.Table:
            rows = self.results.read_part(part, self.results.schema.names)
            ours = changes.filter(part_of == part.name)
            places = pc.index_in(rows["path"], ours["path"])
            new = ours.take(places).cast(rows.select(ours.column_names).schema)
            columns = {n: pc.if_else(places.is_valid(), new[n], rows[n]) for n in new.column_names}
            return with_columns(rows, columns)

        self.expect_changes(changes["path"])
        part_of = np.array(
            [self._part_of.pop(path) for path in changes["path"].to_pylist()], object
        )
        if names := set(part_of):
            parts = self.results.manifest.parts
            self._commit(
                added=(amended(part) for part in parts if part.name in names),
                parts=tuple(part for part in parts if part.name not in names),
            )

    def save(self, **settings: object) -> None:
        """Commit the manifest with these changes, unless it is stored like that already."""
        if self.results.manifest.model_copy(update=settings) != self._store.manifest:
            self._commit((), (), None, **settings)

    def images(self) -> pa.Table:
        """Each row, and then each image that is remembered: `REMEMBERED`, `IMAGES` and `status`."""
        rows = self.results.read([*REMEMBERED, "version", "changed_at", "status"])
        both = pa.concat_tables([rows, self.results.remembered()], promote_options="default")
        return _with_digests(both)

    def erase(self, erasure: Erased) -> pa.Table:
        """Drop what this covers, and keep it out from now on. Returns those of `images`."""
        images, erased, rows = self.images(), self.erased | erasure, len(self.results)
        leaving = erased.covers(images)
        erased = erased.with_images(images.filter(leaving).select(IMAGES.names))
        # An error row may be all that is left of an erased image's file.
        is_error = as_mask(pc.equal(images["status"], "error"))
        leaving |= is_error & is_among(images["path"], images["path"].filter(leaving))
        if erased == self.erased and not leaving.any():
            return images.filter(leaving)
        self._store.write(name := f"_erased-{self._store.new_name()}.txt", erased.pack())
        paths = images["path"][:rows].filter(leaving[:rows])
        self.expect_changes(paths)
        # A source's name may be the patient's.
        numbers = images["source_number"].fill_null(0).to_numpy()
        emptied = set(np.setdiff1d(numbers[leaving], numbers[~leaving]).tolist())
        sources = self.results.manifest.sources
        self._commit(
            paths.to_pylist(),
            remembered=self.results.remembered().filter(~leaving[rows:]),
            erased_file=name,
            sources=tuple("" if n in emptied else url for n, url in enumerate(sources)),
        )
        self.erased = erased
        return images.filter(leaving)

    def forget_replaced(self) -> None:
        """After a whole run, remember only the images that may yet come back: as a file that is
        unreadable, or one whose row was in a damaged part."""
        if not len(remembered := self.results.remembered()):
            return
        rows = self.results.read(["path", "sha256", "size", "status", "retry", *METADATA.names])
        failed = rows.filter(pc.equal(rows["status"], "error"))
        stays = is_among(remembered["path"], failed["path"])
        stays |= is_among(remembered["size"], failed["size"].filter(failed["retry"]))
        has_row = is_among(remembered["sha256"], rows["sha256"])
        stays |= ~has_row & ~is_among(remembered["path"], rows["path"])
        if stays.all():
            return
        self._commit(remembered=remembered.filter(stays))
        gone = remembered.filter(~stays & ~has_row)
        bare = rows["path"].filter(~_has_details(rows))
        if paths := gone["path"].filter(_has_details(gone) & is_among(gone["path"], bare)):
            warn(
                f"Dropped the stored metadata of {counted(len(paths), 'replaced file')}, such as "
                f"{paths[0]}. If it holds for the new photo, give it again with --metadata."
            )

    def _displaced_by(self, rows: pa.Table, replaced: Collection[str]) -> pa.Table | None:
        """What to remember once `rows` are stored, or None if that stays as it is."""
        names, displaced = {self._part_of[path] for path in replaced}, []
        for part in (part for part in self.results.manifest.parts if part.name in names):
            old = self.results.read_part(part, [*REMEMBERED, "status"])
            old = old.filter(is_among(old["path"], rows["path"]))
            new = rows.select(["sha256", "status"]).take(pc.index_in(old["path"], rows["path"]))
            was_ok = as_mask(pc.equal(old["status"], "ok"))
            displaced.append(old.filter(was_ok & differs(new, old, new.column_names)))
        if not any(map(len, displaced)):
            return None
        latest = pa.concat_tables(displaced).select(REMEMBERED)
        return pa.concat_tables([latest, self.results.remembered()])

    def _repair(self) -> None:
        if damage := find_damage(self.results):
            parts = self.results.manifest.parts
            self._commit(
                added=damage.whole_rows,
                remembered=damage.remembered,
                parts=tuple(part for part in parts if part not in damage.parts),
            )

    def _commit(
        self,
        dropped: Collection[str] = (),
        added: Iterable[pa.Table] = (),
        remembered: pa.Table | None = None,
        **changes: object,
    ) -> None:
        manifest = self.results.manifest.model_copy(update=changes)
        parts = manifest.parts
        rewritten = {self._part_of.pop(path) for path in dropped}
        if manifest.version < 2:  # other tools need all parts to have the same columns
            rewritten = {part.name for part in parts}
        if len(small := {p.name for p in parts if p.rows < _PART_ROWS}) >= _MAX_SMALL_PARTS:
            rewritten |= small
        survives = ~pc.field("path").isin(pa.array(list(dropped), pa.string()))
        survivors = (
            self.results.read_part(part, self.results.schema.names).filter(survives)
            for part in parts
            if part.name in rewritten
        )
        written = [self._write_part(table) for table in _merged(chain(survivors, added))]
        manifest.parts = (*(part for part in parts if part.name not in rewritten), *written)
        if remembered is not None:
            manifest.remembered_file = None
            if len(remembered):
                manifest.remembered_file = f"_remembered-{self._store.new_name()}.pq"
                self._write_file(manifest.remembered_file, remembered)
        # Heat maps go before their rows and come after them, so a kill leaves none without a row.
        if manifest.heatmaps:
            heatmap_files.delete(self.results.folder, dropped)
        self._store.commit(manifest)
        self.results = Results(self.results.folder, manifest, self.results.intact)

    def _write_part(self, table: pa.Table) -> Part:
        part = Part(name=self._store.new_name(), rows=len(table))
        self._write_file(part.extras_file, table.select(EXTRAS.names))
        self._write_file(part.file, table.drop_columns(EXTRAS.names))
        moved = self._part_of.keys() & table["path"].to_pylist()
        self._part_of |= dict.fromkeys(moved, part.name)
        return part

    def _write_file(self, name: str, table: pa.Table) -> None:
        buffer = pa.BufferOutputStream()
        pq.write_table(table, buffer, use_dictionary=False, write_page_checksum=True)
        self._store.write(name, buffer.getvalue().to_pybytes())
        self.results.intact.add(name)


@contextmanager
def write_results(folder: Location, settings: ResultsManifest) -> Iterator[ResultsWriter]:
    """Become the one writer of a RESULTS folder, which takes `settings` if it has no rows.

    Out-of-fold rows are written all at once, so a resumed run starts them again.
    """
    with Writer(folder, ResultsManifest) as store:
        stored = store.manifest
        if stored and stored.parts and not (stored.out_of_fold and settings.out_of_fold):
            _require_same(folder, stored, settings)
            manifest = stored.model_copy(update={"model_name": settings.model_name})
        else:
            lasting = stored.model_dump(include=_LASTING) if stored else {"id": store.new_name()}
            manifest = settings.model_copy(update=lasting)
        writer = ResultsWriter(store, manifest)
        writer.save()
        yield writer
        writer.forget_replaced()


def _with_digests(rows: pa.Table) -> pa.Table:
    return rows.append_column("digest", digests(image_hashes(rows)))


def _has_details(rows: pa.Table) -> np.ndarray:
    return np.any([as_mask(rows[name].is_valid()) for name in METADATA.names], axis=0)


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
