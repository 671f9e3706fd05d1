import numpy as np
import pytest
from scipy import stats

from dermray.resampling import Resampler, interval, recentred


def lesions(random, count, photos):
    """Scores whose true AUC is known, and which are the same for all photos of a lesion."""
    positive = random.random(count) < 0.3
    scores = random.normal(size=count) + 1.5 * positive
    return (np.repeat(values, photos) for values in (np.arange(count), positive, scores))


def auc_interval(groups, positive, scores):
    exact, resampled = Resampler(groups, np.ones(len(groups))).rankings(positive, scores)
    return interval(recentred(exact.auc(), resampled.auc()))


def test_intervals_cover_the_true_auc_95_times_in_100():
    random, truth = np.random.default_rng(0), stats.norm.cdf(1.5 / np.sqrt(2))
    found = np.array([auc_interval(*lesions(random, 120, 3)) for _ in range(200)])
    assert 0.90 <= ((found[:, 0] <= truth) & (truth <= found[:, 1])).mean() <= 0.98


def test_pooled_groups_and_merged_levels_give_delongs_interval():
    groups, positive, scores = lesions(np.random.default_rng(0), 30_000, 1)
    ill, well = np.sort(scores[positive]), np.sort(scores[~positive])
    placements = well.searchsorted(ill) / len(well), ill.searchsorted(well) / len(ill)
    error = np.sqrt(sum(values.var() / len(values) for values in placements))
    low, high = auc_interval(groups, positive, scores)
    assert (low + high) / 2 == pytest.approx(placements[0].mean(), abs=error / 4)
    assert high - low == pytest.approx(2 * 1.96 * error, rel=0.1)


@pytest.mark.parametrize("values", [[0.0, 1.0] * 4, [1.0] * 50], ids=["too few", "all right"])
def test_there_is_no_interval_where_it_would_claim_certainty(values):
    resampler = Resampler(np.arange(len(values)), np.ones(len(values)))
    assert interval(resampler.mean(np.array(values))) is None
