import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import dermray
from dermray.cli import options
from dermray.cli.printing import print_table
from dermray.console import counted, printable, say

if TYPE_CHECKING:
    from dermray.pipelines.evaluation.record import Comparison, Evaluation, Figures, Subgroup

_MOST_CLASSES = 9  # of a confusion matrix that fits a terminal; ISIC 2019 has as many
_CHANGES = 5  # in each direction
_RATES = {  # with headings that fit a terminal
    "sensitivity": "Sens.",
    "specificity": "Spec.",
    "ppv": "PPV",
    "npv": "NPV",
    "referred": "Referred",
}
_Cell = str | int | float | tuple[float, float] | None


def evaluate(
    results: options.Results,
    labels: options.Labels = None,
    tags: options.Tags = None,
    metadata: options.Metadata = None,
    column: options.Columns = None,
    label_map: options.LabelMap = None,
    where: options.Where = None,
    by: Annotated[
        options.Many, typer.Option(metavar="COLUMN", help="Give figures by this column too.")
    ] = None,
    per: Annotated[
        Literal["image", "lesion"], typer.Option(help="Judge photos, or one answer a lesion.")
    ] = "image",
    threshold: Annotated[
        float | None, typer.Option(metavar="T", help="Judge referring from this malignancy up.")
    ] = None,
    sensitivity: Annotated[
        float, typer.Option(help="The share of cancers that the suggested threshold must catch.")
    ] = 0.95,
    confidence: Annotated[float, typer.Option(help="How sure of that it must be.")] = 0.95,
    against: Annotated[
        str | None, typer.Option(metavar="RESULTS", help="Compare with these other results.")
    ] = None,
    index: Annotated[
        str | None, typer.Option("--index", metavar="INDEX", help="Judge its nearest cases too.")
    ] = None,
    as_json: options.Json = False,
    report: options.Report = None,
) -> None:
    """Judge results against the truth, on the images that the model has not seen."""
    evaluation = dermray.evaluate(
        results,
        options.tables(labels, tags, metadata, column, label_map),
        where=where,
        by=by or (),
        per=per,
        threshold=threshold,
        sensitivity=sensitivity,
        confidence=confidence,
        against=against,
        index=index,
        report=report,
    )
    if as_json:
        print(json.dumps(evaluation.model_dump(), indent=2, allow_nan=False))
    else:
        _print(evaluation)
    compared = evaluation.against.caveats() if evaluation.against else []
    promised = [evaluation.safe_threshold.sentence()] if evaluation.safe_threshold else []
    for caveat in [*compared, *evaluation.caveats(), *promised]:
        (say if as_json else print)(printable(caveat))
    if report:
        say(f"Wrote {report}.")


def export(
    results: Annotated[
        str, typer.Argument(metavar="RESULTS|MODEL", help="Results, or for onnx, a model.")
    ],
    out: Annotated[
        str, typer.Option(metavar="FILE|DIR", help="A CSV file, or a folder for masks and onnx.")
    ],
    format: Annotated[
        Literal["csv", "isic", "milk10k", "masks", "onnx"],
        typer.Option(help="A flat table, a challenge submission, PNG masks, or the model."),
    ] = "csv",
    year: Annotated[
        int | None,
        typer.Option(metavar="2018|2019", help="By default, the model's classes decide."),
    ] = None,
    per: Annotated[
        Literal["image", "lesion"] | None, typer.Option(help="What a row of the flat table is.")
    ] = None,
    where: options.Where = None,
    labels: options.Labels = None,
    tags: options.Tags = None,
    metadata: options.Metadata = None,
    column: options.Columns = None,
    label_map: options.LabelMap = None,
) -> None:
    """Write results as a table, a submission or masks, or a model as ONNX."""
    tables = options.tables(labels, tags, metadata, column, label_map)
    dermray.export(results, out, format=format, year=year, per=per, tables=tables, where=where)


