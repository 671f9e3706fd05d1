from typing import Annotated

import typer

import dermray
from dermray.cli import options


def serve(
    model: options.Model,
    index: Annotated[
        str | None,
        typer.Option("--index", metavar="INDEX", help="From `index build`, for similar cases."),
    ] = None,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs DERMRAY_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", help="0 takes a free one.")] = 8000,
    runtime: options.Runtime = "auto",
    precision: options.Precision = "auto",
) -> None:
    """Answer over HTTP, with a web page for clinicians.

    Open http://localhost:8000, or: curl -F image=@a.jpg http://localhost:8000/v1/classify
    """
    dermray.serve(model, index, host=host, port=port, runtime=runtime, precision=precision)
