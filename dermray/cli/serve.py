from typing import Annotated

import typer

import dermray
from dermray.cli import options


def serve(
    model: options.Model,
    index: Annotated[
        str | None, typer.Option("--index", metavar="INDEX", help="Similar cases to search.")
    ] = None,
    host: Annotated[
        str, typer.Option(help="Any address but loopback needs DERMRAY_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    runtime: options.Runtime = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Answer over HTTP, with a web page for clinicians."""
    dermray.serve(model, index, host=host, port=port, runtime=runtime, precision=precision)
