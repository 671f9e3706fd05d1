from typing import Annotated, Literal

import typer

import dermray
from dermray.cli import options
from dermray.console import say

Results = Annotated[str, typer.Argument(help="The folder that `score` wrote.")]


def evaluate(
    results: Results,
    labels: options.Labels = None,
    tags: options.Tags = None,
    metadata: options.Metadata = None,
    column: options.Columns = None,
    label_map: options.LabelMap = None,
    where: options.Where = None,
    by: Annotated[
        options.Many, typer.Option(metavar="COLUMN", help="Give figures by this column too.")
    ] = None,
    index: Annotated[
        str | None, typer.Option("--index", metavar="INDEX", help="Judge its nearest cases too.")
    ] = None,
    json: options.Json = False,
    report: Annotated[
        str | None, typer.Option(metavar="FILE.html", help="Write a page with charts and photos.")
    ] = None,
) -> None:
    """Judge results against the truth, on the images that the model has not seen."""
    from dermray.pipelines.evaluation.summary import print_summary

    evaluation = dermray.evaluate(
        results,
        options.tables(labels, tags, metadata, column, label_map),
        where=where,
        by=by or (),
        index=index,
        report=report,
    )
    if json:
        print(evaluation.model_dump_json(indent=1))
        for caveat in evaluation.caveats():
            say(caveat)
    else:
        print_summary(evaluation)
    if report:
        say(f"Wrote {report}.")


def export(
    results: Results,
    out: Annotated[str, typer.Option(metavar="FILE", help="The CSV file to write.")],
    format: Annotated[
        Literal["csv", "isic"], typer.Option(help="A flat table, or a challenge submission.")
    ] = "csv",
    year: Annotated[
        int | None,
        typer.Option(metavar="2018|2019", help="By default, the model's classes decide."),
    ] = None,
) -> None:
    """Write results as a table for a spreadsheet, or as an ISIC submission."""
    dermray.export(results, out, format=format, year=year)
