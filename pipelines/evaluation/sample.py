"""Which rows count towards which figures, with the model's classes and tags set against truth."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, Field

from dermray.console import listed
from dermray.model.lesions import tags_on
from dermray.model.spec import ModelSpec
from dermray.pipelines import isic
from dermray.pipelines.evaluation.cases import SEEN, cases_with_truth
from dermray.pipelines.evaluation.classes import Answers
from dermray.pipelines.evaluation.figures import Task
from dermray.pipelines.evaluation.lesion_truth import lesion_cases
from dermray.pipelines.lesions import Lesions, Per, class_verdicts, malignancies, read_matrix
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
    conflicting_truth: int = Field(default=0, description="whose photos' diagnoses conflict")
    no_truth: int = Field(default=0, description="without truth")
    zero_weight: int = Field(default=0, description="with no weight on the ISIC leaderboard")
    errors: int = Field(default=0, description="that could not be scored")
    broad_truth: int = Field(default=0, description="with truth broader than the model's classes")
    missing_class: int = Field(default=0, description="of a class that the model lacks")

    def phrases(self) -> list[str]:
        return [f"{n:,} {LeftOut.model_fields[key].description}" for key, n in self if n]


@dataclass
class Sample:
    """`cases` has a row for each photo, or each lesion. A task is None where it has no case."""

    results: Results
    photo_rows: np.ndarray  # each photo's row of `results`
    lesions: Lesions | None  # where the cases are lesions
    cases: pd.DataFrame
    due: np.ndarray  # the cases that are chosen, held out and weighted
    notes: list[str]
    left_out: LeftOut = field(default_factory=LeftOut)
    diagnosis: Task | None = None
    malignancy: Task | None = None
    referrals: Task | None = None
    milk10k: Task | None = None
    tags: Task | None = None
    joined: list[str] = field(default_factory=list)  # notes on classes joined for a comparison
    unanswered: dict[str, float] = field(default_factory=dict)  # weights by true class
    missing_classes: dict[str, int] = field(default_factory=dict)
    missing_tags: dict[str, int] = field(default_factory=dict)
    unknown_malignancy: dict[str, int] = field(default_factory=dict)

    @property
    def counted(self) -> np.ndarray:
        return self.due & self.cases["_scored"].to_numpy()

    def read(self, columns: Sequence[str]) -> np.ndarray:
        """These numbers of RESULTS for each case."""
        values = read_matrix(self.results, columns)[self.photo_rows]
        return values if self.lesions is None else self.lesions.means(values)

    def task(self, has_truth: np.ndarray, names: Sequence[str], *arrays: np.ndarray) -> Task | None:
        if not len(rows := np.flatnonzero(has_truth & self.counted)):
            return None
        groups, weights = (self.cases[name].to_numpy()[rows] for name in ("_group", "_weight"))
        return Task(rows, groups, weights, tuple(names), *(array[rows] for array in arrays))


def read_photos(
    results: Results, tables: Tables, where: Filter, by: Sequence[str]
) -> tuple[pd.DataFrame, list[str]]:
    """The photos of `cases_with_truth` with `_chosen`, and notes on them."""
    where = resolve_filter(where, results, tables)
    notes = [f"Only images with {where}."] if where else []
    cases = cases_with_truth(results, tables, [*where.table_columns, *by], notes)
    chosen, seen = matching_rows(results, where, cases=cases), cases["_seen"].to_numpy()
    by_models_split = "split" in where.columns and cases["split"].equals(cases["_split"])
    if by_models_split and cases["split"][chosen].isin(SEEN).any():
        notes.append("The model has seen these images, so the figures flatter it.")
        seen = np.zeros(len(cases), bool)
    return cases.assign(_chosen=chosen, _seen=seen), notes


def make_sample(
    results: Results,
    photos: pd.DataFrame,
    per: Per,
    notes: list[str],
    threshold: float | None = None,
    rival: ModelSpec | None = None,
) -> Sample:
    """With a `rival`, the classes are made no finer than those of that model."""
    lesions = Lesions.gather(results, photos) if per == "lesion" else None
    cases = photos if lesions is None else lesion_cases(photos, lesions)
    chosen, seen = cases["_chosen"].to_numpy(), cases["_seen"].to_numpy()
    weighted = cases["_weight"].to_numpy() > 0
    due = chosen & ~seen & weighted
    sample = Sample(results, photos["_row"].to_numpy(), lesions, cases, due, notes)

    reasons = {
        "filtered": ~chosen,
        "seen": seen,
        "conflicting_truth": cases.get("_conflict", np.zeros(len(cases), bool)),
        "no_truth": cases[["label", "tags"]].isna().all(axis=1),
        "zero_weight": ~weighted,
        "errors": ~cases["_scored"],
    }
    if results.spec.tags and cases["tags"].notna().any():
        _add_tags(sample, results)
        reasons["conflicting_truth"] = reasons["conflicting_truth"] & cases["tags"].isna()
        reasons["no_truth"] = cases["tags"].isna()
    if results.spec.classes and cases["label"].notna().any():
        scores = sample.read([f"prob_{name}" for name in results.spec.classes])
        _add_malignancy(sample, results.spec, scores, threshold)
        if lesions is not None:
            _add_milk10k(sample, results.spec, scores)
        unjudged = _add_diagnoses(sample, results.spec, scores, rival)
        if sample.diagnosis or not (sample.tags or sample.malignancy):
            reasons |= unjudged
        elif not sample.tags:
            reasons["no_truth"] = cases["malignant"].isna()
    first = np.select(list(reasons.values()), range(len(reasons)), len(reasons))
    sample.left_out = LeftOut(**dict(zip(reasons, np.bincount(first).tolist(), strict=False)))
    return sample


def _add_malignancy(
    sample: Sample, spec: ModelSpec, scores: np.ndarray, threshold: float | None
) -> None:
    verdicts = class_verdicts(spec)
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
    elif len(set(verdicts.values())) == 2 and (risk := malignancies(spec, scores)) is not None:
        labels = sample.cases["label"][sample.counted & ~known]
        sample.unknown_malignancy = labels.value_counts().to_dict()
        task = sample.task(known, (), truth, risk)
        sample.malignancy = task if has_both else None
        if task and threshold is not None:
            sample.referrals = replace(task, predicted=task.scores >= threshold)


def _add_milk10k(sample: Sample, spec: ModelSpec, scores: np.ndarray) -> None:
    """Every lesion with truth counts, as in a submission, whether or not it has an answer."""
    cases = sample.cases
    rows = np.flatnonzero(sample.due & cases["label"].notna().to_numpy())
    labels = cases["label"].take(rows)
    if (
        isic.has_milk10k_classes(labels.unique())
        and isic.milk10k_columns(spec.classes).notna().all()
    ):
        sample.milk10k = Task(
            rows,
            cases["_group"].to_numpy()[rows],
            cases["_weight"].to_numpy()[rows],
            isic.MILK10K,
            pd.Index(isic.MILK10K).get_indexer(map_to_classes(labels, isic.MILK10K)),
            isic.milk10k_scores(scores[rows], spec.classes),
        )
        sample.notes.append(
            "The truth has MILK10k's classes, so macro F1 is that of a submission to it: errors "
            "and the classes that the model lacks count as wrong."
        )


def _add_diagnoses(
    sample: Sample, spec: ModelSpec, scores: np.ndarray, rival: ModelSpec | None
) -> dict[str, np.ndarray]:
    """Set the diagnosis task. Gives the reasons why cases are not in it."""
    labels = sample.cases["label"]
    answers = Answers(spec, list(spec.classes), scores)
    if rival is not None:
        sample.joined = answers.align_with(rival.classes)
    present = labels[sample.due].dropna().drop_duplicates()
    broader = answers.fit_to(present)
    if isic.UNKNOWN in present[map_to_classes(present, spec.classes).isna()].tolist():
        novelty = sample.read(["novelty"])[:, 0]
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
        scores = sample.read([f"tag_{name}" for name in names])
        if sample.lesions is None:
            stored = results.read(["tags"])["tags"].combine_chunks()
            predicted = _tag_matrix(stored, names)[sample.photo_rows]
        else:
            predicted = tags_on(scores, results.spec)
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
