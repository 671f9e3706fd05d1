"""A table as people save it, read into named columns of text."""

import csv
import io
import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dermray.errors import UserError
from dermray.storage.locations import Location
from dermray.tables.options import TABLE_SUFFIXES, TablePath
from dermray.vocabulary import load, name_key

_HEADER_WITHIN_ROWS = 50
_BLOCK_BYTES = 1 << 22
_CODED_TEXT = pa.dictionary(pa.int32(), pa.large_string())
_COLUMN_NAMES = {
    name_key(name) for role in load("columns")["roles"].values() for tier in role for name in tier
}
_FAILED_FORMULAS = ["#N/A", "#VALUE!", "#REF!", "#NAME?", "#DIV/0!", "#NUM!"]
_BLANKS = pa.array(
    ["", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", r"\N", *_FAILED_FORMULAS]
)
# What no Western text has, but another code page has when read as Windows-1252: four accents in
# a row (Cyrillic, Greek, Chinese), a sign within a word (Polish), or a letter of UTF-8.
_GARBLED = re.compile(r"[\xa1-\u017f]{4}|[\xa3\xa5\xb3\xb9\xbe][a-z]{2}|\xc3[\xa0-\xbf]")
_SPACES = " \t\r\n\u00a0\u2007\u202f\u3000\u200b\ufeff"


def read_table(location: TablePath | Location) -> pd.DataFrame:
    """Read a CSV, TSV, xlsx or Parquet table, or a folder of them.

    Cells are stripped strings, and NA where blank. The index is the row's number as a
    spreadsheet shows it. Title rows, empty rows and columns without a name are left out.
    """
    return pd.concat([table for _, table in read_tables(location)])


def read_tables(location: TablePath | Location) -> list[tuple[str, pd.DataFrame]]:
    """Each table with its name. A folder's files that have the same columns are one table."""
    location = Location.of(location)
    if not location.is_dir():
        return [(str(location), _read_file(location))]
    alike: dict[tuple[str, ...], list[pd.DataFrame]] = {}
    for path in sorted(entry.path for entry in location.walk()):
        is_hidden = any(part.startswith((".", "_", "~$")) for part in path.split("/"))
        if path.lower().endswith(TABLE_SUFFIXES) and not is_hidden:
            table = _read_file(location / path)
            table.index = table.index.astype("str") + f" of {path}"
            alike.setdefault(tuple(table), []).append(table)
    if not alike:
        raise UserError(f"{location} holds no CSV, TSV, xlsx or Parquet table.")
    return [(str(location), pd.concat(parts)) for parts in alike.values()]


def _read_file(file: Location) -> pd.DataFrame:
    if not file.exists():
        raise UserError(f"The table {file} does not exist.")
    data = file.read_bytes()
    if data.startswith(b"PAR1"):
        table = _read_parquet(data, file)
    elif data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        table = _read_workbook(data, file)
    else:
        table = _read_delimited(data, file)
    if table.columns.empty:
        raise UserError(f"The table {file} is empty.")
    return table


def _read_parquet(data: bytes, file: Location) -> pd.DataFrame:
    import pyarrow.parquet as pq

    try:
        stored = pq.ParquetFile(pa.BufferReader(data)).read()
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{file} is a damaged Parquet file ({error}). Save it again.") from error
    cells = {}
    for name, column in zip(stored.column_names, stored.columns, strict=True):
        if pa.types.is_list(column.type) or pa.types.is_large_list(column.type):
            if not pa.types.is_floating(column.type.value_type):  # tags, but no embeddings
                joined = pc.binary_join(column.cast(pa.list_(pa.string())), ";")
                cells[name] = pc.if_else(pc.equal(joined, ""), "none", joined)
        elif not pa.types.is_nested(column.type) and "binary" not in str(column.type):
            cells[name] = column.cast(pa.large_string())
    return _named(list(cells), list(cells.values()), 1, file)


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
    known = {name: min(_familiar(grid[_header_row(grid)]), 2) for name, grid in grids.items()}
    keyed = [name for name in grids if known[name] == max(known.values())]
    if len(keyed) > 1:
        raise UserError(
            f"{file} has several sheets that may be the table ({', '.join(keyed)}). "
            "Save the one you mean as a file of its own."
        )
    grid = grids[keyed[0]]
    header = _header_row(grid)
    columns = [pa.array(column[header + 1 :], pa.string()) for column in zip(*grid, strict=True)]
    return _named(grid[header], columns, header + 2, file)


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
    from ftfy import guess_bytes

    try:
        text, encoding = (data.decode(), "utf-8") if data.isascii() else guess_bytes(data)
    except UnicodeError as error:
        raise UserError(f"{file} is damaged text ({error}). Save it as CSV UTF-8.") from error
    if "\0" in text[:16]:  # as at the start of an image or an archive
        raise UserError(f"{file} is no CSV, TSV, xlsx or Parquet table. Save it as CSV UTF-8.")
    if not encoding.startswith("utf") and (garbled := _GARBLED.search(text)):
        line = text.count("\n", 0, garbled.start()) + 1
        raise UserError(
            f"{file}, line {line}: the encoding is neither UTF-8 nor Western European, so names "
            f"would be garbled ({garbled[0]!r}). Save it as CSV UTF-8, or as xlsx."
        )
    return text.removeprefix("\ufeff")


def _read_delimited(data: bytes, file: Location) -> pd.DataFrame:
    text = _decoded(data, file)
    try:
        delimiter, rows = max(((d, _first_rows(text, d)) for d in ",;\t|"), key=_evenness)
        if not any(map(_filled, rows)):
            return pd.DataFrame()
        header = _header_row(rows)
        names = rows[header]
        if even := _even_columns(text, delimiter, len(names)):
            return _named(names, [column[header + 1 :] for column in even], header + 2, file)
        body = pd.read_csv(
            io.BytesIO(text.encode()),
            sep=delimiter,
            names=range(max(map(len, rows)) + 1),  # one spare, to notice a row that is too long
            dtype="str",
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
        ).iloc[header + 1 :]
    except (csv.Error, pd.errors.ParserError) as error:
        cause = str(error).rpartition("error: ")[2].strip()
        raise UserError(
            f"{file} cannot be split into cells ({cause}). Look there for a stray quote or "
            "separator, or save it again from a spreadsheet."
        ) from error
    beyond = body.iloc[:, len(names) :].fillna("").ne("").any(axis=1)
    if beyond.any():
        raise UserError(
            f"{file}, row {beyond.idxmax() + 1}: more cells than the {len(names)} column names. "
            f"Put quotes around a value that holds {delimiter!r}."
        )
    return _named(names, [pa.array(body[n]) for n in range(len(names))], header + 2, file)


def _even_columns(text: str, delimiter: str, width: int) -> list[pa.ChunkedArray] | None:
    """Arrow's reader is several times as fast as pandas', but takes only a tidy table."""
    if '"' in text and ' "' in text:  # it would not see a quote that follows a space
        return None
    # It lets an open quote run to the end, which shows in this blank row being swallowed.
    ending = ("" if text.endswith("\n") else "\n") + delimiter * (width - 1) + "\n"
    data = pa.BufferOutputStream()  # Arrow's own memory, which its threads can free without Python
    data.write(text.encode())
    data.write(ending.encode())
    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data.getvalue()),
            pyarrow.csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, _CODED_TEXT)),
        )
    except pa.ArrowInvalid:
        return None
    return None if table.columns[-1][-1].as_py() else table[:-1].columns


