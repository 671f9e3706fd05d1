"""Views: the crops, turns and flips of a photo that a network looks at.

A view is an affine map, stated without pixels so that it means the same at any resolution.
Training, inference and heat maps all go through this one description.
"""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

MAX_VIEWS = 64
FULL_VIEWS = 10  # the paper's count, against which fewer views are judged
LONG_SIDE = 1024  # the paper's working size
WHOLE_PHOTO = 1e5  # a scale that takes in any photo
_SMALLEST_TEST_SCALE = 0.75
_ORIENTATIONS = [(0, 0), (180, 0), (90, 1), (270, 1), (90, 0), (270, 0), (0, 1), (180, 1)]

_QUARTER_TURNS = {
    90.0: Image.Transpose.ROTATE_90,
    180.0: Image.Transpose.ROTATE_180,
    270.0: Image.Transpose.ROTATE_270,
}


class View(NamedTuple):
    """Crop a square, turn it, then mirror it. The defaults give the plain centre view.

    Above a scale of 1 the crop grows only along the long side, and is squeezed into a square.
    """

    scale: float = 1.0  # the square's side over the photo's short side
    shift_x: float = 0.0  # -1 touches the left edge, 1 the right
    shift_y: float = 0.0  # -1 touches the top, 1 the bottom
    angle: float = 0.0  # degrees, anticlockwise
    flip: bool = False

    def box(self, size: tuple[int, int]) -> tuple[float, float, float, float]:
        """Left, top, right and bottom of the crop, before turning, in a photo of this size."""
        width, height = size
        across, down = (min(self.scale * min(size), side) for side in size)
        left = (width - across) * (1 + self.shift_x) / 2
        top = (height - down) * (1 + self.shift_y) / 2
        return left, top, min(left + across, width), min(top + down, height)

    def matrix(self, size: tuple[int, int]) -> np.ndarray:
        """The 3 x 3 map from (x, y, 1) in the view's unit square to the photo's pixels."""
        left, top, right, bottom = self.box(size)
        cos, sin = math.cos(math.radians(self.angle)), math.sin(math.radians(self.angle))
        mirror = -1 if self.flip else 1
        turn = np.array([[cos * mirror, -sin], [sin * mirror, cos]])
        linear = np.diag([right - left, bottom - top]) @ turn
        offset = np.array([left + right, top + bottom]) / 2 - linear @ [0.5, 0.5]
        return np.vstack([np.column_stack([linear, offset]), [0, 0, 1]])


def standard_views(
    turns: bool = True, flips: bool = True, min_scale: float = 0, whole: bool = False
) -> tuple[View, ...]:
    """The fixed test sequence. Any prefix of it spreads evenly over crops and orientations.

    The arguments keep it to the kinds of view that a network was trained on. With `whole`, the
    second view shows the whole photo, as an outline may need.
    """
    orientations = [(a, f) for a, f in _ORIENTATIONS if (turns or not a) and (flips or not f)]
    views, min_scale = [View()], max(min_scale, _SMALLEST_TEST_SCALE)
    for index in range(1, MAX_VIEWS):
        angle, flip = orientations[index % len(orientations)]
        views.append(
            View(
                scale=round(1 - (1 - min_scale) * _halton(index, 3), 3),
                shift_x=round(math.cos(math.pi * _halton(index + 1, 2)), 3),
                shift_y=round(math.cos(math.pi * _halton(index + 1, 5)), 3),
                angle=float(angle),
                flip=bool(flip),
            )
        )
    if whole:
        views[1] = View(WHOLE_PHOTO, angle=views[1].angle, flip=views[1].flip)
    return tuple(views)


def _halton(index: int, base: int) -> float:
    return (index % base + _halton(index // base, base)) / base if index else 0.0


def decoding_side(pixels: int) -> int:
    """The short side worth decoding for views of this size.

    Twice the view keeps the decoder's own scaling out of the result, and the paper's 1,024 pixels
    (at 4:3) are the most that it ever uses.
    """
    return max(pixels, min(2 * pixels, LONG_SIDE * 3 // 4))


def render(photo: Image.Image, view: View, pixels: int) -> Image.Image:
    """The view as a square picture. The paper's resize is folded into this one resampling."""
    if view.angle % 90:
        return _render_oblique(photo, view, pixels)
    square = photo.resize((pixels, pixels), Image.Resampling.BICUBIC, box=view.box(photo.size))
    if view.angle % 360:
        square = square.transpose(_QUARTER_TURNS[view.angle % 360])
    return square.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if view.flip else square


def _render_oblique(photo: Image.Image, view: View, pixels: int) -> Image.Image:
    # Pillow's affine transform does not filter when it shrinks, so shrink first.
    zoom = pixels / (min(view.scale, 1) * min(photo.size))
    size = round(photo.width * zoom), round(photo.height * zoom)
    shrunk = photo.resize(size, Image.Resampling.BICUBIC)
    matrix = view.matrix(size) @ np.diag([1 / pixels, 1 / pixels, 1])
    return shrunk.transform(
        (pixels, pixels),
        Image.Transform.AFFINE,
        matrix[:2].ravel().tolist(),
        Image.Resampling.BICUBIC,
    )
