"""How much work follows the last step, cut down where a time budget cannot afford it all."""

from typing import NamedTuple

import numpy as np

from dermray.model.predictor import Views
from dermray.model.views import FULL_VIEWS
from dermray.training.data.examples import Examples
from dermray.training.finishing.stopping import MIN_STOPPING_IMAGES

_MOST_IMAGES = 1500
_FEWEST_TRAIN_IMAGES = 500
_TYPICAL_AUTO_VIEWS = 4
_STRETCH = 2  # of the affordable views, for the sake of the stopping rule


class Finishing(NamedTuple):
    train_images: int  # whose embeddings say what is familiar
    validation_images: int
    all_view_images: int  # those of them that get every view, and so fit the stopping rule
    test_views: Views
    views: int  # about how many in all, the last epoch's validation included


def plan_finishing(examples: Examples, affordable_views: float) -> Finishing:
    train, validation, test = (len(examples.rows(name)) for name in ("train", "validation", "test"))
    train, sampled = min(train, _MOST_IMAGES), min(validation, _MOST_IMAGES)
    test_views = _TYPICAL_AUTO_VIEWS if sampled >= MIN_STOPPING_IMAGES else FULL_VIEWS
    views = validation + train + FULL_VIEWS * sampled + test_views * test
    if views <= affordable_views:
        return Finishing(train, sampled, sampled, "auto", views)

    train, later = min(train, _FEWEST_TRAIN_IMAGES), FULL_VIEWS - 1
    views = validation + train + sampled + test
    # Even a short run fits the rule if it can, as every later use of the model gains by it.
    fits = views + later * MIN_STOPPING_IMAGES <= _STRETCH * affordable_views
    least = MIN_STOPPING_IMAGES if fits and sampled >= MIN_STOPPING_IMAGES else 0
    thorough = int(np.clip((affordable_views - views) / later, least, sampled))
    return Finishing(train, sampled, thorough, 1, views + later * thorough)
