"""Where a table's column names are, if it has any."""

import re
from collections.abc import Sequence

from dermray.vocabulary import load, name_key

Rows = Sequence[Sequence[str]]

HEADER_WITHIN_ROWS = 50
SPACES = " \t\r\n\u00a0\u2007\u202f\u3000\u200b\ufeff"
IMAGE_SUFFIX = r"\.(?:jpe?g|jfif|png|webp|tiff?|bmp|hei[cf]|avif|gif|dcm|dicom)"

_COLUMN_NAMES = {
    name_key(name) for role in load("columns")["roles"].values() for tier in role for name in tier
}


def known_names(row: Sequence[str]) -> int:
    """How many of the cells are known names of columns."""
    return sum(name_key(cell) in _COLUMN_NAMES for cell in row)


def top_row(rows: Rows) -> int:
    """Where the table starts. Titles and notes above it fill fewer cells than it does."""
    counts = [sum(bool(cell.strip(SPACES)) for cell in row) for row in rows[:HEADER_WITHIN_ROWS]]
    fullest = counts.index(max(counts))
    return max(
        range(fullest + 1), key=lambda n: (known_names(rows[n]), 2 * counts[n] > max(counts))
    )


def find_header(rows: Rows) -> tuple[list[str], int]:
    """The column names, and the position of the first row of data."""
    top = top_row(rows)
    plain = ([cell.strip(SPACES).lower() for cell in row] for row in rows[top:HEADER_WITHIN_ROWS])
    first, *below = [row for row in plain if any(row)] or [[]]
    if _is_data(first, below):
        return numbered_columns(max(map(len, rows[top:]))), top
    return list(rows[top]) if first else [], top + 1


def numbered_columns(count: int) -> list[str]:
    """The names that the columns of a table without a header get."""
    return [f"column {number}" for number in range(1, count + 1)]


def _is_data(first: list[str], below: Rows) -> bool:
    """A row of data has a file's name, an id like those below it, or a word that recurs there."""
    if not first or known_names(first):
        return False
    if any(re.search(f".{IMAGE_SUFFIX}$", cell) for cell in first):
        return True
    if first in below:  # files were joined, each with its header
        return False
    ids = [_shape(row[0]) for row in below]
    if re.search(r"\d", first[0]) and 2 * ids.count(_shape(first[0])) > len(ids):
        return True
    pairs = (pair for row in below for pair in zip(first, row, strict=False))
    return any(cell == lower and cell[:1].isalpha() for cell, lower in pairs)


def _shape(text: str) -> str:
    """What ids of one series share: `isic_0` for `isic_0024306`, and `0` for a hash."""
    return re.sub(r"^[0-9a-f-]{16,}$|\d+", "0", text)
