"""Near-identical images: perceptual hashes propose pairs, and their thumbnails confirm them.

Hashes are looked up by thirds, so the work grows with the images and not with the pairs.
"""

import io

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter, maximum_filter

ORIENTATIONS = 8  # bit 0 mirrors left to right, bit 1 top to bottom, and bit 2 then transposes
DETAIL_SIDE = 48
SAME_PICTURE = 0.65  # the least correlation of fine detail

# On smooth skin a like outline can make up that much alone, so the signs must correlate too.
_SAME_SIGNS = 0.35
_MAX_BITS = 8  # of 64, by which a copy's hash may differ. Up to 5 are sure to be looked up
_BAND = 21  # bits
_CROWD = 32  # hashes compared in one bucket, so that ten thousand blank frames cost no more
_PARTNERS = 12  # the most that one image proposes
_AT_ONCE = 2048


def candidate_pairs(hashes: np.ndarray) -> np.ndarray:
    """Rows (first, second, orientation): `first`, so oriented, has nearly the hash of `second`."""
    bands = [_Band(hashes, shift) for shift in range(0, 3 * _BAND, _BAND)]
    found = [np.empty((0, 3), np.int64)]
    for start in range(0, len(hashes), _AT_ONCE):
        probes = _oriented_hashes(hashes[start : start + _AT_ONCE]).ravel()
        probe, second = np.hstack([band.near(probes) for band in bands])
        first, orientation = np.divmod(probe, ORIENTATIONS)
        gaps = np.bitwise_count(probes[probe] ^ hashes[second])
        # Nearest first within each image, and once however many bands found it.
        rows = np.column_stack([first + start, gaps, second, orientation])
        rows = np.unique(rows[rows[:, 0] != rows[:, 2]], axis=0)
        places = np.arange(len(rows)) - rows[:, 0].searchsorted(rows[:, 0])
        found.append(rows[places < _PARTNERS][:, [0, 2, 3]])
    return np.vstack(found)


def fine_detail(thumbnail: bytes) -> np.ndarray:
    """The texture of the skin, without the blob that all photos of a centred lesion share.

    It is 0, for "not known", at black and white borders, which a dermoscope's photos share too.
    """
    picture = Image.open(io.BytesIO(thumbnail), formats=["JPEG"])
    picture.draft("L", picture.size)
    small = picture.convert("L").resize((DETAIL_SIDE, DETAIL_SIDE), Image.Resampling.BILINEAR)
    gray = np.asarray(small, np.float32)
    detail = np.clip(gray - gaussian_filter(gray, 1), -2, 2)  # or one strong edge would decide
    detail[maximum_filter((gray < 25) | (gray > 250), 7)] = 0
    return np.rint(detail * 63).astype(np.int8)


def correlations(details: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """For each candidate pair, where both details are known. 0 if that is too little to tell."""
    found = np.zeros(len(pairs))
    for orientation in range(ORIENTATIONS):
        rows = np.flatnonzero(pairs[:, 2] == orientation)
        for some in np.split(rows, range(_AT_ONCE, len(rows), _AT_ONCE)):
            first = _oriented(details[pairs[some, 0]], orientation)
            second = details[pairs[some, 1]]
            known = (first != 0) & (second != 0)
            a, b = ((d * known).reshape(-1, DETAIL_SIDE**2).astype("f4") for d in (first, second))
            spread = np.sqrt(np.vecdot(a, a) * np.vecdot(b, b))
            pixels = known.sum(axis=(1, 2))
            enough = pixels > DETAIL_SIDE**2 / 10
            enough &= np.vecdot(np.sign(a), np.sign(b)) > _SAME_SIGNS * pixels
            found[some] = enough * np.vecdot(a, b) / np.maximum(spread, 1)
    return found


class _Band:
    """The hashes in order of one run of their bits."""

    def __init__(self, hashes: np.ndarray, shift: int) -> None:
        self._shift = shift
        turned = self._turned(hashes)
        self._order = turned.argsort(kind="stable")
        self._sorted = turned[self._order]
        sizes = np.bincount((turned >> 64 - _BAND).astype(np.int64), minlength=1 << _BAND)
        self._starts = np.append(0, sizes.cumsum()).astype(np.int32)

    def _turned(self, hashes: np.ndarray) -> np.ndarray:
        return hashes << self._shift | hashes >> (64 - self._shift) % 64

    def near(self, probes: np.ndarray) -> np.ndarray:
        """The probe and the hash, (2, pairs), of near hashes that differ by a bit here at most."""
        flips = np.array([0, *(1 << 63 - bit for bit in range(_BAND))], np.uint64)
        turned = self._turned(probes)
        wanted = (turned[:, None] ^ flips).ravel()
        buckets = (wanted >> 64 - _BAND).astype(np.int32)
        starts, ends = self._starts[buckets], self._starts[buckets + 1]
        crowded = np.flatnonzero(ends - starts > _CROWD)
        around = self._sorted.searchsorted(wanted[crowded]) - _CROWD // 2
        starts[crowded] = around.clip(starts[crowded], ends[crowded] - _CROWD)
        sizes = np.minimum(ends - starts, _CROWD)
        probe = np.repeat(np.arange(len(wanted)) // len(flips), sizes)
        places = np.arange(len(probe)) + np.repeat(starts - (sizes.cumsum() - sizes), sizes)
        is_near = np.bitwise_count(turned[probe] ^ self._sorted[places]) <= _MAX_BITS
        return np.stack([probe[is_near], self._order[places[is_near]]])


def _oriented(pictures: np.ndarray, orientation: int) -> np.ndarray:
    flipped = pictures[:, :: -1 if orientation & 2 else 1, :: -1 if orientation & 1 else 1]
    return flipped.swapaxes(1, 2) if orientation & 4 else flipped


def _oriented_hashes(hashes: np.ndarray) -> np.ndarray:
    """(images, ORIENTATIONS): the hashes that `_oriented` pictures would have."""
    bits = np.unpackbits(hashes.astype(">u8").view(np.uint8)).reshape(-1, 8, 8)
    odd = np.arange(1, 9, dtype=np.uint8) % 2  # mirroring inverts the odd frequencies
    variants = []
    for orientation in range(ORIENTATIONS):
        flipped = bits ^ odd * (orientation & 1) ^ odd[:, None] * (orientation >> 1 & 1)
        variants.append(flipped.swapaxes(1, 2) if orientation & 4 else flipped)
    return (
        np.packbits(np.stack(variants, axis=1)).view(">u8").reshape(-1, ORIENTATIONS).astype("u8")
    )