def _first_rows(text: str, delimiter: str) -> list[list[str]]:
    lines = io.StringIO(text[:1_000_000], newline="")
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return list(islice(rows, _HEADER_WITHIN_ROWS))


def _evenness(reading: tuple[str, list[list[str]]]) -> tuple[int, int, int]:
    """The right delimiter uncovers known column names, and cuts rows as it cuts the header."""
    rows = reading[1] or [[]]
    header = rows[_header_row(rows)]
    alike = sum(len(row) == len(header) > 1 for row in rows)
    return _familiar(header), alike, len(header)


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip(_SPACES)) for cell in row)


def _familiar(row: Sequence[str]) -> int:
    """How many of the cells are known names of columns."""
    return sum(name_key(cell) in _COLUMN_NAMES for cell in row)


def _header_row(rows: Sequence[Sequence[str]]) -> int:
    """Titles and notes above the column names fill fewer cells than the table does."""
    counts = [_filled(row) for row in rows[:_HEADER_WITHIN_ROWS]]
    fullest = counts.index(max(counts))
    return max(range(fullest + 1), key=lambda n: (_familiar(rows[n]), 2 * counts[n] > max(counts)))


def _cleaned(cells: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    if cells.type == _CODED_TEXT:
        chunks = [_cleaned(chunk.dictionary).take(chunk.indices) for chunk in cells.chunks]
        return pa.chunked_array(chunks, pa.large_string()).combine_chunks()
    stripped = pc.utf8_trim(cells, _SPACES)
    return pc.if_else(pc.is_in(stripped, _BLANKS), None, stripped)


def _named(
    header: Sequence[str], columns: Sequence[pa.Array], first_row: int, file: Location
) -> pd.DataFrame:
    cells: dict[str, pd.Series] = {}
    for name, column in zip((name.strip(_SPACES) for name in header), columns, strict=True):
        if not name:
            continue
        values = pd.Series(_cleaned(column), dtype="str")
        if name in cells and not values.equals(cells[name]):
            raise UserError(f"{file} has two columns named {name!r}. Rename one.")
        cells[name] = values
    table = pd.DataFrame(cells)
    table.index += first_row
    return table.dropna(how="all")
