"""The files of a segment: case records, vectors and thumbnails, all mapped rather than read."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from dermray.errors import UserError
from dermray.results.details import with_columns
from dermray.results.schema import IDS, METADATA
from dermray.retrieval.manifest import IndexManifest, Segment
from dermray.storage.locations import Location, disk_faults
from dermray.storage.store import Writer, checksum, is_intact

_CATEGORY = pa.dictionary(pa.int32(), pa.string())
# What the tables say about a case. None of it is ever a prediction.
FACTS = pa.schema(
    {
        "label": _CATEGORY,
        "malignant": pa.bool_(),
        "confirmation": _CATEGORY,
        "tags": pa.list_(pa.string()),
        "lesion_id": pa.string(),
        "patient_id": pa.string(),
        "age": pa.float64(),
        "sex": _CATEGORY,
        "site": _CATEGORY,
        "source": _CATEGORY,
        "split": _CATEGORY,
    }
)
# What RESULTS said when it was last read, so that a change there can be told from an old value.
AS_SCORED = {f"scored_{field.name}": field for field in METADATA}
RECORDS = pa.schema(
    [
        ("key", pa.int64()),
        ("digest", pa.int64()),  # see `results.details.digests`
        ("origin", _CATEGORY),  # the id of the RESULTS that it came from
        ("thumbnail_end", pa.int64()),  # bytes into the segment's thumbnails
        ("path", pa.string()),
        ("image_id", pa.string()),
        *FACTS,
        ("other_patients", pa.list_(pa.string())),  # whom identical files name, for erasure
        *(field.with_name(name) for name, field in AS_SCORED.items()),
    ]
)


def plain(table: pa.Table) -> pa.Table:
    """The same table with its categories spelled out."""
    fields = [f.with_type(pa.string()) if f.type == _CATEGORY else f for f in table.schema]
    return table.cast(pa.schema(fields))


def as_scored(cases: pa.Table) -> pa.Table:
    """The cases with the ids that RESULTS gave them, by which an erasure must find them too."""
    return with_columns(cases, {name: cases[f"scored_{name}"] for name in IDS})


@contextmanager
def on_disk(file: Location, recorded: str | None) -> Iterator[str]:
    """A local path to the file. A copy from S3 is deleted at once, so erasure misses no cache."""
    with ExitStack() as stack, disk_faults("read", file):
        local = file
        if not file.is_local:
            scratch = stack.enter_context(TemporaryDirectory(prefix="dermray-"))
            file.download((local := Location(scratch) / "copy").path)
        if not is_intact(local, recorded):
            local.path.stat()  # if it is gone, the caller looks for a later commit
            raise damaged(file)
        yield local.url


def damaged(file: object) -> UserError:
    return UserError(f"{file} is missing or damaged. Copy the whole index again, or rebuild it.")


def _mapped(file: Location, recorded: str | None) -> pa.Buffer:
    """The mapping outlives the file's name and its descriptor."""
    with on_disk(file, recorded) as path, pa.memory_map(path) as mapping:
        return mapping.read_buffer()


class OpenSegment:
    """Each file is mapped on first use. One that a writer has deleted raises FileNotFoundError."""

    def __init__(
        self, folder: Location, entry: Segment, width: int, checksums: Mapping[str, str]
    ) -> None:
        self.folder, self.entry, self._width, self._checksums = folder, entry, width, checksums

    def load(self) -> OpenSegment:
        """Map all that a search needs, so that it no longer matters what a writer does."""
        _ = self.records, self.vectors, self._thumbnails if self.folder.is_local else None
        return self

    @cached_property
    def records(self) -> pa.RecordBatch:
        file = self.folder / self.entry.records_file
        try:
            batch = pa.ipc.open_file(
                _mapped(file, self._checksums.get(self.entry.records_file))
            ).get_batch(0)
        except pa.ArrowInvalid:
            raise damaged(file) from None
        for field in RECORDS:
            if field.name not in batch.column_names:  # it is of version 1
                batch = batch.append_column(field, pa.nulls(len(batch), field.type))
        return batch

    @cached_property
    def vectors(self) -> np.ndarray:
        name = self.entry.vectors_file
        data = _mapped(file := self.folder / name, self._checksums.get(name))
        if data.size != 4 * self.entry.rows * self._width:
            raise damaged(file)
        return np.frombuffer(data, np.float32).reshape(-1, self._width)

    @cached_property
    def digests(self) -> np.ndarray:
        return self.records["digest"].to_numpy()

    @cached_property
    def _thumbnails(self) -> pa.Buffer:
        """Most of an index, and no search depends on them, so only `thumbnails` checks them."""
        data = _mapped(file := self.folder / self.entry.thumbnails_file, None)
        if data.size != self.records["thumbnail_end"][-1].as_py():
            raise damaged(file)
        return data

    def thumbnail(self, row: int) -> bytes:
        """From S3, only this one is fetched."""
        ends = self.records["thumbnail_end"].to_numpy()
        start, end = int(ends[row - 1]) if row else 0, int(ends[row])
        if self.folder.is_local:
            return self._thumbnails[start:end].to_pybytes()
        return (self.folder / self.entry.thumbnails_file).read_range(start, end - start)

    def thumbnails(self) -> list[bytes]:
        ends, data = self.records["thumbnail_end"].to_pylist(), self._thumbnails
        name = self.entry.thumbnails_file
        if self._checksums.get(name) not in (None, checksum(data.to_pybytes())):
            raise damaged(self.folder / name)
        return [data[a:b].to_pybytes() for a, b in zip([0, *ends], ends, strict=False)]


def write_segment(
    store: Writer[IndexManifest], records: pa.Table, vectors: np.ndarray, thumbnails: list[bytes]
) -> OpenSegment:
    name = store.new_name()
    entry = Segment(name=name, records_name=name, rows=len(records))
    ends = np.cumsum([len(thumbnail) for thumbnail in thumbnails], dtype=np.int64)
    columns = dict(zip(records.column_names, records.columns, strict=True))
    write_records(store, entry, pa.table(columns | {"thumbnail_end": ends}))
    store.write(entry.vectors_file, vectors.astype(np.float32, copy=False).tobytes())
    store.write(entry.thumbnails_file, b"".join(thumbnails))
    return OpenSegment(store.folder, entry, vectors.shape[1], store.checksums)


def write_records(store: Writer[IndexManifest], entry: Segment, records: pa.Table) -> None:
    # Categories are encoded afresh, so that none outlives its last case.
    table = plain(records.select(RECORDS.names)).combine_chunks().cast(RECORDS)
    buffer = pa.BufferOutputStream()
    with pa.ipc.new_file(buffer, RECORDS) as writer:
        writer.write_table(table)
    store.write(entry.records_file, buffer.getvalue().to_pybytes())


def all_records(segments: Sequence[OpenSegment]) -> pa.Table:
    return pa.Table.from_batches([segment.records for segment in segments], RECORDS)
