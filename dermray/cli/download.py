from typing import Annotated

import typer

from dermray.console import say


def download(
    dataset: Annotated[str, typer.Argument(metavar="NAME", help="The data set: isic2018.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder to put it in.")],
    part: Annotated[str, typer.Option(help="train, val or test.")] = "train",
    mirror: Annotated[
        str | None, typer.Option(metavar="URL", help="Another address with the same files.")
    ] = None,
) -> None:
    """Download a public data set, ready to train on. Run it again to resume."""
    from dermray.datasets import download as public_data

    files = public_data.download(dataset, out, part, mirror=mirror)
    say(f"\n{public_data.LICENCE}\n\nNext:")
    for command in files.commands():
        say(f"  {command}")
