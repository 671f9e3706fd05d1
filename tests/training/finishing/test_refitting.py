from types import SimpleNamespace

import numpy as np
import pytest

from dermray import metrics
from dermray.model.head import Head
from dermray.training.finishing.refitting import Embedded, refit_head
from dermray.training.recipe import Recipe

LABELS = np.random.default_rng(0).choice(2, 3000, p=[0.9, 0.1])
EXAMPLES = SimpleNamespace(
    classes=("common", "rare"),
    labels=LABELS,
    candidates=np.eye(2, dtype=bool)[LABELS],
    collections=np.full(3000, ""),
    tagged=np.zeros(3000, bool),
    tag_truth=np.zeros((3000, 0), bool),
    rows=lambda split: np.arange(1000),
    class_counts=lambda rows: np.bincount(LABELS[rows]),
)
BEST_BMCA = 0.841  # of two unit normals whose means are 2 apart


def refitted(image_weight):
    embeddings = np.random.default_rng(1).normal(5, size=(3000, 1, 4)).astype(np.float32)
    embeddings[:, 0, 0] += 2 * LABELS
    train, validation, test = (
        Embedded(rows, embeddings[rows], np.zeros((1000, 1, 1)))
        for rows in np.split(np.arange(3000), 3)
    )
    weight, nothing = np.array([[0, 0, 0, 0], image_weight], np.float32), np.zeros((2, 1))
    head = Head(weight, nothing[:1], nothing[0], nothing, np.array([0, -6 * image_weight[0]]))
    return head, refit_head(head, train, validation, EXAMPLES, Recipe()), test


def test_an_unsettled_head_is_brought_near_the_best_for_equally_likely_classes():
    _, head, test = refitted([0, 0, 0, 0])
    bmca = metrics.bmca(LABELS[test.rows], test.logits(head)[:, 0])
    assert bmca == pytest.approx(BEST_BMCA, abs=0.04)


def test_a_head_that_is_right_already_is_left_alone():
    before, after, _ = refitted([2, 0, 0, 0])
    assert after is before
