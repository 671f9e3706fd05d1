"""Lays one photo over another, and measures whether the skin's fine detail is then the same.

An overlay is three complex numbers (a, b, c). It takes a point z of the first photo to the point
a z + b conj(z) + c of the second, which covers every affine map.
"""

import numpy as np

from dermray.images.copies.miniatures import SIDE, blurred, is_inside, sample, without_borders

_ALIKE = 0.75  # the least cosine between two descriptors of one spot
_SLACK = 1.5  # pixels by which a spot may move in a copy
_PULL = 20  # in pixels squared: how firmly a fit keeps to one spot's turn and scale
_STEPS = 4
_PROMISING = (0.15, 0.2, 0.3, 0.4, 1)  # the similarities that earn each further set of steps
_SETTLED = 0.9
_COARSE, _FINE = 1.3, 0.6  # scales of detail, in pixels: for aligning, and for comparing
_LEAST_OVERLAP = 0.15  # of the picture
_NOISE_VARIANCE = 0.02  # in grey levels squared: fainter detail is not amplified
_GRID = np.add.outer(1j * np.arange(SIDE), np.arange(SIDE)).astype(np.complex64)


def rough_overlays(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From pairs' keypoints: overlays (pairs, 3), and how well the keypoints support each."""
    descriptors = [side["descriptor"].astype(np.float32) / 127 for side in (first, second)]
    cosines = descriptors[0] @ descriptors[1].swapaxes(1, 2)
    pairs, partners, cosines = np.arange(len(first)), cosines.argmax(2), cosines.max(2)
    start = first["point"]
    end, direction, is_mirrored = (
        second[field][pairs[:, None], partners] for field in ("point", "direction", "is_mirrored")
    )

    # Each matched spot implies an overlay. Keep the one that the other spots agree with most.
    flips = first["is_mirrored"] != is_mirrored
    turns = direction * np.where(flips, first["direction"], first["direction"].conj())
    offsets = start[:, None, :] - start[:, :, None]
    expected = turns[..., None] * np.where(flips[..., None], offsets.conj(), offsets)
    misses = abs(end[:, :, None] + expected - end[:, None, :])
    agrees = (misses < 1.5 + 0.3 * abs(offsets)) & (flips[:, :, None] == flips[:, None, :])
    agrees &= abs(turns[:, :, None] - turns[:, None, :]) < 0.5
    weights = agrees * ((cosines[:, None, :] - _ALIKE) / (1 - _ALIKE)).clip(0)
    best = weights.sum(2).argmax(1)
    weights, turn, flip = weights[pairs, best], turns[pairs, best], flips[pairs, best]

    # Least squares, drawn towards that spot's overlay in case the spots are few or in a line.
    basis = _basis(start).astype(np.complex128)
    weighted, pull = basis.conj().swapaxes(1, 2) * weights[:, None], np.array([_PULL, _PULL, 1e-6])
    prior = np.stack([turn * ~flip, turn * flip, 0 * turn], -1)
    fitted = weighted @ end[..., None] + (pull * prior)[..., None]
    overlays = np.linalg.solve(weighted @ basis + np.diag(pull), fitted)
    misses = abs((basis @ overlays)[..., 0] - end)
    return overlays[..., 0], (weights * np.exp(-((misses / _SLACK) ** 2))).sum(1)


def similarities(first: np.ndarray, second: np.ndarray, overlays: np.ndarray) -> np.ndarray:
    """For pairs of miniatures, the correlation of their detail. 0 if too little of it overlaps."""
    (first, border), (second, other_border) = without_borders(first), without_borders(second)
    coarse, other_coarse = _detail(first, _COARSE), _detail(second, _COARSE)
    fine = _detail(first, _FINE)
    scores, rows = np.zeros(len(first)), np.arange(len(first))
    for promising in _PROMISING:
        shared = _shared(border[rows], other_border[rows], overlays)
        overlays = _refined(coarse[rows], other_coarse[rows], shared, overlays)
        overlaid = _detail(sample(second[rows], _mapped(overlays)), _FINE)
        scores[rows] = _correlations(fine[rows], overlaid, shared)
        is_open = (scores[rows] > promising) & (scores[rows] < _SETTLED)
        if not is_open.any():
            break
        rows, overlays = rows[is_open], overlays[is_open]
    return scores


def _correlations(first: np.ndarray, second: np.ndarray, shared: np.ndarray) -> np.ndarray:
    one, other = ((side * shared).reshape(len(side), -1) for side in (first, second))
    spread = np.sqrt(np.vecdot(one, one) * np.vecdot(other, other))
    return np.vecdot(one, other) / (spread + 1e-9) * (shared.mean((1, 2)) >= _LEAST_OVERLAP)


def _detail(gray: np.ndarray, sigma: float) -> np.ndarray:
    """The texture at one scale, evened out, or the outline that all lesions have would decide."""
    band = blurred(gray, sigma) - blurred(gray, 2 * sigma)
    return band / np.sqrt(blurred(band**2, 3 * sigma) + _NOISE_VARIANCE)


def _shared(border: np.ndarray, other_border: np.ndarray, overlays: np.ndarray) -> np.ndarray:
    """The first photo's pixels that show skin in both."""
    points = _mapped(overlays)
    rows, columns = ((at + 0.5).clip(0, SIDE - 1).astype(int) for at in (points.imag, points.real))
    hidden = border | other_border[np.arange(len(points))[:, None, None], rows, columns]
    return ~hidden & is_inside(_GRID, 2) & is_inside(points, 2)


def _mapped(overlays: np.ndarray) -> np.ndarray:
    return (overlays.astype(np.complex64) @ _basis(_GRID.ravel()).T).reshape(-1, SIDE, SIDE)


def _refined(
    first: np.ndarray, second: np.ndarray, shared: np.ndarray, overlays: np.ndarray
) -> np.ndarray:
    """Lucas-Kanade steps on every other pixel, with the first picture's gradients."""

    def thinned(pictures: np.ndarray) -> np.ndarray:
        return pictures[..., ::2, ::2].reshape(*pictures.shape[:-2], -1)

    basis = _basis(thinned(_GRID))
    down, right = map(thinned, np.gradient(first, axis=(1, 2)))
    real_basis = np.stack([basis[:, 0].real, basis[:, 0].imag, basis[:, 2].real]).astype("f4")
    slopes = np.concatenate([right[:, None] * real_basis, down[:, None] * real_basis], 1)
    slopes *= thinned(shared)[:, None]
    solver = np.linalg.inv((slopes @ slopes.swapaxes(1, 2)).astype(float) + 1e-3 * np.eye(6))
    for _ in range(_STEPS):
        errors = thinned(first) - sample(second, overlays @ basis.T)
        step = (solver @ (slopes @ errors[..., None]))[..., 0]
        by_x, by_y, shift = (step[:, :3] + 1j * step[:, 3:]).T
        moved = np.stack([1 + (by_x - 1j * by_y) / 2, (by_x + 1j * by_y) / 2, shift], -1)
        a, b, c = overlays.T[..., None]
        overlays = a * moved + b * moved[:, [1, 0, 2]].conj() + c * [0, 0, 1]
    return overlays


def _basis(points: np.ndarray) -> np.ndarray:
    return np.stack([points, points.conj(), np.ones_like(points)], -1)
