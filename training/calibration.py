"""What is fitted on the validation split: probabilities, and when to stop spending views."""

import numpy as np
from scipy.optimize import minimize

from dermray import metrics
from dermray.data.diagnoses import is_malignant
from dermray.model.head import activate
from dermray.model.spec import Calibration, ModelSpec, StoppingRule
from dermray.model.stopping import stop_early
from dermray.model.thresholds import tag_thresholds
from dermray.model.views import FULL_VIEWS
from dermray.training.examples import UNLABELLED, Examples
from dermray.training.recipe import Recipe

MIN_STOPPING_IMAGES = 200  # fewer cannot show that 99 answers in 100 stay the same
_MARGINS = np.geomspace(8, 0.5, 25).round(2).tolist()
# Stricter than the agreement gate, since the rule must hold on other images than these.
_SAME_ANSWERS = 0.994
_MALIGNANT_CALLS_KEPT = 0.99
_AUC_LOST = 0.0025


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


def fit_stopping(outputs: np.ndarray, labels: np.ndarray, spec: ModelSpec) -> StoppingRule | None:
    """The smallest margins that keep the answers, from outputs (images, all views, ...)."""
    if len(outputs) < MIN_STOPPING_IMAGES:
        return None
    # Changed answers are rare, so count them over every rotation of the later views' order.
    later = np.arange(1, FULL_VIEWS)
    outputs = np.concatenate([outputs[:, [0, *np.roll(later, shift)]] for shift in later])
    labels = np.tile(labels, len(later))
    classes, full = len(spec.classes), outputs.mean(axis=1)

    def early(rule: StoppingRule) -> np.ndarray:
        return stop_early(outputs, spec.model_copy(update={"stopping": rule}))[0]

    label_margin = tag_margin = None
    for margin in _MARGINS:
        answers = early(StoppingRule(label_margin=margin, tag_margin=0))
        if classes and not _labels_agree(answers[:, :classes], full[:, :classes], labels, spec):
            break
        label_margin = margin
    for margin in _MARGINS:
        answers = early(StoppingRule(label_margin=0, tag_margin=margin))
        if spec.tags and not _tags_agree(answers[:, classes:], full[:, classes:], spec):
            break
        tag_margin = margin
    if label_margin is None or tag_margin is None:
        return None
    return StoppingRule(label_margin=label_margin, tag_margin=tag_margin)


def _labels_agree(early: np.ndarray, full: np.ndarray, labels: np.ndarray, spec: ModelSpec) -> bool:
    same = early.argmax(axis=1) == full.argmax(axis=1)
    malignant = np.array([bool(is_malignant(name)) for name in spec.classes])[full.argmax(axis=1)]
    known = labels != UNLABELLED
    lost = metrics.mean_auc(labels[known], full[known]) - metrics.mean_auc(
        labels[known], early[known]
    )
    kept = same[malignant].sum() >= _MALIGNANT_CALLS_KEPT * malignant.sum()
    return bool(same.mean() >= _SAME_ANSWERS and kept and lost <= _AUC_LOST)


def _tags_agree(early: np.ndarray, full: np.ndarray, spec: ModelSpec) -> bool:
    assert spec.tag_threshold
    early, full = (values > tag_thresholds(values, spec.tag_threshold) for values in (early, full))
    return bool((early == full).all(axis=1).mean() >= _SAME_ANSWERS)
