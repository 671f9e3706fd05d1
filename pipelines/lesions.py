"""The rows of RESULTS gathered by lesion, for `evaluate`, `export` and `triage`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dermray.datasets.groups import id_codes
from dermray.model.lesions import photo_weights, weighted_means
from dermray.model.spec import ModelSpec
from dermray.pipelines import isic
from dermray.results import Results
from dermray.results.details import as_mask

type Per = Literal["image", "lesion"]


def number_lesions(photos: pd.DataFrame, scored: np.ndarray) -> np.ndarray:
    """Each photo's lesion, numbered from 0 in the order of their paths.

    Two patients' "lesion 1" are two lesions. A photo without a patient joins one only if no other
    patient has that id. A photo without a lesion id is a lesion of its own, with its copies.
    """
    lesion, patient = id_codes(photos["lesion_id"]), id_codes(photos["patient_id"])
    count, has_both = len(photos), (lesion >= 0) & (patient >= 0)
    lowest, highest = np.full(count, count), np.full(count, -1)
    np.minimum.at(lowest, lesion[has_both], patient[has_both])
    np.maximum.at(highest, lesion[has_both], patient[has_both])
    patient = np.where((lowest == highest)[lesion] & (lesion >= 0), highest[lesion], patient)
    # Files that could not be read may have equal bytes, such as none, whoever's they are.
    alone = photos["sha256"].where(scored & (lesion < 0)).factorize()[0]
    alone = np.where(alone < 0, count + np.arange(count), alone)
    keys = np.where(lesion < 0, -1 - alone, lesion * (count + 1) + patient + 1)
    by_path = pc.sort_indices(pa.array(photos["path"])).to_numpy()
    keys[by_path] = pd.factorize(keys[by_path])[0]
    return keys


@dataclass(frozen=True)
class Lesions:
    """Its arrays have an entry for each photo."""

    numbers: np.ndarray  # of their lesions
    weights: np.ndarray  # 0 for a photo that has no part in the answer
    order: np.ndarray  # the photos by lesion, and within each, the one that counts most first

    @classmethod
    def gather(cls, results: Results, photos: pd.DataFrame) -> Self:
        """`photos` has `path`, `_lesion`, `_chosen`, `_scored` and `_row`, its row of RESULTS."""
        numbers, chosen = photos["_lesion"].to_numpy(), photos["_chosen"].to_numpy()
        used = chosen & photos["_scored"].to_numpy()
        rows = photos["_row"].to_numpy()[used]
        stored = results.read(["photo_type", "problems", "unfamiliar"])
        clinical = as_mask(pc.equal(stored["photo_type"], "clinical"))
        weights = np.zeros(len(photos))
        weights[used] = photo_weights(numbers[used], clinical[rows], is_spoiled(stored)[rows])
        keys = {"lesion": numbers, "weight": -weights, "left": ~chosen, "path": photos["path"]}
        order = pc.sort_indices(pa.table(keys), [(name, "ascending") for name in keys])
        return cls(numbers, weights, order.to_numpy().astype(np.int64))

    def __len__(self) -> int:
        return int(self.numbers.max()) + 1

    def count(self, photos: np.ndarray | pd.Series) -> np.ndarray:
        """How many of each lesion's photos this mask holds."""
        return np.bincount(self.numbers[np.asarray(photos, bool)], minlength=len(self))

    def leading(self, among: np.ndarray | None = None) -> np.ndarray:
        """Each lesion's photo that counts most, or -1 where it has none `among` these."""
        order = self.order if among is None else self.order[among[self.order]]
        first = order[np.diff(self.numbers[order], prepend=-1) > 0]
        leading = np.full(len(self), -1)
        leading[self.numbers[first]] = first
        return leading

    def described(self, photos: pd.DataFrame) -> pd.DataFrame:
        """A row for each lesion: that of its leading photo, with blanks filled from the others."""
        leading = self.leading()
        columns = {}
        for name, cells in photos.items():
            known = cells.notna().to_numpy()
            rows = leading if known.all() or not known.any() else self.leading(known)
            columns[name] = cells.take(np.where(rows < 0, leading, rows)).reset_index(drop=True)
        return pd.DataFrame(columns, copy=False)

    def means(self, values: np.ndarray) -> np.ndarray:
        """From (photos, columns) to (lesions, columns). It is NaN where no photo was scored."""
        used = self.weights > 0
        return weighted_means(values[used], self.numbers[used], self.weights[used], len(self))


def is_spoiled(stored: pa.Table) -> np.ndarray:
    has_problems = pc.greater(pc.list_value_length(stored["problems"]), 0)
    return as_mask(has_problems) | as_mask(stored["unfamiliar"])


def read_matrix(results: Results, columns: Sequence[str]) -> np.ndarray:
    """Columns of numbers, as (rows, columns). Error rows are NaN."""
    matrix, start = np.empty((len(results), len(columns)), np.float32), 0
    for part in results.scan(columns) if columns else ():
        matrix[start : start + len(part)] = np.column_stack(part.columns)
        start += len(part)
    return matrix


def class_verdicts(spec: ModelSpec) -> dict[str, bool | None]:
    """Whether each class but UNK is malignant."""
    return {name: spec.is_malignant(name) for name in spec.classes if name != isic.UNKNOWN}


def malignancies(spec: ModelSpec, probabilities: np.ndarray) -> np.ndarray | None:
    """Summed here, as rows that 0.3.0 stored lack the column. None if a verdict is unknown."""
    verdicts = class_verdicts(spec)
    if not verdicts or None in verdicts.values():
        return None
    columns = [bool(verdicts.get(name)) for name in spec.classes]
    total = probabilities[:, columns].sum(axis=1, dtype=float)
    return np.where(np.isnan(probabilities[:, 0]), np.nan, np.minimum(total, 1))
