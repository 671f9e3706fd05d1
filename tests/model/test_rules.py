"""Tag thresholds, the stopping rule, novelty and split membership."""

import numpy as np
import pytest

from dermray.model.folder import open_model
from dermray.model.novelty import UNFAMILIAR, fit_novelty, with_fair_limit
from dermray.model.spec import StoppingRule
from dermray.model.stopping import is_settled
from dermray.model.thresholds import fit_frequency_threshold, fit_linear_threshold, tag_thresholds


def test_the_linear_threshold_follows_each_images_own_level():
    random = np.random.default_rng(0)
    truth = random.permuted(np.tile([True] * 2 + [False] * 4, (400, 1)), axis=1)
    confidences = random.uniform(0, 0.75, (400, 1)) + 0.2 * truth  # no fixed threshold can do this
    function = fit_linear_threshold(confidences, truth)
    assert np.array_equal(confidences > tag_thresholds(confidences, function), truth)


def test_frequency_thresholds_switch_tags_on_as_often_as_they_occur():
    confidences = np.random.default_rng(0).random((1000, 2)) * [1, 0.01]
    function = fit_frequency_threshold(confidences, np.array([0.6, 0.05]))
    switched_on = confidences > tag_thresholds(confidences, function)
    assert switched_on.mean(axis=0) == pytest.approx([0.6, 0.05], abs=0.002)


def test_a_narrow_lead_needs_more_views_than_a_wide_one(tiny_model):
    rule = StoppingRule(label_margin=1, tag_margin=0)
    changes = {"stopping": rule, "tags": (), "tag_threshold": None}
    spec = open_model(tiny_model).spec.model_copy(update=changes)
    # The lead is log 2 = 0.693; the rule asks 2.5 after one view, then sqrt(8 / 18) = 0.667.
    means = np.array([[0.6, 0.3, 0.1], [0.9, 0.05, 0.05], [0.45, 0.45, 0.1]])
    assert is_settled(means, 1, spec).tolist() == [False, True, False]
    assert not is_settled(np.array([0.85, 0.1, 0.05]), 1, spec)  # a lead of 2.14
    assert is_settled(means, 2, spec).tolist() == [True, True, False]
    assert is_settled(means, 10, spec).all()


def test_novelty_flags_a_direction_that_training_never_took():
    random = np.random.default_rng(0)
    train, validation, test = 1 + random.normal(size=(3, 1000, 12)) * ([0.3] * 6 + [0.01] * 6)
    novelty = with_fair_limit(fit_novelty(train, np.zeros(1000)), validation)
    assert 0.005 < (novelty(test) > UNFAMILIAR).mean() < 0.05
    assert (novelty(test + np.eye(12)[-1] * 0.3) > UNFAMILIAR).all()


def test_a_rare_and_varied_kind_of_image_is_no_less_familiar_than_a_common_one():
    random, rare = np.random.default_rng(0), np.arange(4000) % 20 == 0
    spreads, centres = np.where(rare, 0.2, 0.1)[:, None], 1 + rare[:, None] * np.eye(12)[0]
    train, validation, test = centres + spreads * random.normal(size=(3, 4000, 12))
    novelty = with_fair_limit(fit_novelty(train, rare), validation, rare)
    assert (novelty(test[rare]) > UNFAMILIAR).mean() < 0.05
    assert (novelty(test - 2 * np.eye(12)[-1]) > UNFAMILIAR).all()
