"""The files of a segment: case records, vectors and thumbnails, all mapped rather than read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from dermray.errors import UserError
from dermray.retrieval.manifest import Segment
from dermray.storage.locations import Location, disk_faults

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
RECORDS = pa.schema(
    [
        ("key", pa.int64()),
        ("digest", pa.int64()),  # see `digests`
        ("origin", _CATEGORY),  # the id of the RESULTS that it came from
        ("thumbnail_end", pa.int64()),  # bytes into the segment's thumbnails
        ("path", pa.string()),
        ("image_id", pa.string()),
        *FACTS,
    ]
)


def digests(sha256s: Sequence[str]) -> np.ndarray:
    """The first 64 bits of each hash, by which an index knows an image."""
    return np.frombuffer(bytes.fromhex("".join(sha256s)), "<i8")[::4].copy()


def plain(table: pa.Table) -> pa.Table:
    """The same table with its categories spelled out."""
    fields = [f.with_type(pa.string()) if f.type == _CATEGORY else f for f in table.schema]
    return table.cast(pa.schema(fields))


@contextmanager
def on_disk(file: Location) -> Iterator[str]:
    """A local path to the file. A copy from S3 is deleted at once, so erasure misses no cache."""
    if file.is_local:
        with disk_faults("read", file):
            file.path.stat()
            yield file.url
        return
    with TemporaryDirectory(prefix="dermray-") as scratch:
        file.download(copy := Path(scratch, "copy"))
        yield str(copy)


def damaged(file: object) -> UserError:
    return UserError(f"{file} is missing or damaged. Copy the whole index again, or rebuild it.")


def _mapped(file: Location) -> pa.Buffer:
    """The mapping outlives the file's name and its descriptor."""
    with on_disk(file) as path, pa.memory_map(path) as mapping:
        return mapping.read_buffer()


class OpenSegment:
    """Each file is mapped on first use. One that a writer has deleted raises FileNotFoundError."""

    def __init__(self, folder: Location, entry: Segment, width: int) -> None:
        self.folder, self.entry, self._width = folder, entry, width

    def load(self) -> OpenSegment:
        """Map all that a search needs, so that it no longer matters what a writer does."""
        _ = self.records, self.vectors, self._thumbnails if self.folder.is_local else None
        return self

    @cached_property
    def records(self) -> pa.RecordBatch:
        file = self.folder / self.entry.records_file
        try:
            return pa.ipc.open_file(_mapped(file)).get_batch(0)
        except pa.ArrowInvalid:
            raise damaged(file) from None

    @cached_property
    def vectors(self) -> np.ndarray:
        data = _mapped(file := self.folder / self.entry.vectors_file)
        if data.size != 4 * self.entry.rows * self._width:
            raise damaged(file)
        return np.frombuffer(data, np.float32).reshape(-1, self._width)

    @cached_property
    def digests(self) -> np.ndarray:
        return self.records["digest"].to_numpy()

    @cached_property
    def _thumbnails(self) -> pa.Buffer:
        data = _mapped(file := self.folder / self.entry.thumbnails_file)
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
        return [data[a:b].to_pybytes() for a, b in zip([0, *ends], ends, strict=False)]


def write_segment(
    folder: Location, name: str, records: pa.Table, vectors: np.ndarray, thumbnails: list[bytes]
) -> OpenSegment:
    entry = Segment(name=name, records_name=name, rows=len(records))
    ends = np.cumsum([len(thumbnail) for thumbnail in thumbnails], dtype=np.int64)
    columns = dict(zip(records.column_names, records.columns, strict=True))
    write_records(folder, entry, pa.table(columns | {"thumbnail_end": ends}))
    (folder / entry.vectors_file).write_bytes(vectors.astype(np.float32, copy=False).tobytes())
    (folder / entry.thumbnails_file).write_bytes(b"".join(thumbnails))
    return OpenSegment(folder, entry, vectors.shape[1])


def write_records(folder: Location, entry: Segment, records: pa.Table) -> None:
    # Categories are encoded afresh, so that none outlives its last case.
    table = plain(records.select(RECORDS.names)).combine_chunks().cast(RECORDS)
    buffer = pa.BufferOutputStream()
    with pa.ipc.new_file(buffer, RECORDS) as writer:
        writer.write_table(table)
    (folder / entry.records_file).write_bytes(buffer.getvalue().to_pybytes())


def all_records(segments: Sequence[OpenSegment]) -> pa.Table:
    return pa.Table.from_batches([segment.records for segment in segments], RECORDS)
