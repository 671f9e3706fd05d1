"""The conventions of the ISIC leaderboard, which `evaluate` and `export` share."""

from collections.abc import Iterable, Sequence

import numpy as np

from dermray.model.novelty import UNFAMILIAR
from dermray.vocabulary.diagnoses import lineage

CLASSES = {
    2018: ("MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC"),
    2019: ("MEL", "NV", "BCC", "AK", "BKL", "DF", "VASC", "SCC", "UNK"),
}
UNKNOWN = "UNK"  # none of the other classes
WEIGHT_COLUMN = "score_weight"
UNSCORED_IMAGE = "ISIC_0035068"  # the official scorer gives it no weight, whatever the truth says

_FAMILIAR_CEILING = 0.01  # far below any top probability


def has_only_2018_classes(labels: Iterable[str]) -> bool:
    """A label that only says benign or malignant may stand beside them."""
    terms = {lineage(label)[0] for label in labels} - {"Benign", "Malignant"}
    return bool(terms) and terms <= {lineage(name)[0] for name in CLASSES[2018]}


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
