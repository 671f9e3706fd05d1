"""The next commit of an index, while it is being written. Until `commit` no reader sees any."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dermray.console import progress, say
from dermray.results.details import as_mask, differs
from dermray.results.erasure import IMAGES, Erased
from dermray.results.schema import IDS
from dermray.retrieval.compressed import Codes
from dermray.retrieval.manifest import Compression, IndexManifest, Segment, read_index_manifest
from dermray.retrieval.nearest import exact_limit, tune
from dermray.retrieval.segments import (
    OpenSegment,
    all_records,
    as_scored,
    damaged,
    plain,
    write_records,
    write_segment,
)
from dermray.retrieval.vectors import Vectors
from dermray.storage.locations import Location
from dermray.storage.store import Writer

SEGMENT_ROWS = 16_384  # about 100 MB with thumbnails: the most that erasing one image rewrites
_MAX_SMALL_SEGMENTS = 8
_TUNE_AFTER = 0.25  # cases added or removed, as a share of those held. Training waits for 1.

Batch = tuple[pa.Table, np.ndarray, list[bytes]]  # records, vectors and thumbnails


class Draft:
    def __init__(self, store: Writer[IndexManifest], manifest: IndexManifest) -> None:
        self._store, self.manifest = store, manifest.model_copy()
        self._width = manifest.model.embedding_width
        self._segments = list(map(self._open, manifest.segments))
        self.erased = self._stored_erased = Erased.read(store.folder, manifest)
        self._dropped_keys = np.empty(0, np.int64)
        self._coded = manifest.compression.rows if manifest.compression else 0

    @property
    def records(self) -> pa.Table:
        return all_records(self._segments)

    def images(self) -> pa.Table:
        """The cases as an erasure sees them: a row for each, then one for each further id."""
        records = self.records
        cases = records.select(["path", "image_id", "digest", "lesion_id", "patient_id"])
        others = records["other_patients"]
        again = cases.select(["path", "image_id", "digest"]).take(pc.list_parent_indices(others))
        again = again.append_column("patient_id", pc.list_flatten(others))
        scored = as_scored(records).select(cases.column_names)
        has_id = pc.or_(*(scored[name].is_valid() for name in IDS))
        scored = scored.filter(as_mask(has_id) & differs(scored, cases, IDS))
        tables = [IMAGES.empty_table(), cases, again, scored]
        return pa.concat_tables(tables, promote_options="default")

    def erase(self, erasure: Erased) -> pa.Table:
        """Drop what this covers, and keep it out from now on. Returns those of `images`."""
        images, erased, cases = self.images(), self.erased | erasure, len(self.records)
        gone = images[:cases].filter(leaving := erased.covers(images)[:cases])
        self.erased = erased.with_images(gone)
        self.drop(leaving)
        return gone

    def revise(self, positions: np.ndarray, changes: pa.Table) -> None:
        """Put these columns in place of those that the rows at `positions` have."""
        start = 0
        for number, segment in enumerate(self._segments):
            rows = segment.entry.rows
            if len(ours := np.flatnonzero((positions >= start) & (positions < start + rows))):
                picks = np.arange(rows)
                picks[positions[ours] - start] = rows + np.arange(len(ours))
                records = plain(all_records([segment]))
                columns = {name: records[name] for name in records.column_names}
                for name in changes.column_names:
                    both = [*records[name].chunks, *changes[name].take(ours).chunks]
                    columns[name] = pa.chunked_array(both).take(picks)
                entry = segment.entry.model_copy(update={"records_name": self._store.new_name()})
                write_records(self._store, entry, pa.table(columns))
                self._segments[number] = self._open(entry)
            start += rows

    def drop(self, leaving: np.ndarray) -> None:
        """Rewrite the segments that hold these rows, without them."""
        coded = self.records["key"].to_numpy()[: self._coded][leaving[: self._coded]]
        self._dropped_keys = np.append(self._dropped_keys, coded)
        self._coded -= len(coded)
        segments, start = [], 0
        for segment in self._segments:
            kept = np.flatnonzero(~leaving[start : start + segment.entry.rows])
            start += segment.entry.rows
            if len(kept) == segment.entry.rows:
                segments.append(segment)
            elif len(kept):
                records, vectors, pictures = _contents(segment)
                rest = records.take(kept), vectors[kept], [pictures[row] for row in kept]
                segments += self._write([rest])
        self._segments = segments

    def append(self, batches: Iterable[Batch]) -> None:
        """Add cases, which get the next keys. A run of small segments at the end is merged."""
        self._segments += self._write(map(self._with_keys, batches))
        first = len(self._segments)
        while first and self._segments[first - 1].entry.rows < SEGMENT_ROWS // 2:
            first -= 1
        if len(self._segments) - first > _MAX_SMALL_SEGMENTS:
            self._segments[first:] = self._write(map(_contents, self._segments[first:]))

    def commit(self) -> IndexManifest:
        manifest = self.manifest
        manifest.segments = tuple(segment.entry for segment in self._segments)
        if self.erased != self._stored_erased or (self.erased and manifest.version < 2):
            manifest.erased_file = f"erased-{self._store.new_name()}.txt"
            self._store.write(manifest.erased_file, self.erased.pack())
        if manifest != self._store.manifest:
            manifest.compression = self._compression()
            manifest.commit = self._store.new_name()
            self._store.commit(manifest)
        return manifest

    def _open(self, entry: Segment) -> OpenSegment:
        return OpenSegment(self._store.folder, entry, self._width, self._store.checksums)

    def _with_keys(self, batch: Batch) -> Batch:
        records, first = batch[0], self.manifest.next_key
        self.manifest.next_key += len(records)
        keys = pa.array(np.arange(first, self.manifest.next_key))
        return records.append_column("key", keys), *batch[1:]

    def _write(self, batches: Iterable[Batch]) -> list[OpenSegment]:
        written: list[OpenSegment] = []
        waiting: list[Batch] = []

        def flush() -> None:
            records, vectors, pictures = zip(*waiting, strict=True)
            contents = pa.concat_tables(records), np.vstack(vectors), [*chain(*pictures)]
            written.append(write_segment(self._store, *contents))
            waiting.clear()

        for batch in batches:
            waiting.append(batch)
            if sum(len(records) for records, _, _ in waiting) >= SEGMENT_ROWS:
                flush()
        if waiting:
            flush()
        return written

    def _compression(self) -> Compression | None:
        """Bring the codes up to date, with as little work as keeps searches fast and right."""
        before, rows, now = self.manifest.compression, self.manifest.rows, self.manifest.next_key
        limit, dropped = exact_limit(self._width), len(self._dropped_keys)
        if rows <= limit:
            return None
        # A case that leaves ages the settings as much as one that comes.
        if before and now + dropped < before.train_at:
            tune_at, train_at = before.tune_at - dropped, before.train_at - dropped
            tuning = before.tuning if now < tune_at else None
            must_encode = not tuning or rows - self._coded > limit // 8
            if not must_encode and not dropped:
                return before
            codes = Codes.read(
                self._store.folder / before.file, self._store.checksums.get(before.file)
            )
            codes.remove(self._dropped_keys)
        else:
            say(f"Training the compressed search on {rows:,} cases.")
            codes = Codes.train(self._vectors())
            tuning, must_encode, train_at = None, True, now + rows
        if must_encode:
            self._encode(codes)
        if not tuning:
            tuning = tune(self._vectors(), self.records["key"].to_numpy(), codes)
            tune_at = now + int(_TUNE_AFTER * rows)
        compression = Compression(
            name=self._store.new_name(),
            tuning=tuning,
            tune_at=tune_at,
            train_at=train_at,
            rows=len(codes),
        )
        self._store.write(compression.file, codes.pack())
        return compression

    def _encode(self, codes: Codes) -> None:
        """Add the cases that the codes lack. From S3, only their segments are fetched."""
        start = 0
        with progress("Compressing", self.manifest.rows - len(codes), "cases") as advance:
            for segment in self._segments:
                if (done := len(codes) - start) < segment.entry.rows:
                    codes.add(segment.vectors[done:], segment.records["key"].to_numpy()[done:])
                    advance(segment.entry.rows - done)
                start += segment.entry.rows

    def _vectors(self) -> Vectors:
        return Vectors([segment.vectors for segment in self._segments], self._width)


@contextmanager
def writing(folder: Location) -> Iterator[Writer[IndexManifest]]:
    try:
        with Writer(folder, IndexManifest) as store:
            yield store
    except FileNotFoundError as error:
        raise damaged(error.filename or folder) from None


@contextmanager
def drafting(folder: Location) -> Iterator[Draft]:
    """The next commit of an index that exists."""
    read_index_manifest(folder)  # before the lock, which would make a folder out of a typing slip
    with writing(folder) as store:
        yield Draft(store, read_index_manifest(folder))


def _contents(segment: OpenSegment) -> Batch:
    return plain(all_records([segment])), segment.vectors, segment.thumbnails()
