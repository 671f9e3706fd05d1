import numpy as np
from scipy.special import softmax

from dermray import metrics
from dermray.model.spec import ModelSpec
from dermray.model.stopping import stop_early
from dermray.training.finishing.stopping import fit_stopping

SPEC = ModelSpec.model_construct(views=(), classes=("melanoma", "nevus", "dermatofibroma"))


def looks(images, view_noise, seed):
    """True classes, and ten views' probabilities of them, which are right on average."""
    random = np.random.default_rng(seed)
    truth = random.integers(3, size=images)
    evidence = 2.5 * (2.5 * np.eye(3)[truth] + random.normal(size=(images, 3)))
    return truth, softmax(evidence[:, None] + random.normal(0, view_noise, (images, 10, 3)), -1)


def fitted(images, view_noise):
    truth, outputs = looks(images, view_noise, seed=0)
    return fit_stopping(outputs, truth, SPEC)


def test_the_fitted_rule_saves_views_and_passes_the_gate_on_other_images():
    rule = fitted(500, 1)
    truth, outputs = looks(5000, 1, seed=1)
    early, spent = stop_early(outputs, SPEC.model_copy(update={"stopping": rule}))
    full = outputs.mean(axis=1)
    assert spent.mean() < 2.5
    assert (early.argmax(axis=1) == full.argmax(axis=1)).mean() >= 0.99
    assert metrics.mean_auc(truth, full) - metrics.mean_auc(truth, early) <= 0.003


def test_noisier_views_need_a_wider_margin():
    steady, noisy = (fitted(300, noise) for noise in (0.5, 1))
    assert noisy.label_margin > steady.label_margin


def test_too_few_images_fit_no_rule():
    assert fitted(199, 1) is None
