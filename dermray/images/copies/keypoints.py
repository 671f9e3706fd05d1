"""The most marked spots of a photo, described so that no crop, turn or flip changes them."""

import numpy as np

from dermray.images.copies.miniatures import SIDE, blurred, sample, without_borders

COUNT = 24
_SIGMA, _WIDE_SIGMA = 1.6, 3  # in pixels. A spot is described by the detail between the two
_RADII = np.array([2, 4, 6, 8])
_MARGIN = 8  # so that the rings around a spot lie inside the picture
_RINGS = _RADII[:, None] * np.exp(2j * np.pi * np.arange(16) / 16)
# Of the harmonics around a ring. The higher ones are fainter, but say more about a spot.
_WEIGHTS = np.array([0.3, 0.5, 1, 1.7, 2.2])
_HARMONICS = len(_WEIGHTS)
_LEAST_STRENGTH = 1e-4  # a blank frame has no spots

WIDTH = len(_RADII) * (2 * _HARMONICS - 1)
KEYPOINT = np.dtype(
    [
        ("point", np.complex64),
        ("direction", np.complex64),  # of length 1
        ("is_mirrored", bool),
        ("descriptor", np.int8, WIDTH),  # of length 127, or 0 where the photo has too few spots
    ]
)


def find_keypoints(miniatures: np.ndarray) -> np.ndarray:
    """(photos, COUNT) of KEYPOINT."""
    gray, hidden = without_borders(miniatures)
    smooth = blurred(gray, _SIGMA)
    points, strengths = _spots(smooth, hidden)
    rings = sample(smooth - blurred(gray, _WIDE_SIGMA), points[..., None, None] + _RINGS)
    waves = np.fft.rfft(rings)[..., :_HARMONICS]  # (photos, COUNT, radii, harmonics)

    # Turn each spot to face its slope, and then mirror it if it leans to the wrong side.
    facing = np.exp(-1j * np.angle(waves[..., 1].sum(-1)))
    waves = waves * facing[..., None, None] ** np.arange(_HARMONICS) * _WEIGHTS
    is_mirrored = waves[..., 2].imag.sum(-1) < 0
    waves[is_mirrored] = waves[is_mirrored].conj()
    descriptors = np.concatenate([waves.real, waves.imag[..., 1:]], -1).reshape(-1, COUNT, WIDTH)
    descriptors *= 127 / (np.linalg.norm(descriptors, axis=-1, keepdims=True) + 1e-9)

    found = np.empty(points.shape, KEYPOINT)
    found["point"], found["direction"], found["is_mirrored"] = points, facing, is_mirrored
    found["descriptor"] = descriptors.round() * (strengths > _LEAST_STRENGTH)[..., None]
    return found


def _spots(smooth: np.ndarray, unusable: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The peaks of the Hessian's determinant, which are blobs and saddles but not edges."""

    def near(values: np.ndarray, down: int, right: int) -> np.ndarray:
        end = values.shape[1] - 1
        return values[:, 1 + down : end + down, 1 + right : end + right]

    smooth = smooth[:, _MARGIN - 2 : 2 - _MARGIN, _MARGIN - 2 : 2 - _MARGIN]
    xx = near(smooth, 0, 1) + near(smooth, 0, -1) - 2 * near(smooth, 0, 0)
    yy = near(smooth, 1, 0) + near(smooth, -1, 0) - 2 * near(smooth, 0, 0)
    xy = (near(smooth, 1, 1) + near(smooth, -1, -1) - near(smooth, 1, -1) - near(smooth, -1, 1)) / 4
    strength = abs(xx * yy - xy**2)
    peaks = near(strength, 0, 0) * ~unusable[:, _MARGIN:-_MARGIN, _MARGIN:-_MARGIN]
    for down, right in np.ndindex(3, 3):
        peaks *= near(strength, 0, 0) >= near(strength, down - 1, right - 1)
    best = np.argpartition(-peaks.reshape(len(peaks), -1), COUNT)[:, :COUNT]
    photos, (rows, columns) = np.arange(len(peaks))[:, None], np.divmod(best, SIDE - 2 * _MARGIN)

    def beyond_pixel(down: int, right: int) -> np.ndarray:
        """Where a parabola through three neighbouring strengths has its top."""
        before, at, after = (
            near(strength, step * down, step * right)[photos, rows, columns] for step in (-1, 0, 1)
        )
        return ((after - before) / (2 * np.maximum(2 * at - before - after, 1e-9))).clip(-0.5, 0.5)

    points = columns + beyond_pixel(0, 1) + 1j * (rows + beyond_pixel(1, 0)) + _MARGIN * (1 + 1j)
    return points, peaks[photos, rows, columns]
