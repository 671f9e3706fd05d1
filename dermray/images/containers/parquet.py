"""Images in a Parquet column of bytes, as Hugging Face and Spark write them."""

import re
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dermray.errors import ImageError, StorageError
from dermray.images.containers import PARQUET, Member, as_fields
from dermray.images.limits import check_bytes
from dermray.storage.locations import Location, disk_faults
from dermray.tables.hugging_face import class_names

_IMAGE_COLUMN = re.compile(
    r"(?i)(?!.*(hash|sha|md5|meta)).*(image|img|photo|jpe?g|png|bytes|content|data|mask)"
)
_MASK_COLUMN = re.compile(r"(?i)mask|segment|annotation|label")
_NAME_COLUMN = re.compile(r"(?i)((image|img|isic|file)[_ ]?(id|name|path)?|id|name|path)")
_ROWS_A_BLOCK = 16
_KEPT_BYTES = 64 << 20  # of blocks, for each open file: threads ask for rows a little out of order
_OPEN_FILES = 4
_opening = threading.Lock()


def members(location: Location, version: str) -> Iterator[Member]:
    """Every cell of every column of images, without reading them. An ordinary table has none."""
    with _parquet_faults(location), location.open() as opened:
        file = pq.ParquetFile(opened, pre_buffer=False)
        columns = {field.name: key for field in file.schema_arrow if (key := _bytes_of(field))}
        if not columns:
            return
        photos = [name for name in columns if not _MASK_COLUMN.search(name)] or list(columns)
        plain = [field.name for field in file.schema_arrow if _is_plain(field.type)]
        paths = [f"{photos[0]}.path"] if columns[photos[0]] != photos[0] else []
        naming = [*paths, *sorted(filter(_NAME_COLUMN.fullmatch, plain), key=len, reverse=True)]
        classes, number = class_names(file.schema_arrow), 0
        for group in range(file.num_row_groups):
            sizes = _mean_sizes(file.metadata.row_group(group))
            table = file.read_row_group(group, [*paths, *plain], use_threads=False).flatten()
            for row in table.to_pylist() or [{}] * file.metadata.row_group(group).num_rows:
                fields = {name: _named(row[name], classes.get(name)) for name in plain}
                written = next((row[n] for n in naming if row.get(n) not in (None, "")), None)
                name = PurePosixPath(str(written).replace("\\", "/")).name
                if written is None:
                    name = f"{location.name.rpartition('.')[0]}-{number}"
                for column, key in columns.items():
                    where = (location.url, version, number, 0, PARQUET, None, key)
                    own = _cell_name(name, column, photos)
                    yield Member(own, sizes[key], version, *where, as_fields(fields))
                number += 1


def read(location: Location, version: str, key: str, index: int) -> bytes:
    with _parquet_faults(location):
        with _opening:
            column = _open_column(location, version, key)
        cell = column.cell(index)
    if not cell.is_valid:
        raise ImageError("the table's cell holds no image")
    check_bytes(cell.as_buffer().size)
    return cell.as_py()


class _Column:
    """Reads forward through a row group, which may be far larger than memory."""

    def __init__(self, file: pq.ParquetFile, key: str) -> None:
        self._file, self._key, self._lock = file, key, threading.Lock()
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        self._starts = np.cumsum([0, *sizes])
        self._blocks: OrderedDict[tuple[int, int], pa.Array] = OrderedDict()
        self._next: tuple[int, int] | None = None  # the row group and block that `_ahead` is at
        self._ahead: Iterator[pa.RecordBatch] = iter(())

    def cell(self, row: int) -> pa.Scalar:
        group = int(self._starts.searchsorted(row, "right")) - 1
        block, place = divmod(row - int(self._starts[group]), _ROWS_A_BLOCK)
        with self._lock:
            if (group, block) not in self._blocks:
                self._read_up_to(group, block)
            return self._blocks[group, block][place]

    def _read_up_to(self, group: int, block: int) -> None:
        position, self._next = self._next, None  # a read that fails starts afresh
        if not position or position[0] != group or position[1] > block:
            position = group, 0
            self._ahead = self._file.iter_batches(_ROWS_A_BLOCK, [group], [self._key], False)
        for number in range(position[1], block + 1):
            cells = next(self._ahead).column(0)
            is_nested = pa.types.is_struct(cells.type)
            self._blocks.pop((group, number), None)
            self._blocks[group, number] = pc.struct_field(cells, "bytes") if is_nested else cells
            kept = sum(cells.nbytes for cells in self._blocks.values())
            while len(self._blocks) > 2 and (kept > _KEPT_BYTES or len(self._blocks) > 64):
                kept -= self._blocks.popitem(last=False)[1].nbytes
        self._next = group, block + 1


@lru_cache(_OPEN_FILES)
def _open_column(location: Location, version: str, key: str) -> _Column:
    opened = location.open()
    if (entry := location.entry()) is None or entry.version != version:
        opened.close()
        raise StorageError(f"{location} changed while it was being read. Run again.")
    return _Column(pq.ParquetFile(opened, buffer_size=1 << 20, pre_buffer=False), key)


@contextmanager
def _parquet_faults(location: Location) -> Iterator[None]:
    with disk_faults("read", location):
        try:
            yield
        except (pa.ArrowException, OSError, StopIteration) as error:
            if getattr(error, "errno", None) or isinstance(error, MemoryError):
                raise  # the machine's fault, not the file's
            raise ImageError(f"the Parquet file is damaged or truncated ({error})") from error


def _bytes_of(field: pa.Field) -> str | None:
    """The path of a column's bytes, if it holds images."""
    if pa.types.is_struct(field.type):
        holds_bytes = any(part.name == "bytes" and _is_binary(part.type) for part in field.type)
        return f"{field.name}.bytes" if holds_bytes else None
    return field.name if _is_binary(field.type) and _IMAGE_COLUMN.match(field.name) else None


def _is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_plain(kind: pa.DataType) -> bool:
    """Whether a column could be one of a spreadsheet. A list of floats is an embedding."""
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return _is_plain(kind.value_type) and not pa.types.is_floating(kind.value_type)
    return not (pa.types.is_nested(kind) or _is_binary(kind))


def _mean_sizes(group: pq.RowGroupMetaData) -> dict[str, int]:
    """A cell's own size is not known without reading it. The mean says what a job will cost."""
    chunks = map(group.column, range(group.num_columns))
    rows = max(group.num_rows, 1)
    return {chunk.path_in_schema: chunk.total_uncompressed_size // rows + 1 for chunk in chunks}


def _cell_name(name: str, column: str, photos: list[str]) -> str:
    """The first column of photos has the row's name. The others are named after it."""
    if column == photos[0]:
        return name
    stem = re.sub(r"\.[A-Za-z]\w{1,4}$", "", name)
    return f"{stem}_{column}" if column in photos else f"{stem}_segmentation.png"


def _named(value: Any, names: list[str] | None) -> Any:
    if names and isinstance(value, list):
        return [_named(number, names) for number in value]
    if names and isinstance(value, int):
        return names[value] if 0 <= value < len(names) else None  # -1 is "not labelled"
    return value
