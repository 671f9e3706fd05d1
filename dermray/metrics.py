"""Every figure, for training and evaluation alike.

`truth` is class indices of shape (images,), or a bool matrix of shape (images, tags). A tie counts
against the model, as on the ISIC leaderboard. A figure that is undefined, such as the recall of a
class with no image, is NaN and is left out of means.
"""

from dataclasses import dataclass

import numpy as np

CALIBRATION_BINS = 10
_CHUNK_ROWS = 65536


def bmca(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """Balanced multiclass accuracy: the mean recall over classes."""
    return float(defined_mean(class_recalls(truth, probabilities)))


def class_recalls(truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    right, classes = true_ranks(truth, probabilities) == 1, probabilities.shape[1]
    return ratio(np.bincount(truth, right, classes), np.bincount(truth, minlength=classes))


def top_k(truth: np.ndarray, probabilities: np.ndarray, k: int) -> float:
    return float(defined_mean(true_ranks(truth, probabilities) <= k))


def true_ranks(truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """The place of each image's true class, from 1. With a NaN it is the last."""
    own = np.take_along_axis(probabilities, truth[:, None], axis=1)
    return probabilities.shape[1] - (probabilities < own).sum(axis=1)


def mean_auc(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """The mean over classes or tags of the area under the one-against-the-rest ROC curve."""
    columns = zip(_as_matrix(truth, probabilities).T, probabilities.T, strict=True)
    return float(defined_mean(np.array([Ranking.of(*column).auc() for column in columns])))


def mean_average_precision(truth: np.ndarray, scores: np.ndarray) -> float:
    """MAP over images, not over classes. Images with no tag are left out."""
    return float(defined_mean(average_precisions(truth, scores)))


def average_precisions(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """For each image, the mean precision of its ranked labels down to each true one."""
    if truth.ndim == 1:
        return 1 / true_ranks(truth, scores)
    images, labels = np.nonzero(truth)
    precisions = np.empty(len(images))
    for start in range(0, len(images), _CHUNK_ROWS):
        chunk = slice(start, start + _CHUNK_ROWS)
        rows = images[chunk]
        above = ~(scores[rows] < scores[rows, labels[chunk]][:, None])
        precisions[chunk] = np.logical_and(above, truth[rows]).sum(axis=1) / above.sum(axis=1)
    return ratio(np.bincount(images, precisions, len(truth)), truth.sum(axis=1))


def macro_f(truth_matrix: np.ndarray, predicted_matrix: np.ndarray) -> float:
    """The mean over tags of 2PR / (P + R)."""
    cells = Outcomes.cells(truth_matrix, predicted_matrix)
    counts = np.array([np.bincount(column, minlength=4) for column in cells.T])
    return float(defined_mean(Outcomes(*counts.T).f()))


def calibration_error(truth: np.ndarray, probabilities: np.ndarray, balanced: bool = True) -> float:
    """The mean gap between the top class's probability and how often that class is right.

    Models are calibrated for equally likely classes, so `balanced` weighs classes alike.
    """
    shares, confidences, accuracies = reliability(truth, probabilities, balanced)
    return float(shares @ np.abs(confidences - accuracies))


def reliability(
    truth: np.ndarray, probabilities: np.ndarray, balanced: bool = True
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The share of images, mean confidence and accuracy in each tenth of confidence that occurs."""
    weights = 1 / np.bincount(truth)[truth] if balanced else np.ones(len(truth))
    confidence = np.nan_to_num(probabilities.max(axis=1).astype(np.float64))
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    right = true_ranks(truth, probabilities) == 1
    sums = np.array([np.bincount(bins, weights * value) for value in (1, confidence, right)])
    mass, confidences, accuracies = sums[:, sums[0] > 0]
    return mass / mass.sum(), confidences / mass, accuracies / mass


@dataclass(frozen=True)
class Outcomes:
    """The counts of a yes-or-no decision. They may be arrays, such as one for each resample."""

    true_negatives: np.ndarray
    false_positives: np.ndarray
    false_negatives: np.ndarray
    true_positives: np.ndarray

    @staticmethod
    def cells(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Which of the four counts each decision adds to."""
        return 2 * truth.astype(np.uint8) + predicted.astype(np.uint8)

    @property
    def positives(self) -> np.ndarray:
        return self.true_positives + self.false_negatives

    @property
    def negatives(self) -> np.ndarray:
        return self.true_negatives + self.false_positives

    def accuracy(self) -> np.ndarray:
        return ratio(self.true_positives + self.true_negatives, self.positives + self.negatives)

    def sensitivity(self) -> np.ndarray:
        return ratio(self.true_positives, self.positives)

    def specificity(self) -> np.ndarray:
        return ratio(self.true_negatives, self.negatives)

    def precision(self) -> np.ndarray:
        return ratio(self.true_positives, self.true_positives + self.false_positives)

    def npv(self) -> np.ndarray:
        return ratio(self.true_negatives, self.true_negatives + self.false_negatives)

    def f(self) -> np.ndarray:
        both = self.positives + self.true_positives + self.false_positives
        return ratio(2 * self.true_positives, np.where(self.positives > 0, both, 0))


@dataclass(frozen=True)
class Ranking:
    """How many positives and negatives lie at each level of a score, from the highest down.

    Levels are the last axis. Any before it, such as resamples, carry over to the figures.
    """

    positives: np.ndarray
    negatives: np.ndarray

    @classmethod
    def of(cls, positive: np.ndarray, scores: np.ndarray) -> "Ranking":
        levels = cls.levels(positive, scores)
        return cls(np.bincount(levels, positive, 1), np.bincount(levels, ~positive, 1))

    @staticmethod
    def levels(positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Each image's level. Negatives with no positive between them share one."""
        cuts = np.unique(scores[positive])
        below = cuts.searchsorted(scores)
        return 2 * (len(cuts) - below) - (np.append(cuts, np.inf)[below] == scores)

    def roc(self) -> tuple[np.ndarray, np.ndarray]:
        """The false and true positive rates, from (0, 0) to (1, 1)."""
        counts = np.stack([self.negatives, self.positives])
        reached = np.insert(counts.cumsum(axis=-1), 0, 0, axis=-1)
        false, true = ratio(reached, reached[..., -1:])
        return false, true

    def auc(self) -> np.ndarray:
        beaten_by = self.positives.cumsum(axis=-1) - self.positives / 2
        pairs = self.positives.sum(axis=-1) * self.negatives.sum(axis=-1)
        return ratio(np.vecdot(self.negatives, beaten_by), pairs)

    def average_precision(self) -> np.ndarray:
        """Undefined without negatives, where any ranking would get 1."""
        found, false = self.positives.cumsum(axis=-1), self.negatives.cumsum(axis=-1)
        precision = found / np.maximum(found + false, 1e-30)
        return ratio(np.vecdot(self.positives, precision), found[..., -1] * (false[..., -1] > 0))

    def specificity_at(self, sensitivity: float) -> np.ndarray:
        """At the highest threshold that reaches this sensitivity."""
        false, true = self.roc()
        first = (true >= sensitivity).argmax(axis=-1, keepdims=True)
        return np.where(first > 0, 1 - np.take_along_axis(false, first, axis=-1), np.nan)[..., 0]

    def auc_above(self, sensitivity: float) -> float:
        """The leaderboard's partial AUC: all that lies right of where this sensitivity is met."""
        false, true = self.roc()
        if np.isnan(false[0] + true[0]):
            return np.nan
        first = true.searchsorted(sensitivity)
        start = np.interp(sensitivity, true[first - 1 : first + 1], false[first - 1 : first + 1])
        return float(np.trapezoid(np.r_[sensitivity, true[first:]], np.r_[start, false[first:]]))


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, np.nan)


def defined_mean(values: np.ndarray) -> np.ndarray:
    """The mean along the last axis of all that is not NaN."""
    return ratio(np.nansum(values, axis=-1), (~np.isnan(values)).sum(axis=-1))


def _as_matrix(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    return truth.astype(bool) if truth.ndim == 2 else truth[:, None] == np.arange(scores.shape[1])
