from typing import Annotated, Literal

import typer

import dermray
from dermray.cli import options

Out = Annotated[str, typer.Option(metavar="MODEL", help="The folder to write the model to.")]


def train(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE...",
            help="Folders, archives, Parquet or HDF5 files, or tables of paths.",
        ),
    ],
    out: Out,
    labels: options.Labels = None,
    tags: options.Tags = None,
    metadata: options.Metadata = None,
    column: options.Columns = None,
    label_map: options.LabelMap = None,
    where: options.Where = None,
    recipe: Annotated[
        str,
        typer.Option(
            metavar="NAME|FILE",
            help="fast, starter, dermoscopy-b4, dermoscopy-b3, atlas-diagnosis, atlas-tags, "
            "or a TOML file.",
        ),
    ] = "fast",
    settings: Annotated[
        options.Many,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Such as minutes=15, folds=5, init=starter."
        ),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="By default, one for each GPU.")
    ] = None,
    engine: Annotated[
        Literal["auto", "ray", "local"],
        typer.Option(help="auto takes Ray on a cluster, or for several workers or GPUs."),
    ] = "auto",
) -> None:
    """Train on labelled images, or on one folder for each class. Run it again to resume."""
    dermray.train(
        sources,
        out,
        options.tables(labels, tags, metadata, column, label_map),
        recipe=recipe,
        settings=options.pairs("--set", settings),
        where=where,
        workers=workers,
        engine=engine,
    )


def ensemble(
    models: Annotated[list[str], typer.Argument(metavar="MODEL MODEL...")], out: Out
) -> None:
    """Join models with the same classes into one, which averages their answers."""
    dermray.ensemble(models, out)
