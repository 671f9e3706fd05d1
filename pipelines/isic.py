"""The conventions of the ISIC leaderboard, which `evaluate` and `export` share."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from dermray.model.novelty import UNFAMILIAR
from dermray.vocabulary.diagnoses import lineage, map_to_classes

CLASSES = {
    2018: ("MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC"),
    2019: ("MEL", "NV", "BCC", "AK", "BKL", "DF", "VASC", "SCC", "UNK"),
}
MILK10K = (
    *("AKIEC", "BCC", "BEN_OTH", "BKL", "DF", "INF"),
    *("MAL_OTH", "MEL", "NV", "SCCKA", "VASC"),
)
UNKNOWN = "UNK"  # none of the other classes
WEIGHT_COLUMN = "score_weight"
UNSCORED_IMAGE = "ISIC_0035068"  # the official scorer gives it no weight, whatever the truth says

_FAMILIAR_CEILING = 0.01  # far below any top probability


def has_only_2018_classes(labels: Iterable[str]) -> bool:
    """A label that only says benign or malignant may stand beside them."""
    terms = {lineage(label)[0] for label in labels} - {"Benign", "Malignant"}
    return bool(terms) and terms <= {lineage(name)[0] for name in CLASSES[2018]}


def has_milk10k_classes(labels: Iterable[str]) -> bool:
    """Whether each label is one of its eleven, and some are beyond ISIC 2018's seven."""
    terms = {lineage(label)[0] for label in labels}
    of_2018, own = ({lineage(name)[0] for name in names} for names in (CLASSES[2018], MILK10K))
    return terms <= own and not terms <= of_2018


def milk10k_columns(classes: Sequence[str]) -> pd.Series:
    """The challenge's column for each of a model's classes, or NA where none covers it."""
    return map_to_classes(pd.Series(classes, dtype="str"), MILK10K)


def milk10k_scores(probabilities: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """A submission's eleven columns. A lesion without an answer has equal probabilities."""
    goes_to = milk10k_columns(classes).fillna("").to_numpy()[:, None] == np.array(MILK10K)
    scores = probabilities @ goes_to.astype(np.float32)
    return np.nan_to_num(scores, nan=1 / len(MILK10K)).clip(0, 1)


def joined_in_2018(classes: Sequence[str]) -> dict[str, list[str]]:
    """A model's `akiec` with its `scc`, if it has both. ISIC 2018 has one class for the two."""
    akiec = lineage("AKIEC")[0]
    parts = [name for name in classes if akiec in lineage(name)]
    return {name: parts for name in parts if lineage(name)[0] == akiec and len(parts) > 1}


def with_unknown(probabilities: np.ndarray, novelty: np.ndarray) -> np.ndarray:
    """Add a column for UNK. It rises with novelty, and wins just for unfamiliar images."""
    distance = np.nan_to_num(novelty / UNFAMILIAR)
    unknown = np.where(
        distance > 1, 1 - 0.5 / np.maximum(distance, 1), _FAMILIAR_CEILING * distance
    )
    return np.column_stack([probabilities * (1 - unknown[:, None]), unknown])
