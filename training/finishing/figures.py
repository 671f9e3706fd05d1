"""A model's figures on its test split, from the rows that scoring gave."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dermray import metrics
from dermray.resampling import Resampler, interval, recentred
from dermray.training.data.examples import UNLABELLED, Examples
from dermray.training.recipe import Recipe
from dermray.vocabulary.diagnoses import map_to_classes


class GroupFigures(NamedTuple):
    """Each figure is text, with its interval and the number of images that it counts."""

    group: str
    bmca: str
    malignancy_auc: str
    unfamiliar: str


def held_out_figures(
    scored: pa.Table, rows: np.ndarray, examples: Examples, recipe: Recipe
) -> dict[str, float]:
    """Figures from the RESULTS rows of these examples, less any that a parent model had seen."""
    usable = usable_rows(scored)

    figures = {}
    if (labelled := usable & (examples.labels[rows] != UNLABELLED)).any():
        labels = examples.labels[rows][labelled]
        probabilities = _probabilities(scored, rows, examples)[labelled]
        figures["BMCA"] = metrics.bmca(labels, probabilities)
        figures["mean AUC"] = metrics.mean_auc(labels, probabilities)
        figures["top-1"] = metrics.top_k(labels, probabilities, 1)
        figures["calibration error"] = metrics.calibration_error(
            labels, probabilities, balanced=recipe.prior == "uniform"
        )
    if (tagged := usable & examples.tagged[rows]).any():
        truth = examples.tag_truth[rows][tagged]
        switched_on = scored["tags"].filter(pa.array(tagged)).to_pylist()
        predicted = np.array([[tag in names for tag in examples.tags] for names in switched_on])
        by_frequency = np.broadcast_to(examples.tag_frequencies(), truth.shape)
        confidences = np.column_stack([np.array(scored[f"tag_{tag}"]) for tag in examples.tags])
        figures["tag MAP"] = metrics.mean_average_precision(truth, confidences[tagged])
        figures["tag MAP by frequency alone"] = metrics.mean_average_precision(truth, by_frequency)
        figures["tag macro F"] = metrics.macro_f(truth, predicted)
    return figures


def figures_line(figures: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.3f}" for name, value in figures.items())


def group_figures(scored: pa.Table, rows: np.ndarray, examples: Examples) -> Iterator[GroupFigures]:
    """By collection, photo type and skin tone, where the test split has more than one of each."""
    if not examples.classes:
        return
    usable = usable_rows(scored)
    scored, rows = scored.filter(pa.array(usable)), rows[usable]
    labels, malignant = examples.labels[rows], examples.malignant[rows]
    called = _probabilities(scored, rows, examples).argmax(axis=1)
    malignancy, unfamiliar = (np.array(scored[n], float) for n in ("malignancy", "unfamiliar"))

    def resampler(chosen: np.ndarray) -> Resampler:
        return Resampler(examples.groups[rows][chosen], np.ones(chosen.sum()))

    def bmca(chosen: np.ndarray) -> str:
        if len(np.unique(truth := labels[chosen])) < 2:
            return ""
        hits, counts = (
            resampler(chosen).totals(truth, len(examples.classes), values)
            for values in (called[chosen] == truth, np.ones(len(truth)))
        )
        return _stated(metrics.defined_mean(metrics.ratio(hits, counts)), len(truth))

    def auc(chosen: np.ndarray) -> str:
        if len(np.unique(truth := malignant[chosen] == 1)) < 2:
            return ""
        exact, resampled = resampler(chosen).rankings(truth, malignancy[chosen])
        return _stated(recentred(exact.auc(), resampled.auc()), len(truth))

    for name, chosen in _groups(rows, examples):
        yield GroupFigures(
            name,
            bmca(chosen & (labels != UNLABELLED)),
            auc(chosen & ~np.isnan(malignant + malignancy)),
            _stated(resampler(chosen).mean(unfamiliar[chosen]), chosen.sum()),
        )


def _groups(rows: np.ndarray, examples: Examples) -> Iterator[tuple[str, np.ndarray]]:
    columns = examples.collections, examples.photo_types, examples.skin_tones
    collections, types, tones = (column[rows] for column in columns)
    if len(np.unique(collections)) > 1:
        for name, kind in sorted(set(zip(collections, types, strict=True))):
            title = ", ".join(filter(None, [name or "no collection", kind]))
            yield title, (collections == name) & (types == kind)
    for noun, values in [("photo type", types), ("skin tone", tones)]:
        if len(names := np.unique(values)) > 1:
            yield from ((f"{noun} {name or 'unknown'}", values == name) for name in names)


def usable_rows(scored: pa.Table) -> np.ndarray:
    return (np.array(scored["split"]) == "test") & (np.array(scored["status"]) == "ok")


def _probabilities(scored: pa.Table, rows: np.ndarray, examples: Examples) -> np.ndarray:
    """A class that a collection files under a broader one counts as that one there."""
    classes = pd.Index(examples.classes)
    probabilities = np.column_stack([np.array(scored[f"prob_{name}"], float) for name in classes])
    for collection in np.unique(examples.collections[rows]):
        own = examples.collections == collection
        used = classes[examples.class_counts(np.flatnonzero(own)) > 0]
        targets = map_to_classes(classes.to_series(), list(used)).fillna(classes.to_series())
        probabilities[own[rows]] @= np.eye(len(classes))[classes.get_indexer(targets)]
    return probabilities


def _stated(figure: np.ndarray, count: int) -> str:
    span = " ({:.2f} to {:.2f})".format(*limits) if (limits := interval(figure)) else ""
    return f"{figure[0]:.3f}{span} of {count:,}"
