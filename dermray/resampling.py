"""A bootstrap over patients or lesions whose cost hardly grows with the number of images.

Every figure is a function of a few sums. Those are taken once for each group, and a resample is
then a row of one matrix product. Arrays here have the real data in row 0 and resamples after it.
"""

from functools import lru_cache

import numpy as np
import pandas as pd

from dermray.metrics import Outcomes, Ranking

RESAMPLES = 1000
MIN_GROUPS = 10  # a bootstrap over fewer is far too narrow
_MAX_BLOCKS = 1000
_MAX_LEVELS = 256

Interval = tuple[float, float]


class Resampler:
    def __init__(self, groups: np.ndarray, weights: np.ndarray) -> None:
        codes, distinct = pd.factorize(groups, sort=True)
        self._weights = weights
        # Groups pooled at random are still independent, so the pools can be drawn in their place.
        self._count = min(len(distinct), _MAX_BLOCKS)
        self._blocks = (np.random.default_rng(0).permutation(len(distinct)) % self._count)[codes]
        self._draws = _draws(self._count)

    def totals(self, cells: np.ndarray, size: int, values: np.ndarray | float = 1.0) -> np.ndarray:
        """The sum of the images' values in each of `size` cells: (1 + resamples, size)."""
        sums = np.bincount(self._blocks * size + cells, self._weights * values, self._count * size)
        return self._draws @ sums.reshape(self._count, size)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Of the images whose value is not NaN."""
        unknown = np.isnan(values).astype(int)
        total = self.totals(unknown, 2, np.nan_to_num(values))[:, 0]
        with np.errstate(invalid="ignore"):
            return total / self.totals(unknown, 2)[:, 0]

    def outcomes(self, truth: np.ndarray, predicted: np.ndarray) -> Outcomes:
        return Outcomes(*self.totals(Outcomes.cells(truth, predicted), 4).T)

    def rankings(self, positive: np.ndarray, scores: np.ndarray) -> tuple[Ranking, Ranking]:
        """The exact ranking, and its resamples, in which neighbouring levels may be merged."""
        levels = Ranking.levels(positive, scores)
        exact = Ranking(*(np.bincount(levels, self._weights * on) for on in (positive, ~positive)))
        if len(exact.positives) > _MAX_LEVELS:  # cut the ROC curve into pieces of equal length
            curve_length = np.nan_to_num(exact.roc()).sum(axis=0)[:-1] / 2
            levels = (curve_length * _MAX_LEVELS).astype(int)[levels]
        size = levels.max() + 1
        totals = self.totals(levels + size * positive, 2 * size)
        return exact, Ranking(totals[:, size:], totals[:, :size])


@lru_cache(maxsize=4)
def _draws(count: int) -> np.ndarray:
    """How often each block is drawn. The seed is fixed, so that intervals repeat."""
    resamples = RESAMPLES if count >= MIN_GROUPS else 0
    drawn = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), resamples)
    return np.vstack([np.ones(count), drawn])


def recentred(exact: np.ndarray, resampled: np.ndarray) -> np.ndarray:
    """A figure of merged levels, moved by the little that the merging changed it."""
    return np.append(exact, np.clip(resampled[1:] + (exact - resampled[0]), 0, 1))


def interval(figure: np.ndarray) -> Interval | None:
    """The middle 95% of the resamples. None where they all agree, as that proves nothing."""
    resamples = figure[1:][~np.isnan(figure[1:])]
    if not len(resamples):
        return None
    low, high = np.quantile(resamples, [0.025, 0.975])
    return (float(low), float(high)) if high - low > 1e-12 else None
