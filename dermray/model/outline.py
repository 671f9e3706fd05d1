"""The lesion's border, from a linear layer on each patch's features.

The layer says, for each of a patch's 4 x 4 cells, whether it lies on the lesion.
"""

import math
from typing import NamedTuple

import contourpy
import numpy as np

from dermray.model.head import linear
from dermray.model.views import View

CELLS = 4  # along a patch's side
_MAX_CORNERS = 64
_CUT_SHARE = 0.1  # of a crop's edge; a lesion that covers less of it goes hardly any further


class Outline(NamedTuple):
    corners: list[tuple[float, float]]  # x and y, in shares of the photo's width and height
    area: float  # the share of the photo inside


def lesion_logits(layer: np.ndarray, spatial: np.ndarray) -> np.ndarray:
    """From one view's features (positions, channels), a square map that is positive on lesion."""
    side = math.isqrt(len(spatial))
    # Row by row, the products are too small to wake BLAS's threads.
    cells = linear(layer, spatial.reshape(side, side, -1)).reshape(side, side, CELLS, CELLS)
    return cells.transpose(0, 2, 1, 3).reshape(side * CELLS, -1)


def may_go_on(logits: np.ndarray, size: tuple[int, int]) -> bool:
    """Whether the lesion may lie beyond the centre view, whose map this is."""
    width, height = size
    if width == height:
        return False
    lesion = logits > 0 if height > width else logits.T > 0
    return bool(not lesion.any() or lesion[[0, -1]].mean(axis=1).max() > _CUT_SHARE)


def trace(logits: np.ndarray, view: View, size: tuple[int, int]) -> Outline:
    """The largest region of a view's map, as a polygon in the photo. It has no corner if empty."""
    # A frame closes every line. It mirrors the cells next to it, so lines cross on the view's edge.
    framed = -np.abs(np.pad(logits, 1, mode="edge")) - 1e-6
    framed[1:-1, 1:-1] = logits
    lines = map(np.asarray, contourpy.contour_generator(z=framed).lines(0))
    if (largest := max(lines, key=_area, default=None)) is None:
        return Outline([], 0.0)
    kept = largest[: -1 : math.ceil((len(largest) - 1) / _MAX_CORNERS)]
    in_view = np.column_stack([(kept - 0.5) / len(logits), np.ones(len(kept))])
    corners = ((in_view @ view.matrix(size)[:2].T) / size).clip(0, 1).round(4)
    return Outline([(x, y) for x, y in corners.tolist()], _area(corners))


def _area(corners: np.ndarray) -> float:
    x, y = corners.T
    return float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)
