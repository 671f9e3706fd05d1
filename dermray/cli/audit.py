from typing import TYPE_CHECKING, Annotated

import typer

import dermray
from dermray.cli import options
from dermray.cli.printing import print_table
from dermray.console import counted, say

if TYPE_CHECKING:
    from dermray.pipelines.audit.findings import Audit, Audited

_LISTED = 10  # findings of each kind


def audit(
    results: options.Results,
    labels: options.Labels = None,
    tags: options.Tags = None,
    metadata: options.Metadata = None,
    column: options.Columns = None,
    label_map: options.LabelMap = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="RESULTS", help="The other side, such as the training set."),
    ] = None,
    as_json: options.Json = False,
    report: options.Report = None,
) -> None:
    """Find copies, leaks across a split, and labels that their neighbours contradict."""
    tables = options.tables(labels, tags, metadata, column, label_map)
    found = dermray.audit(results, tables, against=against, report=report)
    if as_json:
        print(found.model_dump_json(indent=1))
    else:
        _print(found)
    for note in found.notes:
        say(note)
    if report:
        say(f"Wrote {report}.")


def _print(found: "Audit") -> None:
    def name(image: "Audited") -> str:
        return f"{image.path} ({image.side})" if image.side else image.path

    print_table(
        [f"In {counted(found.images, 'image')}", "Found"],
        [[title, "not checked" if n is None else f"{n:,}"] for title, n in found.tally()],
    )
    rows = [
        [f"{prefix}{pair.link}", name(pair.first), name(pair.second), pair.remarks]
        for prefix, pairs in [
            ("leak: ", found.leaks),
            ("", found.identical),
            ("", found.near_identical),
        ]
        for pair in pairs[:_LISTED]
    ]
    for doubt in found.doubtful_labels[:_LISTED]:
        remarks = (
            f"{doubt.image.label}, but {len(doubt.neighbors)} neighbours are {doubt.suggested}"
        )
        rows.append(["doubtful label", name(doubt.image), name(doubt.neighbors[0]), remarks])
    if rows:
        print()
        print_table(["Finding", "Image", "Other image", "Remarks"], rows)
    if any((count or 0) > _LISTED for _, count in found.tally()):
        say(f"These are the first {_LISTED} of each kind. --json lists all; --report draws them.")
