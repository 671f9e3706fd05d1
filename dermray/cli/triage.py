import json
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

import dermray
from dermray.cli import options
from dermray.cli.printing import print_table
from dermray.console import say

if TYPE_CHECKING:
    import pandas as pd

    from dermray.pipelines.triage import Triage

_PRINTED = 100  # lesions in each list
_JSON_ROWS = 10_000  # made into text at a time


def triage(
    results: options.Results,
    labels: options.Labels = None,
    tags: options.Tags = None,
    metadata: options.Metadata = None,
    column: options.Columns = None,
    label_map: options.LabelMap = None,
    top: Annotated[int | None, typer.Option(metavar="N", help="Rank only this many.")] = None,
    threshold: Annotated[
        float | None,
        typer.Option(metavar="T", help="Rank only those with this malignancy or more."),
    ] = None,
    where: options.Where = None,
    as_json: options.Json = False,
    report: options.Report = None,
) -> None:
    """List lesions by malignancy, and the photos that a person must look at."""
    tables = options.tables(labels, tags, metadata, column, label_map)
    found = dermray.triage(
        results, tables, top=top, threshold=threshold, where=where, report=report
    )
    if as_json:
        _print_json(found)
        say(found.summary())
    else:
        most = max(top or 0, _PRINTED)
        _print("For a person to look at", found.unjudged, most)
        _print("Ranked by malignancy", found.ranked, most)
        print(f"\n{found.summary()}")
    if report:
        say(f"Wrote {report}.")


def _records(lesions: "pd.DataFrame") -> list[dict[str, Any]]:
    import pyarrow as pa

    return pa.Table.from_pandas(lesions, preserve_index=False).to_pylist()


def _print_json(found: "Triage") -> None:
    lists = {"unjudged": found.unjudged, "ranked": found.ranked}
    counts = {name: value for name, value in vars(found).items() if name not in lists}
    sys.stdout.write(json.dumps(counts).removesuffix("}"))
    for name, lesions in lists.items():
        sys.stdout.write(f',\n"{name}": [')
        for start in range(0, len(lesions), _JSON_ROWS):
            lines = map(json.dumps, _records(lesions[start : start + _JSON_ROWS]))
            sys.stdout.write((",\n" if start else "\n") + ",\n".join(lines))
        sys.stdout.write("]")
    print("}")


def _print(title: str, lesions: "pd.DataFrame", most: int) -> None:
    if lesions.empty:
        return
    print(f"\n{title}\n")
    rows = [
        [
            lesion["lesion_id"],
            lesion["patient_id"],
            "-" if lesion["malignancy"] is None else f"{lesion['malignancy']:.3f}",
            lesion["label"],
            "\n".join(
                f"{path} ({doubt})" if doubt else path
                for path, doubt in zip(lesion["paths"], lesion["doubts"], strict=True)
            ),
        ]
        for lesion in _records(lesions[:most])
    ]
    print_table(["Lesion", "Patient", "Malignancy", "Likeliest", "Photos"], rows)
    more = len(lesions) - most
    if more > 0:
        print(f"and {more:,} more, which --json lists")
