"""Options that several commands share."""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from dermray.console import messages_on_terminal
from dermray.errors import UserError

if TYPE_CHECKING:
    from dermray.tables.options import Tables

Many = list[str] | None


def _table_option(flag: str, text: str, metavar: str = "TABLE") -> typer.models.OptionInfo:
    return typer.Option(flag, help=text, metavar=metavar, rich_help_panel="Tables")


Labels = Annotated[Many, _table_option("--labels", "Diagnoses: CSV, TSV, xlsx or Parquet.")]
Tags = Annotated[Many, _table_option("--tags", "Lesion tags, as columns or as a list.")]
Metadata = Annotated[Many, _table_option("--metadata", "Age, sex, site, lesion and patient.")]
Columns = Annotated[
    Many, _table_option("--column", "Say what a column means: label=Histology.", "ROLE=NAME")
]
LabelMap = Annotated[str | None, _table_option("--label-map", "From `labels merge`.", "MAP.csv")]
Where = Annotated[
    Many, typer.Option(metavar="COLUMN=VALUE", help="Only those that match: site=face, age=40-60.")
]
Results = Annotated[str, typer.Argument(metavar="RESULTS", help="The --out folder of `score`.")]
Report = Annotated[
    str | None, typer.Option(metavar="FILE.html", help="Also write a page, with photos.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON to stdout.")]

Model = Annotated[
    str, typer.Option("--model", metavar="MODEL", help="A model folder, `starter` or `timm:NAME`.")
]
Views = Annotated[
    str,
    typer.Option(metavar="auto|N", help="Crops and flips to average; auto stops once it is sure."),
]
Runtime = Annotated[
    Literal["auto", "torch", "openvino"], typer.Option(help="What runs the network.")
]
Precision = Annotated[
    Literal["auto", "fp32", "bf16", "fp16", "int8"],
    typer.Option(help="Its arithmetic. No runtime offers int8."),
]
_Quiet = Annotated[bool, typer.Option("--quiet", help="Print only results, warnings and errors.")]


class Commands(typer.Typer):
    """A group of commands, each of which gains `--quiet`."""

    def command(self, *arguments: Any, **settings: Any) -> Callable[[Any], Any]:
        register = super().command(*arguments, **settings)
        return lambda function: register(_with_quiet(function))


def _with_quiet(function: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(function)
    def command(*, quiet: bool, **options: Any) -> None:
        with messages_on_terminal(logging.WARNING if quiet else logging.INFO):
            function(**options)

    # Typer reads a command's options from its signature and its annotations.
    own = inspect.signature(function).parameters.values()
    quiet = inspect.Parameter(
        "quiet", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_Quiet
    )
    command.__signature__ = inspect.Signature([*own, quiet])  # type: ignore[attr-defined]
    command.__annotations__ = function.__annotations__ | {"quiet": _Quiet}
    return command


def pairs(flag: str, values: Many) -> dict[str, str]:
    """Repeated KEY=VALUE options as a dictionary."""
    found: dict[str, str] = {}
    for text in values or []:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not key or not equals:
            raise UserError(f"{flag} takes KEY=VALUE, not {text!r}.")
        if found.setdefault(key, value) != value:
            raise UserError(f"{flag} gives {key} twice: {found[key]!r} and {value!r}.")
    return found


def tables(
    labels: Many, tags: Many, metadata: Many, columns: Many, label_map: str | None
) -> "Tables":
    from dermray import Tables

    return Tables(labels or (), tags or (), metadata or (), pairs("--column", columns), label_map)
