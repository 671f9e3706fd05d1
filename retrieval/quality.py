"""How good an index's neighbours are, judged by queries whose truth is known."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dermray.retrieval.index import Index
from dermray.retrieval.neighbors import Neighbor
from dermray.vocabulary.diagnoses import map_to_classes, plain_name

_QUERIES_AT_ONCE = 4096


@dataclass(frozen=True)
class Example:
    query: int  # its place among the queries
    neighbors: list[Neighbor]
    hits: list[bool]  # by a shared tag where the query has tags, and else by diagnosis


@dataclass(frozen=True)
class Quality:
    """Arrays have a value for each query. NaN means that it lacks that kind of truth.

    A neighbour that is missing, or has no recorded diagnosis or tags, is a miss.
    """

    classes: tuple[str, ...]
    truth: np.ndarray  # the query's class, or -1
    votes: np.ndarray  # the class that the neighbours voted for, or -1
    precisions: np.ndarray  # the share of its k neighbours with its class, or NaN
    tag_hits: np.ndarray  # the share that have one of its tags, or NaN
    chance_precisions: np.ndarray  # the same two, had the neighbours been drawn at random
    chance_tag_hits: np.ndarray
    examples: list[Example]


def measure_quality(
    index: Index,
    embeddings: np.ndarray,
    queries: pd.DataFrame,
    k: int = 5,
    *,
    classes: Sequence[str] | None = None,
    examples: int = 8,
) -> Quality:
    """Search for each query as a user would, leaving out its own image, lesion and patient.

    Args:
        queries: a row for each embedding, with any of `label`, `tags` (a list), `lesion_id`,
            `patient_id` and `sha256`.
        classes: by which diagnoses are compared. By default, the queries' own labels.
        examples: how many queries to keep the neighbours of. They are taken from each class in
            turn, without regard to how well they did.
    """
    queries = queries.reindex(columns=["label", "tags", "lesion_id", "patient_id", "sha256"])
    labels = queries["label"].astype("str")
    names = tuple(labels.dropna().unique() if classes is None else classes)
    truth = _class_numbers(labels, names)
    recorded = index.choices.get("label", [])
    class_of = dict(zip(recorded, _class_numbers(pd.Series(recorded), names).tolist(), strict=True))
    tags = [_tag_set(value) for value in queries["tags"]]
    has_truth = (truth >= 0) | np.array([bool(own) for own in tags], bool)
    turns = pd.Series(truth).groupby(truth).cumcount().to_numpy()
    shown = {
        int(row) for row in np.lexsort((truth, turns, ~has_truth))[:examples] if has_truth[row]
    }

    votes, counts, kept = np.full(len(truth), -1), np.zeros((2, len(truth))), []
    for start in range(0, len(truth), _QUERIES_AT_ONCE):
        some = queries.iloc[start : start + _QUERIES_AT_ONCE]
        answers = index.search(
            embeddings[start : start + _QUERIES_AT_ONCE],
            k,
            lesion_ids=some["lesion_id"].tolist(),
            patient_ids=some["patient_id"].tolist(),
            sha256s=some["sha256"].tolist(),
        )
        for row, neighbors in enumerate(answers, start):
            same = [bool(class_of.get(n.label or "", -1) == truth[row]) for n in neighbors]
            shared = [bool(tags[row] & _tag_set(n.tags)) for n in neighbors]
            counts[:, row] = sum(same), sum(shared)
            if vote := index.vote(neighbors):
                votes[row] = class_of[vote.label]
            if row in shown:
                kept.append(Example(row, neighbors, shared if tags[row] else same))

    chance = np.zeros(len(names) + 1)  # the last takes diagnoses that are no class
    for label, count in index.label_counts.items():
        chance[class_of[label]] += count / len(index)
    chance_tags = _chance_of_sharing(index, tags)
    return Quality(
        classes=names,
        truth=truth,
        votes=votes,
        precisions=np.where(truth >= 0, counts[0] / k, np.nan),
        tag_hits=np.where(np.isnan(chance_tags), np.nan, counts[1] / k),
        chance_precisions=np.where(truth >= 0, chance[truth], np.nan),
        chance_tag_hits=chance_tags,
        examples=kept,
    )


def _class_numbers(labels: pd.Series, classes: Sequence[str]) -> np.ndarray:
    return pd.Index(classes, dtype="str").get_indexer(map_to_classes(labels, classes))


def _tag_set(tags: object) -> frozenset[str]:
    return frozenset(map(plain_name, tags) if isinstance(tags, list | tuple | np.ndarray) else ())


def _chance_of_sharing(index: Index, tags: list[frozenset[str]]) -> np.ndarray:
    """For each query with tags, the share of the index's cases that have one of them."""
    held: Counter[frozenset[str]] = Counter()
    if any(tags):
        joined = pc.binary_join(index.records["tags"], pa.scalar("\n")).drop_null()
        for entry in pc.value_counts(joined).to_pylist():
            held[_tag_set(entry["values"].split("\n"))] += entry["counts"]
    shares = {
        own: sum(count for theirs, count in held.items() if own & theirs) / max(1, len(index))
        for own in set(filter(None, tags))
    }
    return np.array([shares.get(own, np.nan) for own in tags])
