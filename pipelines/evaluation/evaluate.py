"""Judge RESULTS against the truth."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from dermray import metrics
from dermray.errors import UserError, require_known
from dermray.pipelines.evaluation.comparison import compare
from dermray.pipelines.evaluation.figures import Task
from dermray.pipelines.evaluation.record import Evaluation, Subgroup
from dermray.pipelines.evaluation.report import render_report
from dermray.pipelines.evaluation.sample import Sample, make_sample, read_photos
from dermray.pipelines.evaluation.searches import search_sample
from dermray.pipelines.evaluation.subgroups import subgroups
from dermray.pipelines.evaluation.tasks import estimates_of, tasks_of
from dermray.pipelines.evaluation.thresholds import suggest_threshold
from dermray.pipelines.lesions import Per
from dermray.pipelines.outputs import check_output_of, check_threshold, require_rows
from dermray.resampling import interval
from dermray.results import Results, open_results
from dermray.results.filters import Filter, Where
from dermray.storage.outputs import write_output
from dermray.tables.options import Tables

if TYPE_CHECKING:
    from dermray.retrieval.index import IndexSource

_USUAL_UNFAMILIAR = 0.15  # a model flags a few of its own kind of images too


def evaluate(
    results: str | os.PathLike[str] | Results,
    tables: Tables | None = None,
    *,
    where: Where = None,
    by: Sequence[str] = (),
    per: Per = "image",
    threshold: float | None = None,
    sensitivity: float = 0.95,
    confidence: float = 0.95,
    against: str | os.PathLike[str] | Results | None = None,
    index: IndexSource | None = None,
    report: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Every figure that the model and the truth allow, on the images that the model has not seen.

    Args:
        results: the folder that `score` wrote.
        tables: the truth. Without labels or tags, the images' folders name their classes.
        where: take only the rows that match, such as `{"site": "face"}`.
        by: columns of the tables to give figures by, beside sex, age band and site.
        per: judge each `image`, or one combined answer for each `lesion`.
        threshold: also judge the referral of every case whose malignancy is at least this.
        sensitivity: the share of cancers that `safe_threshold` must catch.
        confidence: how sure that must be.
        against: other results of the same photos, to compare these with.
        index: also judge the five nearest cases that this index gives for each image.
        report: an HTML file to write.
    """
    by = [by] if isinstance(by, str) else by
    require_known("--per", per, ("image", "lesion"))
    check_threshold(threshold)
    for flag, share in [("--sensitivity", sensitivity), ("--confidence", confidence)]:
        if not 0 < share < 1:
            raise UserError(f"{flag} is a share above 0 and below 1, such as 0.95, not {share:g}.")
    if index is not None and per == "lesion":
        raise UserError("An index is searched with single photos. Leave out --per lesion.")
    stored, other = open_results(results), None if against is None else open_results(against)
    for each in [stored] if other is None else [stored, other]:
        require_rows(each)
        if report is not None:
            check_output_of(each, report, ".html", ".htm")
    if not stored.spec.predicts and index is None:
        raise UserError(
            f"{stored.folder} holds only embeddings. Give --index, or score with a trained model."
        )
    photos, notes = read_photos(stored, tables or Tables(), Filter.parse(where), by)
    # It comes first, so that its two samples are freed before the third is made.
    comparison = None if other is None else compare(stored, other, photos, per, threshold)
    sample = make_sample(stored, photos, per, notes, threshold)
    searches = None
    if index is not None:
        from dermray.retrieval.index import open_index  # costs FAISS

        searches = search_sample(sample, stored, open_index(index))
    if not (tasks := tasks_of(**vars(sample), searches=searches)).keys() - {"milk10k"}:
        raise UserError(_why_nothing(sample, stored))
    if threshold is not None and not sample.referrals:
        raise UserError(
            "--threshold needs a model whose classes are known to be benign or malignant, and "
            "truth that says which cases are."
        )
    safe = None
    task = sample.malignancy
    # Scores of the photos that it learned from promise nothing about new ones.
    if task and not sample.cases["_split"].take(task.rows).eq("train").any():
        lesions = sample.cases["_lesion"].to_numpy()[task.rows]
        safe = suggest_threshold(task, lesions, sensitivity, confidence)

    parts = list(_subgroups(sample.cases, tasks, by))
    headlines, details = _figures(tasks)
    evaluation = Evaluation(
        **headlines,
        diagnosis=details.get("diagnosis"),
        malignancy=details.get("malignancy"),
        tags=details.get("tags"),
        model=stored.spec.fingerprint,
        per=per,
        images=len(stored),
        lesions=photos["_lesion"].max() + 1,
        threshold=threshold,
        safe_threshold=safe,
        against=comparison,
        left_out=sample.left_out,
        missing_classes=sample.missing_classes,
        missing_tags=sample.missing_tags,
        unknown_malignancy=sample.unknown_malignancy,
        strict_bmca=_strict_bmca(sample) if sample.unanswered else headlines.get("bmca"),
        notes=[*sample.notes, *_unfamiliar(sample, next(iter(tasks.values())))],
        subgroups=parts,
    )
    if report is not None:
        write_output(report, render_report(evaluation, sample, searches, stored))
    return evaluation


