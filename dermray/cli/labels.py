from typing import Annotated, Literal

import typer

import dermray
from dermray.cli import options
from dermray.console import say


def merge(
    tables: Annotated[
        list[str], typer.Argument(metavar="TABLE...", help="Tables whose diagnoses to merge.")
    ],
    reference: Annotated[str, typer.Option(metavar="TABLE", help="The names to merge them into.")],
    out: Annotated[str, typer.Option(metavar="MAP.csv", help="The editable map to write.")],
    rule: Annotated[
        Literal["safe", "paper"],
        typer.Option(help="safe merges only spellings; paper merges any likeness over 0.8."),
    ] = "safe",
    column: options.Columns = None,
) -> None:
    """Map several atlases' names for diagnoses onto one taxonomy."""
    columns = options.pairs("--column", column)
    dermray.merge_labels(tables, reference, rule=rule, out=out, columns=columns)
    say(f"Wrote {out}. Give it to train or evaluate as --label-map.")
