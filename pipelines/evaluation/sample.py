"""Which rows count towards which figures, with the model's classes and tags set against truth."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, Field

from dermray.console import listed
from dermray.model.spec import ModelSpec
from dermray.pipelines import isic
from dermray.pipelines.evaluation.cases import SEEN, cases_with_truth
from dermray.pipelines.evaluation.classes import Answers
from dermray.pipelines.evaluation.figures import Task
from dermray.results import Results
from dermray.results.filters import Filter
from dermray.results.selection import matching_rows, resolve_filter
from dermray.tables.options import Tables
from dermray.vocabulary.diagnoses import map_to_classes, plain_name

_TAG_LISTS = pa.list_(pa.string())
_VERDICTS = {True: "malignant", False: "benign"}


class LeftOut(BaseModel, frozen=True):
    """The rows that are not among the `n`, each under the first of these reasons that fits."""

    filtered: int = Field(default=0, description="not matching --where")
    seen: int = Field(
        default=0, description="seen in training or validation (image, lesion or patient)"
    )
    no_truth: int = Field(default=0, description="without truth")
    zero_weight: int = Field(default=0, description="with no weight on the ISIC leaderboard")
    errors: int = Field(default=0, description="that could not be scored")
    broad_truth: int = Field(default=0, description="with truth broader than the model's classes")
    missing_class: int = Field(default=0, description="of a class that the model lacks")

    def phrases(self) -> list[str]:
        return [f"{n:,} {LeftOut.model_fields[key].description}" for key, n in self if n]


@dataclass
class Sample:
    """`cases` has a row for each row of RESULTS. A task is None where it has no image."""

    cases: pd.DataFrame
    due: np.ndarray  # the cases that are chosen, held out and weighted
    notes: list[str]
    left_out: LeftOut = field(default_factory=LeftOut)
    diagnosis: Task | None = None
    malignancy: Task | None = None
    tags: Task | None = None
    unanswered: dict[str, float] = field(default_factory=dict)  # weights by true class
    missing_classes: dict[str, int] = field(default_factory=dict)
    missing_tags: dict[str, int] = field(default_factory=dict)
    unknown_malignancy: dict[str, int] = field(default_factory=dict)

    @property
    def counted(self) -> np.ndarray:
        return self.due & self.cases["_scored"].to_numpy()

    def task(self, has_truth: np.ndarray, names: Sequence[str], *arrays: np.ndarray) -> Task | None:
        if not len(rows := np.flatnonzero(has_truth & self.counted)):
            return None
        groups, weights = (self.cases[name].to_numpy()[rows] for name in ("_group", "_weight"))
        return Task(rows, groups, weights, tuple(names), *(array[rows] for array in arrays))


def read_sample(results: Results, tables: Tables, where: Filter, by: Sequence[str]) -> Sample:
    where = resolve_filter(where, results, tables)
    notes = [f"Only images with {where}."] if where else []
    cases = cases_with_truth(results, tables, [*where.table_columns, *by], notes)
    chosen, seen = matching_rows(results, where, cases=cases), cases["_seen"].to_numpy()
    by_models_split = "split" in where.columns and cases["split"].equals(cases["_split"])
    if by_models_split and cases["split"][chosen].isin(SEEN).any():
        notes.append("The model has seen these images, so the figures flatter it.")
        seen = np.zeros(len(cases), bool)
    weighted = cases["_weight"].to_numpy() > 0
    sample = Sample(cases, chosen & ~seen & weighted, notes)

    reasons = {
        "filtered": ~chosen,
        "seen": seen,
        "no_truth": cases[["label", "tags"]].isna().all(axis=1),
        "zero_weight": ~weighted,
        "errors": ~cases["_scored"],
    }
    if results.spec.tags and cases["tags"].notna().any():
        _add_tags(sample, results)
        reasons["no_truth"] = cases["tags"].isna()
    if results.spec.classes and cases["label"].notna().any():
        unjudged = _add_diagnoses(sample, results)
        if sample.diagnosis or not (sample.tags or sample.malignancy):
            reasons |= unjudged
        elif not sample.tags:
            reasons["no_truth"] = cases["malignant"].isna()
    first = np.select(list(reasons.values()), range(len(reasons)), len(reasons))
    sample.left_out = LeftOut(**dict(zip(reasons, np.bincount(first).tolist(), strict=False)))
    return sample


def _add_malignancy(sample: Sample, spec: ModelSpec, scores: np.ndarray) -> None:
    verdicts = {name: spec.is_malignant(name) for name in spec.classes if name != isic.UNKNOWN}
    known = sample.cases["malignant"].notna().to_numpy()
    truth = sample.cases["malignant"].fillna(False).to_numpy(bool)
    has_both = len(np.unique(truth[known & sample.counted])) == 2
    if unknown := [name for name, verdict in verdicts.items() if verdict is None]:
        if has_both:
            sample.notes.append(
                "There are no malignancy figures, as the model does not record whether these "
                f"classes are malignant: {listed(unknown, 8)}. Train it with a table that has a "
                "column `malignant`."
            )
    elif len(set(verdicts.values())) == 2:
        labels = sample.cases["label"][sample.counted & ~known]
        sample.unknown_malignancy = labels.value_counts().to_dict()
        if has_both:
            columns = [bool(verdicts.get(name)) for name in spec.classes]
            risk = scores[:, columns].sum(axis=1, dtype=float)
            sample.malignancy = sample.task(known, (), truth, risk)


def _add_diagnoses(sample: Sample, results: Results) -> dict[str, np.ndarray]:
    """Set the diagnosis and malignancy tasks. Gives the reasons why rows are not in the first."""
    spec, labels = results.spec, sample.cases["label"]
    scores = _read_matrix(results, [f"prob_{name}" for name in spec.classes])
    _add_malignancy(sample, spec, scores)

    answers = Answers(spec, list(spec.classes), scores)
    present = labels[sample.due].dropna().drop_duplicates()
    broader = answers.fit_to(present)
    if isic.UNKNOWN in present[map_to_classes(present, spec.classes).isna()].tolist():
        novelty = _read_matrix(results, ["novelty"])[:, 0]
        if not np.isnan(novelty).all():
            answers.add_unknown(novelty)
    classes, scores = answers.classes, answers.scores
    sample.notes += answers.notes

    mapped = map_to_classes(labels, classes)
    # Whether a lesion is in a class `benign` or `malignant` is the table's to say first.
    verdicts = sample.cases["malignant"].map(_VERDICTS).astype("str")
    by_verdict = map_to_classes(verdicts, classes)
    is_broad = mapped.isna() | mapped.isin(map_to_classes(pd.Series(_VERDICTS), classes).dropna())
    mapped = mapped.mask(is_broad & verdicts.notna(), by_verdict)
    truth = pd.Index(classes).get_indexer(mapped)
    sample.diagnosis = sample.task(truth >= 0, classes, truth, scores)
    broad = (truth < 0) & labels.isin(broader).to_numpy()
    missing = (truth < 0) & labels.notna().to_numpy() & ~broad
    sample.missing_classes = labels[missing & sample.counted].value_counts().to_dict()
    unanswered = sample.due & (missing | ((truth >= 0) & ~sample.counted))
    weights = sample.cases["_weight"][unanswered]
    sample.unanswered = weights.groupby(mapped.fillna(labels)[unanswered]).sum().to_dict()
    return {"no_truth": labels.isna().to_numpy(), "broad_truth": broad, "missing_class": missing}


def _add_tags(sample: Sample, results: Results) -> None:
    names, tags = results.spec.tags, sample.cases["tags"]
    written = pa.array(tags, _TAG_LISTS, from_pandas=True)
    truth = _tag_matrix(written, names)
    if truth[sample.counted].any():
        scores = _read_matrix(results, [f"tag_{name}" for name in names])
        predicted = _tag_matrix(results.read(["tags"])["tags"].combine_chunks(), names)
        sample.tags = sample.task(tags.notna().to_numpy(), names, truth, scores, predicted)
    known = set(map(plain_name, names))
    counts = written.filter(sample.counted).flatten().to_pandas().value_counts()
    sample.missing_tags = {tag: n for tag, n in counts.items() if plain_name(tag) not in known}


def _tag_matrix(lists: pa.Array, names: Sequence[str]) -> np.ndarray:
    tags = lists.flatten().dictionary_encode()
    places = {plain_name(name): place for place, name in enumerate(names)}
    columns = np.array([places.get(plain_name(t), -1) for t in tags.dictionary.to_pylist()], int)
    matrix = np.zeros((len(lists), len(names) + 1), bool)  # the last is for tags the model lacks
    matrix[pc.list_parent_indices(lists).to_numpy(), columns[tags.indices.to_numpy()]] = True
    return matrix[:, :-1]


def _read_matrix(results: Results, columns: Sequence[str]) -> np.ndarray:
    """Error rows are NaN."""
    matrix, start = np.empty((len(results), len(columns)), np.float32), 0
    for part in results.scan(columns):
        matrix[start : start + len(part)] = np.column_stack(part.columns)
        start += len(part)
    return matrix
