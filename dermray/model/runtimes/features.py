"""What every runtime gives for a view."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from dermray.model.views import View


class Features(NamedTuple):
    spatial: np.ndarray  # (positions, channels), row by row over a square grid
    embedding: np.ndarray  # (width,)


NO_SPATIAL = np.empty((0, 0), np.float32)  # they are a megabyte a view, so come only on request
Viewer = Callable[[Sequence[View]], list[Future[Features]]]
