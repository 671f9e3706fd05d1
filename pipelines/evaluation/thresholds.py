"""A threshold on malignancy: choosing one that keeps its promise, and judging one."""

import math
from decimal import ROUND_FLOOR, Context

import numpy as np
import pandas as pd
from pydantic import BaseModel
from scipy.special import bdtrc, betaincinv

from dermray.console import counted
from dermray.metrics import ratio
from dermray.pipelines.evaluation.figures import Estimate, Figure, Task
from dermray.resampling import Resampler

_ROUNDED_DOWN = Context(prec=4, rounding=ROUND_FLOOR)  # so that the printed number is the threshold


class SafeThreshold(BaseModel, frozen=True):
    """The highest threshold that reaches `sensitivity` on new lesions, with this `confidence`."""

    value: float | None  # None where there are fewer `cancers` than `needed`
    sensitivity: float
    confidence: float
    cancers: int  # malignant lesions, however many photos each has
    needed: int
    specificity: Figure  # on the cases that it was chosen from
    referred: Figure

    def sentence(self) -> str:
        promise = f"{100 * self.sensitivity:g}% of cancers with {100 * self.confidence:g}%"
        cancers = counted(self.cancers, "malignant lesion")
        if self.value is None:
            return (
                f"No threshold can be given that catches {promise} confidence. That takes "
                f"{self.needed:,} malignant lesions, and this data has {self.cancers:,}. Add "
                "cases, or lower --sensitivity or --confidence."
            )
        return (
            f"A threshold of {self.value:g} on malignancy catches at least {promise} confidence, "
            f"among lesions like these. It rests on {cancers}. Here it refers "
            f"{self.referred:.0%} of the cases, at a specificity of {self.specificity:.3f}."
        )


def safe_threshold(cancers: np.ndarray, sensitivity: float, confidence: float) -> float | None:
    """From the scores of independent cancers. None where they are too few.

    The k-th lowest score misses too many new cancers only if fewer than k of these fell into
    the lowest (1 - sensitivity) of all, which is a binomial event whatever the scores are like.
    """
    chances = bdtrc(np.arange(len(cancers)), len(cancers), 1 - sensitivity)
    if not (k := np.count_nonzero(chances >= confidence)):
        return None
    return float(_ROUNDED_DOWN.create_decimal(repr(float(np.sort(cancers)[k - 1]))))


def suggest_threshold(
    task: Task, lesions: np.ndarray, sensitivity: float, confidence: float
) -> SafeThreshold:
    """A lesion with several rows counts once, by its lowest, so the promise covers each photo."""
    cancers = pd.Series(task.scores[task.truth]).groupby(lesions[task.truth]).min().to_numpy()
    value = safe_threshold(cancers, sensitivity, confidence)
    referred = task.scores >= (value or 0)
    return SafeThreshold(
        value=value,
        sensitivity=sensitivity,
        confidence=confidence,
        cancers=len(cancers),
        needed=math.ceil(math.log1p(-confidence) / math.log(sensitivity)),
        specificity=None if value is None else 1 - referred[~task.truth].mean(),
        referred=None if value is None else referred.mean(),
    )


def referral_figures(task: Task) -> tuple[dict[str, Estimate], None]:
    """`predicted` says which cases are referred. Baselines refer as many, at random."""
    assert task.predicted is not None
    malignant, referred = task.truth, task.predicted
    found = Resampler(task.groups, task.weights).outcomes(malignant, referred)
    everyone = found.positives + found.negatives
    share = ratio(found.true_positives + found.false_positives, everyone)
    prevalence = (found.positives / everyone)[0]
    rates = {
        "sensitivity": (found.sensitivity(), share[0], malignant),
        "specificity": (found.specificity(), 1 - share[0], ~malignant),
        "ppv": (found.precision(), prevalence, referred),
        "npv": (found.npv(), 1 - prevalence, ~referred),
        "referred": (share, share[0], np.ones(len(referred), bool)),
    }
    return {
        key: Estimate(values, baseline, int(among.sum()), _bounds(values, task.groups[among]))
        for key, (values, baseline, among) in rates.items()
        if among.any()
    }, None


def _bounds(rate: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """Clopper and Pearson's 95% interval, for as many independent cases as these are worth.

    Resamples alone would give no interval, or far too narrow a one, where few cancers are missed.
    """
    value, resamples = rate[0], rate[1:][~np.isnan(rate[1:])]
    variance = resamples.var() if len(resamples) else 0
    if variance > 1e-15:
        worth = min(value * (1 - value) / variance, len(groups))
    else:
        worth = len(pd.unique(groups))
    hits, misses = worth * value, worth * (1 - value)
    low = betaincinv(hits, misses + 1, 0.025) if hits else 0
    high = betaincinv(hits + 1, misses, 0.975) if misses else 1
    return float(low), float(high)
