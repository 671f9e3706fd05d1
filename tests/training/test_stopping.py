import numpy as np
import pytest
from scipy.special import softmax

from dermray import metrics
from dermray.model.spec import ModelSpec
from dermray.model.stopping import stop_early
from dermray.training.stopping import expected_auc, fit_stopping

SPEC = ModelSpec.model_construct(classes=("melanoma", "nevus", "dermatofibroma"))
EVEN = np.ones(3)


def looks(images, view_noise, seed):
    """True classes, and ten views' probabilities of them, which are right on average."""
    random = np.random.default_rng(seed)
    truth = random.integers(3, size=images)
    evidence = 2.5 * (2.5 * np.eye(3)[truth] + random.normal(size=(images, 3)))
    return truth, softmax(evidence[:, None] + random.normal(0, view_noise, (images, 10, 3)), -1)


def test_the_expected_auc_of_certain_labels_is_the_auc():
    truth, outputs = looks(300, 3, seed=0)
    expected = metrics.mean_auc(truth, outputs[:, 0])
    assert expected_auc(np.eye(3)[truth], outputs[:, 0]) == pytest.approx(expected)


def test_the_fitted_rule_saves_views_and_passes_the_gate_on_other_images():
    rule = fit_stopping(looks(500, 1, seed=0)[1], SPEC, EVEN)
    truth, outputs = looks(5000, 1, seed=1)
    early, spent = stop_early(outputs, SPEC.model_copy(update={"stopping": rule}))
    full = outputs.mean(axis=1)
    assert spent.mean() < 2.5
    assert (early.argmax(axis=1) == full.argmax(axis=1)).mean() >= 0.99
    assert metrics.mean_auc(truth, full) - metrics.mean_auc(truth, early) <= 0.003


def test_noisier_views_need_a_wider_margin():
    steady, noisy = (fit_stopping(looks(300, noise, seed=0)[1], SPEC, EVEN) for noise in (0.5, 1))
    assert noisy.label_margin > steady.label_margin


def test_too_few_images_fit_no_rule():
    assert fit_stopping(looks(199, 1, seed=0)[1], SPEC, EVEN) is None
