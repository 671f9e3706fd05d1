"""The evaluation as tables in a terminal."""

from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from dermray.console import counted
from dermray.pipelines.evaluation.figures import Detection, TagRates
from dermray.pipelines.evaluation.record import Evaluation
from dermray.pipelines.evaluation.resampling import Interval

Cell = str | int | float | Interval | None


def print_summary(evaluation: Evaluation) -> None:
    out = Console(markup=False, highlight=False, emoji=False)
    if not out.is_terminal:
        out.width = 200  # a log has no edge to wrap at
    out.print(
        f"\n{evaluation.n:,} of {counted(evaluation.images, 'image')}, in "
        f"{counted(evaluation.groups, 'independent group')} (patients, lesions or lone images)",
        style="bold",
    )
    for table in _tables(evaluation):
        out.print("", table)
    if caveats := evaluation.caveats():
        out.print("", *caveats, sep="\n", style="yellow", soft_wrap=True)


def _tables(e: Evaluation) -> Iterator[Table]:
    rows: list[Sequence[Cell]] = [headline[1:] for headline in e.headlines()]
    if e.diagnosis:
        rows.append(("Calibration error, classes alike", e.diagnosis.calibration.error))
        rows.append(("Calibration error, images alike", e.diagnosis.calibration.plain_error))
    yield _table(["Figure", "Value", "95% interval", "No skill"], rows)
    if e.diagnosis:
        yield _table(
            ["Class", "Images", "Recall", "Sensitivity", "Specificity", "AUC", "AP"],
            [(name, c.n, c.recall, *_class_rates(c)) for name, c in e.diagnosis.classes.items()],
            last=("Mean", "", e.bmca, *_class_rates(e.diagnosis.mean)),
        )
    if e.tags:
        yield _table(
            ["Tag", "Images", "Precision", "Recall", "F"],
            [(name, t.n, *_tag_rates(t)) for name, t in e.tags.tags.items() if t.n],
            last=("Macro mean", "", *_tag_rates(e.tags.macro)),
        )
    if e.subgroups:
        first, *others = (h for h in e.subgroup_headlines() if h.key != "top1")
        yield _table(
            ["Subgroup", "Images", first.title, "95% interval", *(h.title for h in others)],
            [
                (
                    f"{s.column}: {s.value}",
                    s.n,
                    getattr(s, first.key),
                    s.intervals.get(first.key),
                    *(getattr(s, h.key) for h in others),
                )
                for s in e.subgroups
            ],
        )


def _class_rates(rates: Detection) -> tuple[Cell, ...]:
    return rates.sensitivity, rates.specificity, rates.auc, rates.ap


def _tag_rates(rates: TagRates) -> tuple[Cell, ...]:
    return rates.precision, rates.recall, rates.f


def _table(
    titles: Sequence[str], rows: Iterable[Sequence[Cell]], last: Sequence[Cell] = ()
) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(titles[0], overflow="fold")
    for title in titles[1:]:
        table.add_column(title, justify="right")
    for row in rows:
        table.add_row(*map(_text, row))
    if last:
        table.add_row(*map(_text, last), style="bold")
    return table


def _text(cell: Cell) -> str:
    match cell:
        case None:
            return "-"
        case str():
            return cell
        case int():
            return f"{cell:,}"
        case tuple():
            return "{:.3f}-{:.3f}".format(*cell)
    return f"{cell:.3f}"
