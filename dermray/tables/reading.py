"""A table as people save it, read into named columns of text."""

import io
import posixpath
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dermray.errors import UserError
from dermray.storage.locations import Location
from dermray.tables.delimited import CODED_TEXT, read_delimited
from dermray.tables.headers import SPACES, find_header, known_names, top_row
from dermray.tables.hugging_face import class_names
from dermray.tables.json_rows import read_json
from dermray.tables.options import TABLE_SUFFIXES, TablePath

_FORMATS = "CSV, TSV, JSON, xlsx or Parquet table"
_FAILED_FORMULAS = ["#N/A", "#VALUE!", "#REF!", "#NAME?", "#DIV/0!", "#NUM!"]
_BLANKS = pa.array(
    ["", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", r"\N", *_FAILED_FORMULAS]
)
# What no Western text has, but another code page has when read as Windows-1252: four accents in
# a row (Cyrillic, Greek, Chinese), a sign within a word (Polish), or a letter of UTF-8.
_GARBLED = re.compile(r"[\xa1-\u017f]{4}|[\xa3\xa5\xb3\xb9\xbe][a-z]{2}|\xc3[\xa0-\xbf]")
# Tools keep their own files under such names. Roboflow's `_classes.csv` is a table all the same.
_HIDDEN = re.compile(r"(^|/)(\.|~\$|_(?!(classes|annotations)\.csv$))")
_JSON = re.compile(r'\s*(\[\s*[{\]]|\{\s*["}])')


class Table(NamedTuple):
    name: str
    rows: pd.DataFrame
    folders: pd.Categorical | None = None  # for each row, the URL of the folder that its file is in


def read_table(location: TablePath | Location) -> pd.DataFrame:
    """Read a CSV, TSV, JSON, xlsx or Parquet table, or a folder of them.

    Cells are stripped strings, and NA where blank. The index is the row's number as a
    spreadsheet shows it. Title rows, empty rows and columns without a name are left out.
    A table without a header gets the names `column 1`, `column 2` and so on.
    """
    return pd.concat([table.rows for table in read_tables(location)])


def read_tables(location: TablePath | Location) -> list[Table]:
    """A folder's files that have the same columns are one table."""
    location = Location.of(location)
    if not location.is_dir():
        return [_joined(str(location), {location: _read_file(location)})]
    alike: dict[tuple[str, ...], dict[Location, pd.DataFrame]] = {}
    for path in sorted(entry.path for entry in location.walk()):
        if path.lower().endswith(TABLE_SUFFIXES) and not _HIDDEN.search(path):
            rows = _read_file(location / path)
            rows.index = rows.index.astype("str") + f" of {path}"
            alike.setdefault(tuple(rows), {})[location / path] = rows
    if not alike:
        raise UserError(f"{location} holds no {_FORMATS}.")
    return [_joined(str(location), files) for files in alike.values()]


def _joined(name: str, files: dict[Location, pd.DataFrame]) -> Table:
    folders = pd.Categorical([posixpath.dirname(file.url) for file in files])
    of_rows = np.repeat(np.arange(len(files)), [len(rows) for rows in files.values()])
    return Table(name, pd.concat(files.values()), folders.take(of_rows))


def _read_file(file: Location) -> pd.DataFrame:
    if not file.exists():
        raise UserError(f"The table {file} does not exist.")
    with file.open() as stream:
        is_parquet = stream.read(4) == b"PAR1"
    if is_parquet:
        table = _read_parquet(file)
    elif (data := file.read_bytes()).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        table = _read_workbook(data, file)
    elif _JSON.match(text := _decoded(data, file)) or file.name.endswith((".json", ".jsonl")):
        cells = read_json(text, str(file))
        table = _named(list(cells), [pa.array(c, pa.string()) for c in cells.values()], 1, file)
    else:
        table = _named(*read_delimited(text, str(file)), file)
    if table.columns.empty:
        raise UserError(f"The table {file} is empty.")
    return table


def _read_parquet(file: Location) -> pd.DataFrame:
    import pyarrow.parquet as pq

    try:
        with file.open() as stream:
            parquet = pq.ParquetFile(stream)
            wanted = {f.name: part for f in parquet.schema_arrow if (part := _text_part(f))}
            stored = parquet.read(list(wanted.values()), use_threads=False).flatten()
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{file} is a damaged Parquet file ({error}). Save it again.") from error
    classes = class_names(parquet.schema_arrow)
    columns = [_as_text(stored[part], classes.get(name)) for name, part in wanted.items()]
    return _named(list(wanted), columns, 1, file)


def _text_part(field: pa.Field) -> str | None:
    """What to read of a column: not embeddings, and of a photo only its path."""
    kind = field.type
    if pa.types.is_struct(kind):
        return f"{field.name}.path" if "path" in kind.names else None
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        kind = kind.value_type
        if pa.types.is_floating(kind):
            return None
    return None if pa.types.is_nested(kind) or "binary" in str(kind) else field.name


def _as_text(column: pa.ChunkedArray, classes: list[str] | None) -> pa.ChunkedArray:
    if classes and pa.types.is_integer(column.type):
        return pa.array(classes).take(pc.index_in(column, pa.array(range(len(classes)))))
    if not pa.types.is_nested(column.type):
        return column.cast(pa.large_string())
    if classes:
        lists = column.combine_chunks()
        names = _as_text(lists.values, classes)
        column = type(lists).from_arrays(lists.offsets, names, mask=lists.is_null())
    items = pc.binary_join(column.cast(pa.list_(pa.string())), '", "')
    return pc.if_else(pc.equal(items, ""), "[]", pc.binary_join_element_wise('["', items, '"]', ""))


def _read_workbook(data: bytes, file: Location) -> pd.DataFrame:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        sheets = {name: book.get_sheet_by_name(name, load_merged_cells=True) for name in shown}
    except CalamineError as error:
        raise UserError(f"{file} is no readable workbook ({error}). Save it as xlsx.") from error
    grids = {name: grid for name, sheet in sheets.items() if (grid := _grid(sheet))}
    if not grids:
        return pd.DataFrame()
    # A sheet of notes beside the data is no doubt; two sheets of data are.
    known = {name: min(known_names(grid[top_row(grid)]), 2) for name, grid in grids.items()}
    keyed = [name for name in grids if known[name] == max(known.values())]
    if len(keyed) > 1:
        raise UserError(
            f"{file} has several sheets that may be the table ({', '.join(keyed)}). "
            "Save the one you mean as a file of its own."
        )
    grid = grids[keyed[0]]
    names, start = find_header(grid)
    columns = [pa.array(column[start:], pa.string()) for column in zip(*grid, strict=True)]
    return _named(names, columns[: len(names)], start + 1, file)


def _grid(sheet: Any) -> list[list[str]]:
    grid = [list(map(_cell_text, row)) for row in sheet.to_python(skip_empty_area=False)]
    # A patient's id, merged down over their photos' rows, holds for each of them.
    for (top, column), (bottom, _) in sheet.merged_cell_ranges:
        for row in grid[top + 1 : bottom + 1]:
            row[column : column + 1] = grid[top][column : column + 1]
    return grid


def _cell_text(cell: Any) -> str:
    """A workbook stores the id 12 as 12.0."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _decoded(data: bytes, file: Location) -> str:
    if data.isascii() and b"\0" not in data[:16]:
        return data.decode()
    from ftfy import guess_bytes  # slow to import

    try:
        text, encoding = guess_bytes(data)
    except UnicodeError as error:
        raise UserError(f"{file} is damaged text ({error}). Save it as CSV UTF-8.") from error
    if "\0" in text[:16]:  # as at the start of an image or an archive
        raise UserError(f"{file} is no {_FORMATS}. Save it as CSV UTF-8.")
    if not encoding.startswith("utf") and (garbled := _GARBLED.search(text)):
        line = text.count("\n", 0, garbled.start()) + 1
        raise UserError(
            f"{file}, line {line}: the encoding is neither UTF-8 nor Western European, so names "
            f"would be garbled ({garbled[0]!r}). Save it as CSV UTF-8, or as xlsx."
        )
    return text.removeprefix("\ufeff")


def _cleaned(cells: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    if cells.type == CODED_TEXT:
        chunks = [_cleaned(chunk.dictionary).take(chunk.indices) for chunk in cells.chunks]
        return pa.chunked_array(chunks, pa.large_string()).combine_chunks()
    stripped = pc.utf8_trim(cells, SPACES)
    return pc.if_else(pc.is_in(stripped, _BLANKS), None, stripped)


def _named(
    header: Sequence[str], columns: Sequence[pa.Array], first_row: int, file: Location
) -> pd.DataFrame:
    cells: dict[str, pd.Series] = {}
    for name, column in zip((name.strip(SPACES) for name in header), columns, strict=True):
        if not name:
            continue
        values = pd.Series(_cleaned(column), dtype="str")
        if name in cells and not values.equals(cells[name]):
            raise UserError(f"{file} has two columns named {name!r}. Rename one.")
        cells[name] = values
    table = pd.DataFrame(cells)
    table.index += first_row
    return table.dropna(how="all")
