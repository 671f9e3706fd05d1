"""The evaluation as one HTML page."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dermray import metrics
from dermray.pipelines.evaluation.figures import Task, answers
from dermray.pipelines.evaluation.record import Evaluation
from dermray.pipelines.evaluation.sample import Sample
from dermray.pipelines.evaluation.searches import Searches
from dermray.pipelines.pages import model_title, render_page, thumbnails
from dermray.results import Results
from dermray.vocabulary.diagnoses import display_name

_MISTAKES = 12
_MOST_CLASSES = 20  # in the confusion matrix


class Mistake(NamedTuple):
    path: str
    thumbnail: bytes | None
    truth: str
    answer: str
    confidence: float


class Match(NamedTuple):
    caption: str
    thumbnail: bytes | None
    frame: str  # "query", "hit" or "miss"


def render_report(
    evaluation: Evaluation, sample: Sample, searches: Searches | None, results: Results
) -> bytes:
    classes = evaluation.diagnosis.classes if evaluation.diagnosis else {}
    commonest = np.argsort([-figures.n for figures in classes.values()], stable=True)
    changes = evaluation.against and evaluation.against.changes
    changed = (
        [*changes.gained_cases[:_MISTAKES], *changes.lost_cases[:_MISTAKES]] if changes else []
    )
    return render_page(
        "evaluation.html",
        e=evaluation,
        results=results.folder.name,
        model=model_title(results),
        display_name=display_name,
        confused=sorted(commonest[:_MOST_CLASSES].tolist()),
        pictured=_MISTAKES,
        changed=thumbnails(results, [change.row for change in changed]),
        mistakes=_mistakes(sample, results),
        searches=_examples(sample, searches, results) if searches else [],
    )


def _mistakes(sample: Sample, results: Results) -> list[Mistake]:
    """The surest wrong answers, one for each lesion or patient. For tags, a wrong top tag."""
    task = sample.diagnosis or sample.tags
    if task is None:
        return []
    if task.truth.ndim == 1:
        top, wrong = answers(task), metrics.true_ranks(task.truth, task.scores) > 1
    else:
        top = task.scores.argmax(axis=1)
        wrong = task.truth.any(axis=1) & ~task.truth[np.arange(len(top)), top]
    confidences = task.scores.max(axis=1)
    order = np.flatnonzero(wrong)[np.argsort(-confidences[wrong], stable=True)]
    shown = order[~pd.Index(task.groups[order]).duplicated()][:_MISTAKES]
    paths = sample.cases["path"].take(task.rows[shown]).tolist()
    pictures = thumbnails(results, sample.cases["_row"].take(task.rows[shown]))
    return [
        Mistake(path, pictures[path], _truth(task, row), task.names[top[row]], confidences[row])
        for path, row in zip(paths, shown, strict=True)
    ]


def _examples(sample: Sample, searches: Searches, results: Results) -> list[list[Match]]:
    """Some queries, each followed by its neighbours."""
    shown = searches.rows[[example.query for example in searches.examples]]
    queries, pictures, rows = sample.cases.take(shown), thumbnails(results, shown), []
    for example, query in zip(searches.examples, queries.itertuples(), strict=True):
        by_tags = not np.isnan(searches.tag_hits[example.query])

        def caption(case: Any, by_tags: bool = by_tags) -> str:
            return ", ".join(case.tags or ["no tags"]) if by_tags else case.label or "no diagnosis"

        found = [
            Match(caption(case), searches.index.thumbnail(case), "hit" if hit else "miss")
            for case, hit in zip(example.neighbors, example.hits, strict=True)
        ]
        rows.append([Match(caption(query), pictures[query.path], "query"), *found])
    return rows


def _truth(task: Task, row: int) -> str:
    return ", ".join(np.atleast_1d(np.array(task.names)[task.truth[row]]))
