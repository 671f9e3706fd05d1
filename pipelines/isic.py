"""The conventions of the ISIC leaderboard, which `evaluate` and `export` share."""

import numpy as np

from dermray.model.novelty import UNFAMILIAR

CLASSES = {
    2018: ("MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC"),
    2019: ("MEL", "NV", "BCC", "AK", "BKL", "DF", "VASC", "SCC", "UNK"),
}
UNKNOWN = "UNK"  # none of the other classes
WEIGHT_COLUMN = "score_weight"
UNSCORED_IMAGE = "ISIC_0035068"  # the official scorer gives it no weight, whatever the truth says

_FAMILIAR_CEILING = 0.01  # far below any top probability


def with_unknown(probabilities: np.ndarray, novelty: np.ndarray) -> np.ndarray:
    """Add a column for UNK. It rises with novelty, and wins just for unfamiliar images."""
    distance = np.nan_to_num(novelty / UNFAMILIAR)
    unknown = np.where(
        distance > 1, 1 - 0.5 / np.maximum(distance, 1), _FAMILIAR_CEILING * distance
    )
    return np.column_stack([probabilities * (1 - unknown[:, None]), unknown])
