"""Calibrating probabilities on the validation split, and the loss that picks the best epoch."""

import numpy as np
from scipy.optimize import minimize

from dermray import metrics
from dermray.model.head import activate
from dermray.model.spec import Calibration
from dermray.training.data.examples import UNLABELLED, Examples
from dermray.training.recipe import Recipe


def fit_calibration(
    logits: np.ndarray, labels: np.ndarray, class_counts: np.ndarray, prior: str
) -> tuple[Calibration, float]:
    """A temperature and one step along the log class frequencies, with the log loss they reach.

    `logits` is (images, views, classes). A bias for each class would fit the noise of rare ones.
    """
    weights = np.ones(len(labels))
    if prior == "uniform":
        weights = weights / np.bincount(labels)[labels]
    log_frequencies = np.log(class_counts + 1.0) - np.log(class_counts + 1.0).mean()

    def calibration(point: np.ndarray) -> Calibration:
        return Calibration(temperature=np.exp(point[0]), bias=(point[1] * log_frequencies).tolist())

    def log_loss(point: np.ndarray) -> float:
        mean = activate(logits, len(class_counts), calibration(point)).mean(axis=1)
        return -np.average(np.log(mean[np.arange(len(labels)), labels] + 1e-12), weights=weights)

    # The penalty keeps a small split that is classified perfectly from asking for certainty.
    best = minimize(lambda point: log_loss(point) + 2 * point @ point / len(labels), np.zeros(2)).x
    return calibration(best), float(log_loss(best))


def calibrate(
    logits: np.ndarray, rows: np.ndarray, examples: Examples, recipe: Recipe
) -> tuple[Calibration, float]:
    labels = examples.labels[rows]
    if not (labelled := labels != UNLABELLED).any():
        return Calibration(), 0.0
    counts = examples.class_counts(examples.rows("train"))
    return fit_calibration(
        logits[labelled, :, : len(counts)], labels[labelled], counts, recipe.prior
    )


def validate(
    logits: np.ndarray, rows: np.ndarray, examples: Examples, recipe: Recipe
) -> tuple[float, dict[str, float]]:
    """The loss, which picks the best epoch as it is steadier than BMCA, and figures to show."""
    calibration, loss = calibrate(logits, rows, examples, recipe)
    outputs = activate(logits, len(examples.classes), calibration).mean(axis=1)
    probabilities, confidences = np.split(outputs, [len(examples.classes)], axis=1)
    figures = {}
    if (labelled := examples.labels[rows] != UNLABELLED).any():
        labels = examples.labels[rows][labelled]
        figures["BMCA"] = float(metrics.bmca(labels, probabilities[labelled]))
        figures["AUC"] = float(metrics.mean_auc(labels, probabilities[labelled]))
    if (tagged := examples.tagged[rows]).any():
        truth, confidences = examples.tag_truth[rows][tagged], confidences[tagged]
        loss -= np.log(np.where(truth, confidences, 1 - confidences) + 1e-12).sum(axis=1).mean()
        figures["tag MAP"] = float(metrics.mean_average_precision(truth, confidences))
    return float(loss), figures