def _figures(tasks: Mapping[str, Task]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields of `Figures`, and each task's details."""
    estimates, details = estimates_of(tasks)
    main = next(iter(tasks.values()))
    return {
        "n": len(main.rows),
        "groups": len(pd.unique(main.groups)),
        **{key: each.values[0] for key, each in estimates.items()},
        "intervals": {key: each.bounds or interval(each.values) for key, each in estimates.items()},
        "counts": {key: each.n for key, each in estimates.items()},
        "baselines": {key: each.baseline for key, each in estimates.items()},
    }, details


def _subgroups(
    cases: pd.DataFrame, tasks: Mapping[str, Task], by: Sequence[str]
) -> Iterator[Subgroup]:
    judged = np.zeros(len(cases), bool)
    for task in tasks.values():
        judged[task.rows] = True
    for column, value, mask in subgroups(cases, judged, by):
        parts = {kind: part for kind, t in tasks.items() if len((part := t.within(mask)).rows)}
        if parts:
            classes = len(np.unique(parts["diagnosis"].truth)) if "diagnosis" in parts else 0
            yield Subgroup(column=column, value=value, classes=classes, **_figures(parts)[0])


def _unfamiliar(sample: Sample, main: Task) -> Iterator[str]:
    flagged = sample.cases["unfamiliar"].take(main.rows).eq("yes")
    if flagged.mean() > _USUAL_UNFAMILIAR:
        yield (
            f"{flagged.mean():.0%} of these images are unlike those that the model was trained "
            "on. --by unfamiliar judges them apart."
        )


def _strict_bmca(sample: Sample) -> float | None:
    if (task := sample.diagnosis) is None:
        return None
    right = metrics.true_ranks(task.truth, task.scores) == 1
    found, due = (
        pd.Series(np.bincount(task.truth, weights, len(task.names)), task.names)
        for weights in (task.weights * right, task.weights)
    )
    return found.div(due.add(pd.Series(sample.unanswered), fill_value=0), fill_value=0).mean()


def _why_nothing(sample: Sample, results: Results) -> str:
    spec, cases = results.spec, sample.cases
    kinds = [("label", "--labels", spec.classes), ("tags", "--tags", spec.tags)]
    useful = {column: flag for column, flag, names in kinds if names or not spec.predicts}
    if cases[list(useful)].isna().all(axis=None):
        flags = " or ".join(useful.values())
        if cases[["label", "tags"]].notna().any(axis=None):
            lacked = "tags" if spec.classes else "diagnoses"
            return f"The model of {results.folder} gives no {lacked}. Give a table with {flags}."
        return f"There is no truth for the images of {results.folder}. Give a table with {flags}."
    why = f"No image is left to evaluate: {'; '.join(sample.left_out.phrases()) or 'no tag fits'}."
    if sample.missing_classes.keys() == {"0", "1"}:
        return f"{why} If 1 means malignant, name that column with --column malignant=NAME."
    if lacking := [*sample.missing_classes, *sample.missing_tags]:
        return (
            f"{why} The truth has {', '.join(lacking[:8])}, and the model "
            f"{', '.join([*spec.classes, *spec.tags][:8])}. Give other truth, or a --label-map."
        )
    if sample.left_out.seen and cases["split"].equals(cases["_split"]):
        return f"{why} Score other images, or ask for these with --where split=train."
    return why
