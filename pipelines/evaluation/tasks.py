"""Which figures each kind of task gives."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dermray.pipelines.evaluation import figures
from dermray.pipelines.evaluation.figures import Estimate, Task
from dermray.pipelines.evaluation.searches import search_figures
from dermray.pipelines.evaluation.thresholds import referral_figures

# The first that a sample has is the one whose cases `n` counts. A later figure replaces an earlier.
FIGURES: dict[str, Callable[[Any], tuple[dict[str, Estimate], object]]] = {
    "diagnosis": figures.diagnosis_figures,
    "tags": figures.tag_figures,
    "searches": search_figures,
    "malignancy": figures.malignancy_figures,
    "referrals": referral_figures,
    "milk10k": figures.milk10k_figures,
}


def tasks_of(**possible: object) -> dict[str, Task]:
    """The tasks among these, in the order of `FIGURES`."""
    return {kind: task for kind in FIGURES if isinstance(task := possible.get(kind), Task)}


def estimates_of(tasks: Mapping[str, Task]) -> tuple[dict[str, Estimate], dict[str, Any]]:
    """The figures that are defined, and each task's details."""
    estimates: dict[str, Estimate] = {}
    details = {}
    for kind, task in tasks.items():
        found, details[kind] = FIGURES[kind](task)
        estimates |= {key: each for key, each in found.items() if not np.isnan(each.values[0])}
    return estimates, details
