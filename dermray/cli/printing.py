"""Tables on stdout."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from dermray.console import printable


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str | None]]) -> None:
    """Empty columns are left out. Cells are users' text: never markup, and never cut short."""
    filled = [column for column in range(len(headings)) if any(row[column] for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in filled:
        table.add_column(printable(headings[column]), overflow="fold")
    for row in rows:
        table.add_row(*(printable(row[c] or "") for c in filled))
    out = Console(markup=False, highlight=False, emoji=False)
    if not out.is_terminal:
        out.width = 1000
    out.print(table)
