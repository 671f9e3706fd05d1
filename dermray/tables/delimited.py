"""Text with commas, semicolons, tabs or bars between its cells."""

import re
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import pyarrow as pa
from pyarrow import csv

from dermray.errors import UserError
from dermray.tables.headers import (
    HEADER_WITHIN_ROWS,
    IMAGE_SUFFIX,
    find_header,
    known_names,
    top_row,
)

_SAMPLE_CHARACTERS = 200_000
_NAME_AND_CLASS = re.compile(rf"\S+{IMAGE_SUFFIX} \S+[\r\n]", re.IGNORECASE)  # `a/1.jpg 0`
_BLOCK_BYTES = 1 << 22
CODED_TEXT = pa.dictionary(pa.int32(), pa.large_string())


def read_delimited(text: str, name: str) -> tuple[list[str], list[pa.ChunkedArray], int]:
    """The column names, the columns under them, and the number of their first row."""
    if not text.strip():
        return [], [], 1
    sample = "".join(text[:_SAMPLE_CHARACTERS].splitlines(keepends=True)[: 4 * HEADER_WITHIN_ROWS])
    delimiters = [sign for sign in ",;\t|" if sign in sample]
    delimiters = delimiters or [" " if _NAME_AND_CLASS.match(sample) else ","]
    delimiter, rows = max(((d, _first_rows(sample, d)) for d in delimiters), key=_evenness)
    names, start = find_header(rows)
    if not names:
        return [], [], 1
    try:
        table = _split(text, delimiter, len(names))
    except pa.ArrowInvalid as error:
        _check_quotes(text, delimiter, len(names), name)
        raise UserError(
            f"{name} cannot be split into cells ({error}). Save it again from a spreadsheet."
        ) from error
    if '"' in text and len(table) < _count_lines(text) + 1:  # a cell holds a line break
        _check_quotes(text, delimiter, len(names), name)
    columns = table[start:-1].columns
    for beyond in columns[len(names) :]:
        if (filled := beyond.cast(pa.string()).to_pandas().fillna("").str.strip().ne("")).any():
            raise UserError(
                f"{name}, row {start + filled.argmax() + 1}: more cells than the {len(names)} "
                f"column names. Put quotes around a value that holds {delimiter!r}."
            )
    return names, columns[: len(names)], start + 1


def _split(text: str, delimiter: str, width: int) -> pa.Table:
    """Every row, and a blank one after them. Rows with fewer cells than others end in nulls."""
    if '"' in text and f"{delimiter} " in text:  # Arrow would not see a quote that follows a space
        text = _quoted_cell(delimiter).sub(r"\1", text)
    text += "\n" if text.endswith("\n") else "\n\n"  # which an open quote would swallow
    try:
        return _parse(text, delimiter, width)
    except pa.ArrowInvalid:
        pass
    # Arrow takes rows of one width at a time.
    uneven: dict[int, dict[int, str]] = defaultdict(dict)

    def set_aside(row: csv.InvalidRow) -> str:
        uneven[row.actual_columns][row.number - 1] = row.text + "\n"
        return "skip"

    parts = [_parse(text, delimiter, width, set_aside)]
    parts += [_parse("".join(rows.values()), delimiter, cells) for cells, rows in uneven.items()]
    table = pa.concat_tables(parts, promote_options="default")
    moved = np.array([position for rows in uneven.values() for position in rows], int)
    return table.take(np.argsort([*np.delete(np.arange(len(table)), moved), *moved]))


def _parse(
    text: str, delimiter: str, width: int, set_aside: Callable[[csv.InvalidRow], str] | None = None
) -> pa.Table:
    data = pa.BufferOutputStream()  # Arrow's own memory, which its threads can free without Python
    data.write(text.encode())
    names = list(map(str, range(width)))
    return csv.read_csv(
        pa.BufferReader(data.getvalue()),
        # Its threads do not number their rows.
        csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES, use_threads=not set_aside),
        csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        csv.ConvertOptions(column_types=dict.fromkeys(names, CODED_TEXT)),
    )


def _first_rows(sample: str, delimiter: str) -> list[list[str]]:
    table = _split(sample, delimiter, 1)[:HEADER_WITHIN_ROWS]
    rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
    return [[cell for cell in row if cell is not None] for row in rows]


def _evenness(reading: tuple[str, list[list[str]]]) -> tuple[int, int, int]:
    """The right delimiter uncovers known column names, and cuts rows as it cuts the header."""
    rows = reading[1]
    header = rows[top_row(rows)]
    alike = sum(len(row) == len(header) > 1 for row in rows)
    return known_names(header), alike, len(header)


def _quoted_cell(delimiter: str) -> re.Pattern[str]:
    """Its groups are the cell from its first quote on, and its closing quote."""
    return re.compile(rf'(?<![^{re.escape(delimiter)}\r\n]) *+("[^"]*+(?:""[^"]*+)*+("?))')


def _count_lines(text: str) -> int:
    breaks = text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)
    return breaks + (not text.endswith(("\n", "\r")))


def _check_quotes(text: str, delimiter: str, width: int, name: str) -> None:
    """Tell a note of several lines from a stray quote, such as `"5 mm`, which swallows rows."""
    text = text.replace("\r\n", "\n").replace("\r", "\n") + "\n"
    # In prose a space follows a comma. In a table it does only if it always does.
    is_spaced = text.count(f"{delimiter} ") > text.count(delimiter) / 2 > text.count("\n") / 2
    separator = re.compile(re.escape(delimiter) + ("" if is_spaced else "(?! )"))
    for cell in _quoted_cell(delimiter).finditer(text):
        if "\n" not in cell[1]:
            continue
        start, end = text.rfind("\n", 0, cell.start()) + 1, text.find("\n", cell.end())
        is_closed = cell[2] and text[cell.end() : end].lstrip(" ")[:1] in ("", delimiter)
        lines = text[start:end].split("\n")
        if not is_closed or sum(len(separator.findall(line)) >= width - 1 for line in lines) > 1:
            first = text.count("\n", 0, start) + 1
            extent = f"line {first + len(lines) - 1}" if cell[2] else "the end"
            raise UserError(
                f"{name}, line {first}: a stray quote at {cell[1].splitlines()[0][:30]!r} makes "
                f"one cell of everything up to {extent}, so rows would be lost. Remove the quote, "
                "or save the table as xlsx."
            )
