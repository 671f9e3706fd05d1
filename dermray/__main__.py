"""The command line."""

import sys
from typing import Annotated

import typer

import dermray
from dermray.cli import (
    audit,
    demo,
    download,
    erase,
    evaluate,
    explain,
    index,
    labels,
    score,
    serve,
    train,
    triage,
)
from dermray.cli.options import Commands
from dermray.console import console, printable
from dermray.errors import UserError

_USER_ERROR = 2

app = Commands(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # its tracebacks can show patients' fields
    rich_markup_mode="markdown",
    epilog="Start with `dermray demo`, or `dermray score PHOTOS --model starter --out scores`.",
)
app.command()(demo.demo)
app.command()(download.download)
app.command()(train.train)
app.command()(train.ensemble)
app.command()(score.score)
app.command()(evaluate.evaluate)
app.command()(triage.triage)
app.command()(evaluate.export)
app.command()(explain.explain)
app.command()(audit.audit)
app.command()(index.search)
app.command()(erase.erase)
app.command()(serve.serve)

index_app = Commands(no_args_is_help=True, help="Build and update an index of similar cases.")
index_app.command()(index.build)
index_app.command()(index.add)
index_app.command()(index.remove)
app.add_typer(index_app, name="index")

labels_app = Commands(no_args_is_help=True, help="Reconcile the label names of several sources.")
labels_app.command()(labels.merge)
app.add_typer(labels_app, name="labels")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"dermray {dermray.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Train skin-lesion classifiers, score archives, find similar cases and serve them.

    For research and data curation. This is not a medical device.
    """


def main() -> None:
    try:
        app(prog_name="dermray")
    except UserError as error:
        console.print(printable(f"Error: {error}"), style="red")
        sys.exit(_USER_ERROR)


if __name__ == "__main__":
    main()
