"""Which rows count towards which figures, with the model's classes and tags set against truth."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, Field

from dermray.pipelines import isic
from dermray.pipelines.evaluation.cases import SEEN, cases_with_truth
from dermray.pipelines.evaluation.figures import Task
from dermray.results import Results
from dermray.retrieval.filters import Filter
from dermray.tables.options import Tables
from dermray.vocabulary.diagnoses import is_malignant, map_to_classes, plain_name

_TAG_LISTS = pa.list_(pa.string())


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

    @property
    def counted(self) -> np.ndarray:
        return self.due & self.cases["_scored"].to_numpy()

    def task(self, has_truth: np.ndarray, names: Sequence[str], *arrays: np.ndarray) -> Task | None:
        if not len(rows := np.flatnonzero(has_truth & self.counted)):
            return None
        groups, weights = (self.cases[name].to_numpy()[rows] for name in ("_group", "_weight"))
        return Task(rows, groups, weights, tuple(names), *(array[rows] for array in arrays))


def read_sample(results: Results, tables: Tables, where: Filter, by: Sequence[str]) -> Sample:
    said = [f"{c}{v}" if c == "age" and v[0] in "<>" else f"{c}={v}" for c, v in where.conditions]
    notes = [f"Only images with {' and '.join(said)}."] if where else []
    cases = cases_with_truth(results, tables, [*where.columns, *by], notes)
    chosen, seen = _matching(cases, where), cases["_seen"].to_numpy()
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
        if sample.diagnosis or not sample.tags:
            reasons |= unjudged
    first = np.select(list(reasons.values()), range(len(reasons)), len(reasons))
    sample.left_out = LeftOut(**dict(zip(reasons, np.bincount(first).tolist(), strict=False)))
    return sample


def _matching(cases: pd.DataFrame, where: Filter) -> np.ndarray:
    if not where:
        return np.ones(len(cases), bool)
    types = {"age": pa.float64(), "malignant": pa.bool_(), "tags": _TAG_LISTS}
    schema = pa.schema({name: types.get(name, pa.string()) for name in where.columns})
    return where.matches(pa.Table.from_pandas(cases, schema, preserve_index=False))


def _add_diagnoses(sample: Sample, results: Results) -> dict[str, np.ndarray]:
    """Set the diagnosis and malignancy tasks. Gives the reasons why rows are not in the first."""
    classes, labels = list(results.spec.classes), sample.cases["label"]
    scores = _read_matrix(results, [f"prob_{name}" for name in classes])
    if {is_malignant(name) for name in classes if name != isic.UNKNOWN} == {True, False}:
        risk = scores[:, [bool(is_malignant(name)) for name in classes]].sum(axis=1, dtype=float)
        known, malignant = (
            part.to_numpy(bool)
            for part in (sample.cases["malignant"].notna(), sample.cases["malignant"].fillna(False))
        )
        if len(np.unique(malignant[known & sample.counted])) == 2:
            sample.malignancy = sample.task(known, (), malignant, risk)

    present = labels[sample.due].dropna().drop_duplicates()
    lacking = present[map_to_classes(present, classes).isna()].tolist()
    widths = {label: len(parts) for label in lacking if (parts := _covered_by(label, classes))}
    for label in sorted(widths, key=widths.__getitem__):
        parts = _covered_by(label, classes)
        # Where other rows of the truth tell the parts apart, merging them would flatter.
        if not map_to_classes(present, classes).isin(parts).any():
            merged = np.isin(classes, parts)
            scores = np.column_stack([scores[:, ~merged], scores[:, merged].sum(axis=1)])
            classes = [name for name in classes if name not in parts] + [label]
            sample.notes.append(f"The class {label} is the model's {' + '.join(parts)}.")
    if isic.UNKNOWN in lacking:
        novelty = _read_matrix(results, ["novelty"])[:, 0]
        if not np.isnan(novelty).all():
            scores, classes = isic.with_unknown(scores, novelty), [*classes, isic.UNKNOWN]
            sample.notes.append(
                "The model has no class UNK, so an unfamiliar photo counts as that."
            )

    mapped = map_to_classes(labels, classes)
    truth = pd.Index(classes).get_indexer(mapped)
    sample.diagnosis = sample.task(truth >= 0, classes, truth, scores)
    broad = (truth < 0) & labels.isin(widths).to_numpy()
    missing = (truth < 0) & labels.notna().to_numpy() & ~broad
    sample.missing_classes = labels[missing & sample.counted].value_counts().to_dict()
    unanswered = sample.due & (missing | ((truth >= 0) & ~sample.counted))
    weights = sample.cases["_weight"][unanswered]
    sample.unanswered = weights.groupby(mapped.fillna(labels)[unanswered]).sum().to_dict()
    return {"no_truth": labels.isna().to_numpy(), "broad_truth": broad, "missing_class": missing}


def _covered_by(label: str, classes: Sequence[str]) -> list[str]:
    """The classes that are kinds of this diagnosis, as AK and SCC are of AKIEC."""
    names = pd.Series(classes, dtype="str")
    return names[map_to_classes(names, [label]).notna()].tolist()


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
