"""Labels that the most similar other lesions contradict."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from dermray.console import progress
from dermray.datasets.groups import group_ids, lesion_codes
from dermray.retrieval.compressed import Codes
from dermray.retrieval.nearest import Nearest, exact_limit, tune
from dermray.retrieval.vectors import Vectors
from dermray.vocabulary.diagnoses import lineage, narrower_label

VOTERS = 10
_AGAINST = 8  # of the voters must name one other diagnosis, and none the recorded one
_FETCHED = 3 * VOTERS  # some are the image's own lesion, or repeat another
_AT_ONCE = 2048


class Contradiction(NamedTuple):
    row: int
    neighbors: list[int]  # those that name the other diagnosis, nearest first
    distance: float  # their mean


def contradictions(cases: pd.DataFrame, unit_vectors: np.ndarray) -> Iterator[Contradiction]:
    """Every case has a label. Its own lesion and patient have no vote, and other lesions one."""
    kinds = cases["label"].map(lambda label: lineage(label)[0]).factorize()[0]
    names = cases["label"].groupby(kinds).first().tolist()
    groups = group_ids(cases[["lesion_id", "patient_id"]])
    lesions = lesion_codes(cases["lesion_id"], cases["patient_id"])
    lesions = np.where(lesions < 0, -1 - np.arange(len(cases)), lesions)
    # Of a diagnosis that is hardly in the archive, no neighbour could be expected.
    is_common = pd.Series(groups).groupby(kinds).nunique().to_numpy() > VOTERS
    nearest = _searchable(unit_vectors)
    with progress("Checking labels", len(cases)) as advance:
        for start in range(0, len(cases), _AT_ONCE):
            rows = np.arange(start, min(start + _AT_ONCE, len(cases)))
            distances, found = nearest.search(unit_vectors[rows], _FETCHED)
            repeats = np.tril(lesions[found][:, :, None] == lesions[found][:, None], -1).any(axis=2)
            votes = (groups[found] != groups[rows, None]) & ~repeats
            votes &= votes.cumsum(axis=1) <= VOTERS
            is_alone = ~(votes & (kinds[found] == kinds[rows, None])).any(axis=1)
            for place in np.flatnonzero(is_alone & is_common[kinds[rows]]):
                voters, own = found[place, votes[place]], names[kinds[rows[place]]]
                agree = kinds[voters] == np.bincount(kinds[voters], minlength=1).argmax()
                if agree.sum() >= _AGAINST and not any(
                    narrower_label(own, names[kind]) for kind in kinds[voters]
                ):
                    distance = distances[place, votes[place]][agree].mean() / 2
                    yield Contradiction(int(rows[place]), voters[agree].tolist(), float(distance))
            advance(len(rows))


def _searchable(unit_vectors: np.ndarray) -> Nearest:
    """Every image is a query, so codes pay for themselves sooner than they do in an index."""
    vectors, keys = Vectors([unit_vectors], unit_vectors.shape[1]), np.arange(len(unit_vectors))
    if len(vectors) <= exact_limit(vectors.width) // 4:
        return Nearest(vectors, keys)
    codes = Codes.train(vectors)
    for start in range(0, len(keys), _AT_ONCE):  # FAISS would transform them all in memory
        codes.add(unit_vectors[start : start + _AT_ONCE], keys[start : start + _AT_ONCE])
    return Nearest(vectors, keys, codes, tune(vectors, keys, codes))
