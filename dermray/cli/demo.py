from typing import Annotated

import typer

import dermray


def demo(
    out: Annotated[str, typer.Option(metavar="DIR", help="Where to write.")] = "runs/demo",
) -> None:
    """Run every stage on drawn lesions, with no download."""
    dermray.demo(out)
