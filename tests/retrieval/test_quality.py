import numpy as np
import pandas as pd
import pytest

from dermray import build_index, open_index
from dermray.pipelines.evaluation.searches import Searches, search_figures
from dermray.retrieval.quality import measure_quality
from tests.retrieval.archive import Archive
from tests.retrieval.test_index import on_circle


@pytest.fixture
def index(tmp_path):
    names = list("abcde")
    archive = Archive(tmp_path, width=2).score(names, on_circle(0, 10, 20, 90, 100))
    tables = archive.tables(
        names,
        label=["nv", "nv", "nv", "mel", None],
        tags=["scale", "scale;crust", "papule", "ulcer", None],
        lesion_id=names,
    )
    build_index(archive.results, tmp_path / "index", tables)
    return open_index(tmp_path / "index")


def figures(quality, index):
    """As `evaluate` gives them, for queries that are unrelated and weigh the same."""
    rows = np.arange(len(quality.truth))
    task = Searches(
        *(rows, rows, np.ones(len(rows)), quality.classes),
        *(quality.truth, quality.precisions, quality.votes),
        tag_hits=quality.tag_hits,
        chance_precisions=quality.chance_precisions,
        chance_tag_hits=quality.chance_tag_hits,
        index=index,
        examples=[],
    )
    return {name: estimate.values[0] for name, estimate in search_figures(task)[0].items()}


def test_figures_equal_those_worked_by_hand(index):
    queries = pd.DataFrame(
        {
            "label": ["NV", "NV", "NV", "MEL", None],
            "tags": [["Crust"], None, [], ["ulcer", "scale"], None],
            "lesion_id": [None, "a", None, None, None],
        }
    )
    # Their two nearest: a b, b c, d c, d e, a b.
    quality = measure_quality(index, on_circle(1, 1, 56, 91, 1), queries, 2, examples=2)
    np.testing.assert_array_equal(quality.precisions, [1, 1, 0.5, 0.5, np.nan])
    assert figures(quality, index) == pytest.approx(
        {
            "precision_at_5": 0.75,
            "balanced_precision_at_5": (5 / 6 + 1 / 2) / 2,
            "vote_bmca": (2 / 3 + 1) / 2,
            "tag_hit_rate": 0.5,
        }
    )
    np.testing.assert_allclose(quality.chance_precisions, [0.6, 0.6, 0.6, 0.2, np.nan])
    np.testing.assert_allclose(quality.chance_tag_hits, [0.2, np.nan, np.nan, 0.6, np.nan])
    assert {e.query: e.hits for e in quality.examples} == {0: [False, True], 3: [True, False]}


def test_a_figure_without_truth_is_undefined(index):
    quality = measure_quality(index, on_circle(1), pd.DataFrame({"tags": [["scale"]]}), 2)
    found = figures(quality, index)
    assert found.pop("tag_hit_rate") == 1
    assert np.isnan(list(found.values())).all()
