from typing import Annotated, Literal

import typer

import dermray
from dermray.cli import options
from dermray.console import counted, warn

_TOO_MANY_ERRORS = 3


def score(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A folder, photo, archive, Parquet or HDF5 file, or table of paths.",
        ),
    ],
    model: options.Model,
    out: Annotated[str, typer.Option(metavar="RESULTS", help="The folder to bring up to date.")],
    metadata: options.Metadata = None,
    column: options.Columns = None,
    views: options.Views = "auto",
    heatmaps: Annotated[
        bool, typer.Option("--heatmaps", help="Also save where the model found its evidence.")
    ] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Drop the rows of vanished images.")
    ] = False,
    max_errors: Annotated[
        float, typer.Option(min=0, max=1, metavar="SHARE", help="Exit 3 if more images fail.")
    ] = 0.5,
    engine: Annotated[
        Literal["auto", "ray", "local"], typer.Option(help="auto leaves Ray out of short jobs.")
    ] = "auto",
    runtime: options.Runtime = "auto",
    precision: options.Precision = "auto",
    prometheus: Annotated[
        str | None, typer.Option(metavar="FILE.prom", help="Write the run's summary as gauges.")
    ] = None,
) -> None:
    """Classify and embed every image of an archive. A second run does only what changed."""
    summary = dermray.score(
        source,
        model,
        out,
        metadata=metadata or (),
        columns=options.pairs("--column", column),
        views=views,  # type: ignore[arg-type]
        heatmaps=heatmaps,
        prune=prune,
        engine=engine,
        runtime=runtime,
        precision=precision,
        prometheus=prometheus,
    )
    shares = (summary.errors, summary.images), (summary.new_errors, summary.first_tries)
    for failed, among in shares:
        if failed > max_errors * among:
            warn(f"{failed:,} of {counted(among, 'image')} failed: over --max-errors.")
            raise typer.Exit(_TOO_MANY_ERRORS)