def _print(e: "Evaluation") -> None:
    groups = counted(e.groups, "independent group")
    cases = f"{e.per.capitalize()}s"
    print(f"\n{e.n:,} of {counted(e.total, e.per)}, in {groups} (patients, lesions or images)\n")
    rows: list[Sequence[_Cell]] = [headline[1:] for headline in e.headlines()]
    if e.diagnosis:
        calibration = e.diagnosis.calibration
        rows.append(("Calibration error, classes alike", calibration.error, "", "", e.n))
        rows.append((f"Calibration error, {e.per}s alike", calibration.plain_error, "", "", e.n))
    _table(["Figure", "Value", "95% interval", "No skill", cases], rows)
    if e.diagnosis:
        classes = [((name, c.n, c.recall), c) for name, c in e.diagnosis.classes.items()]
        _table(
            ["Class", cases, "Recall", "Sensitivity", "Specificity", "AUC", "AP"],
            [
                (*start, c.sensitivity, c.specificity, c.auc, c.ap)
                for start, c in [*classes, (("Mean", e.n, e.bmca), e.diagnosis.mean)]
            ],
        )
        print(
            "Recall is how often the true class comes first. BMCA, the balanced multiclass\n"
            "accuracy, is its mean. Sensitivity and specificity take a probability above 0.5.\n"
        )
        if len(names := list(e.diagnosis.classes)) <= _MOST_CLASSES:
            confused = zip(names, e.diagnosis.confusion, strict=True)
            rows = [(name, *(n / sum(row) for n in row)) for name, row in confused if any(row)]
            _table(["Truly \\ called", *names], rows)
    if e.tags:
        tags = [*e.tags.tags.items(), ("Macro mean", e.tags.macro)]
        rows = [(name, t.n, t.precision, t.recall, t.f) for name, t in tags if t.n]
        _table(["Tag", cases, "Precision", "Recall", "F"], rows)
    if e.subgroups:
        first, *others = e.subgroup_headlines()
        rows = [
            (
                *(f"{s.column}: {s.value}", s.n, s.classes or ""),
                *(_with_count(s, first.key), s.intervals.get(first.key)),
                *(_with_count(s, other.key) for other in others[:1]),
            )
            for s in e.subgroups
        ]
        titles = [first.title, "95% interval", *(other.title for other in others[:1])]
        _table(["Subgroup", cases, "Classes", *titles], rows)
    if e.threshold is not None:
        _print_referrals(e)
    if e.against:
        _print_comparison(e, e.against)


def _print_referrals(e: "Evaluation") -> None:
    print(f"Referring each {e.per} whose malignancy is at least {e.threshold:g}")
    print("In percent, with each 95% interval below its figure\n")
    parts: list[tuple[str, Figures]] = [(f"{s.column}: {s.value}", s) for s in e.subgroups]
    rows: list[Sequence[_Cell]] = [
        (name, part.counts.get("sensitivity", 0), *(_percent(part, key) for key in _RATES))
        for name, part in [("All", e), *parts]
        if part.referred is not None
    ]
    _table(["", "Cancers", *_RATES.values()], rows)


def _percent(figures: "Figures", key: str) -> str | None:
    if (bounds := figures.intervals.get(key)) is None:
        return None
    return f"{100 * getattr(figures, key):.1f}\n{100 * bounds[0]:.0f}-{100 * bounds[1]:.0f}"


def _print_comparison(e: "Evaluation", other: "Comparison") -> None:
    shared = counted(other.n, e.per)
    print(printable(f"Against {other.results}, on {shared} that neither model has seen\n"))
    rows: list[Sequence[_Cell]] = [
        (
            *(title, d.here, d.there, f"{d.difference:+.3f}"),
            *(d.interval and "{:+.3f} to {:+.3f}".format(*d.interval), d.verdict()),
        )
        for title, d in e.differences()
    ]
    _table(["Figure", "Here", "There", "Difference", "95% interval", ""], rows)
    if (changes := other.changes) and changes.gained + changes.lost:
        print(f"Right only here: {changes.gained:,}. Right only there: {changes.lost:,}.\n")
        greatest = [*changes.gained_cases[:_CHANGES], *changes.lost_cases[:_CHANGES]]
        rows = [(c.path, c.lesion_id or "", c.truth, c.here, c.there) for c in greatest]
        _table(["The greatest changes", "Lesion", "Truly", "Here", "There"], rows)


def _with_count(subgroup: "Subgroup", key: str) -> str:
    """A figure that rests on other images than the subgroup's row says has its own count."""
    count = subgroup.counts.get(key, subgroup.n)
    return _text(getattr(subgroup, key)) + (f" ({count:,})" if count != subgroup.n else "")


def _table(headings: Sequence[str], rows: Sequence[Sequence[_Cell]]) -> None:
    print_table(headings, [[_text(cell) for cell in row] for row in rows])
    print()


def _text(cell: _Cell) -> str:
    match cell:
        case int():
            return f"{cell:7,}"
        case float():
            return f"{cell:.3f}"
        case (low, high):
            return f"{low:.3f}-{high:.3f}"
    return "-" if cell is None else str(cell)
