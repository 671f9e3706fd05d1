"""How much work follows the last step, cut down where a time budget cannot afford it all."""

from typing import NamedTuple

import numpy as np

from dermray.model.predictor import Views
from dermray.model.views import FULL_VIEWS
from dermray.training.data.examples import Examples
from dermray.training.finishing.stopping import MIN_STOPPING_IMAGES

# Train images, validation images, and those of them that get every view.
_MOST_ON_CPU = 1000, 1500, 400
_MOST_ON_GPU = 6000, 3000, 3000
_FEWEST_TRAIN_IMAGES = 500
_TYPICAL_AUTO_VIEWS = 4
_STRETCH = 2  # of the affordable views, for the sake of the stopping rule


class Finishing(NamedTuple):
    train_images: int  # whose embeddings say what is familiar
    validation_images: int
    all_view_images: int  # those of them that get every view, and so fit the stopping rule
    test_views: Views
    views: int  # about how many in all, the last epoch's validation included


def plan_finishing(examples: Examples, affordable_views: float, gpu: bool = False) -> Finishing:
    train, validation, test = (len(examples.rows(name)) for name in ("train", "validation", "test"))
    most = _MOST_ON_GPU if gpu else _MOST_ON_CPU
    train, sampled, fully_viewed = map(min, (train, validation, validation), most)
    test_views = _TYPICAL_AUTO_VIEWS if sampled >= MIN_STOPPING_IMAGES else FULL_VIEWS
    later = FULL_VIEWS - 1
    views = validation + train + sampled + later * fully_viewed + test_views * test
    if views <= affordable_views:
        return Finishing(train, sampled, fully_viewed, "auto", views)

    train = min(train, _FEWEST_TRAIN_IMAGES)
    views = validation + train + sampled + test
    # Even a short run fits the rule if it can, as every later use of the model gains by it.
    fits = views + later * MIN_STOPPING_IMAGES <= _STRETCH * affordable_views
    least = MIN_STOPPING_IMAGES if fits and sampled >= MIN_STOPPING_IMAGES else 0
    fully_viewed = int(np.clip((affordable_views - views) / later, least, fully_viewed))
    return Finishing(train, sampled, fully_viewed, 1, views + later * fully_viewed)
