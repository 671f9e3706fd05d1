import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

from dermray import metrics

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
quick = settings(derandomize=True, max_examples=15, deadline=None)
seeds = st.integers(0, 2**32)


def classified(seed, images=60, classes=6):
    random = np.random.default_rng(seed)
    truth = random.permutation(np.r_[:classes, random.geometric(0.4, images) % classes])
    scores = np.exp(random.normal(size=(len(truth), classes)) + np.eye(classes)[truth])
    return truth, scores / scores.sum(axis=1, keepdims=True)


def tagged(seed):
    """Scores have one decimal, so many are tied. Every image has a tag and lacks one."""
    random = np.random.default_rng(seed)
    truth = random.random((80, 5)) < 0.3
    truth = truth[truth.any(axis=1) & ~truth.all(axis=1)]
    return truth, (0.3 * truth + 0.7 * random.random(truth.shape)).round(1)


@quick
@given(seeds)
def test_class_figures_equal_scikit_learns(seed):
    truth, scores = classified(seed)
    assert metrics.bmca(truth, scores) == pytest.approx(
        sk.balanced_accuracy_score(truth, scores.argmax(axis=1))
    )
    assert metrics.top_k(truth, scores, 3) == sk.top_k_accuracy_score(truth, scores, k=3)
    assert metrics.mean_auc(truth, scores) == pytest.approx(
        sk.roc_auc_score(truth, scores, multi_class="ovr")
    )
    assert metrics.mean_average_precision(truth, scores) == pytest.approx(
        sk.label_ranking_average_precision_score(np.eye(6)[truth], scores)
    )


@quick
@given(seeds)
def test_tag_figures_equal_scikit_learns_where_scores_tie(seed):
    truth, scores = tagged(seed)
    assert metrics.mean_auc(truth, scores) == pytest.approx(sk.roc_auc_score(truth, scores))
    assert metrics.mean_average_precision(truth, scores) == pytest.approx(
        sk.label_ranking_average_precision_score(truth, scores)
    )
    assert metrics.macro_f(truth, scores > 0.5) == pytest.approx(
        sk.f1_score(truth, scores > 0.5, average="macro")
    )
    ranking = metrics.Ranking.of(truth[:, 0], scores[:, 0])
    assert ranking.average_precision() == pytest.approx(
        sk.average_precision_score(truth[:, 0], scores[:, 0])
    )
    false, true, _ = sk.roc_curve(truth[:, 0], scores[:, 0], drop_intermediate=False)
    assert ranking.specificity_at(0.95) == pytest.approx(1 - false[true >= 0.95].min())


def test_a_tie_for_the_top_class_is_wrong():
    assert metrics.bmca(np.array([0, 1]), np.array([[0.5, 0.5], [0.4, 0.6]])) == 0.5


def test_a_network_that_diverged_gets_no_credit():
    assert metrics.bmca(np.array([0, 1]), np.full((2, 2), np.nan)) == 0


def test_classes_absent_from_truth_are_left_out_of_means():
    truth = np.array([0, 0, 2])
    scores = np.array([[0.7, 0.2, 0.1], [0.3, 0.6, 0.1], [0.1, 0.1, 0.8]])
    np.testing.assert_array_equal(metrics.class_recalls(truth, scores), [0.5, np.nan, 1])
    assert metrics.bmca(truth, scores) == 0.75
    assert metrics.mean_auc(truth, scores) == 1
    assert metrics.macro_f(np.eye(3, dtype=bool)[truth], scores > 0.5) == pytest.approx(5 / 6)


def test_an_image_with_no_tag_does_not_raise_map():
    truth = np.array([[False, True], [False, False]])
    assert metrics.mean_average_precision(truth, np.array([[0.9, 0.1], [0.9, 0.1]])) == 0.5


def test_calibration_error_weighs_classes_alike_by_default():
    truth, scores = np.array([0, 0, 0, 1]), np.tile([0.75, 0.25], (4, 1))
    assert metrics.calibration_error(truth, scores, balanced=False) == 0
    assert metrics.calibration_error(truth, scores) == pytest.approx(0.25)
