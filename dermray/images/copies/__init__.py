"""Finds the photos that are copies of each other, from their thumbnails.

Like keypoints propose pairs, and the pairs' fine detail confirms them. No step compares all pairs,
and photos that are already linked are not compared, so a burst of copies costs no more per photo.
"""

import tempfile
from collections.abc import Iterable
from itertools import batched
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from threadpoolctl import threadpool_limits

from dermray.console import progress
from dermray.images.copies import alignment, keypoints
from dermray.images.copies.miniatures import SIDE, miniature
from dermray.images.copies.voting import likely_pairs

SAME_PICTURE = 0.65  # the least correlation of fine detail
_LEAST_SUPPORT = 1.5  # in keypoints that match perfectly
_ROUNDS = 3  # later ones join the groups that earlier ones made
_AT_ONCE = 128


class Copies(NamedTuple):
    """`pairs` are as few as link each group: a photo with two copies gives two pairs, not three."""

    groups: np.ndarray  # for each photo, a number that its copies share
    pairs: np.ndarray  # (pairs, 2): the earlier photo's place, and the later one's
    similarities: np.ndarray  # (pairs,), the highest first


def find_copies(thumbnails: Iterable[bytes], count: int) -> Copies:
    """Group `count` photos with their resized, recompressed, flipped, turned or cropped copies."""
    # The matrices are small, so further threads would only wait for each other.
    with threadpool_limits(1, "blas"), progress("Looking for copies", 2 * count, None) as advance:
        with tempfile.TemporaryFile() as file:  # it has no name, and need not fit in memory
            miniatures = np.asarray(np.memmap(file, np.uint8, "w+", shape=(count + 1, SIDE, SIDE)))
        spots = np.zeros((count, keypoints.COUNT), keypoints.KEYPOINT)
        for number, batch in enumerate(batched(thumbnails, _AT_ONCE)):
            rows = slice(number * _AT_ONCE, number * _AT_ONCE + len(batch))
            miniatures[rows] = list(map(miniature, batch))
            spots[rows] = keypoints.find_keypoints(miniatures[rows])
            advance(len(batch))

        linked, groups = DisjointSet(range(count)), np.arange(count)
        links: list[tuple[float, int, int]] = []
        tried = np.empty(0, int)
        for seed in range(_ROUNDS):
            pairs = np.unique(likely_pairs(spots["descriptor"], groups, seed), axis=0)
            keys = pairs[:, 0] * count + pairs[:, 1]
            links += _link(pairs[~np.isin(keys, tried)], spots, miniatures, linked)
            tried = np.append(tried, keys)
            groups = np.array([linked[photo] for photo in range(count)], int)
            advance(count / _ROUNDS)
    found = np.array(sorted(links, reverse=True)).reshape(-1, 3)
    return Copies(groups, found[:, 1:].astype(int), found[:, 0])


def _link(
    pairs: np.ndarray, spots: np.ndarray, miniatures: np.ndarray, linked: DisjointSet
) -> list[tuple[float, int, int]]:
    """Merge the pairs that are copies. Returns the similarity and photos of each new link."""
    likely: list[tuple[float, list[int], np.ndarray]] = []  # support, photos, overlay
    for some in np.split(pairs, range(8 * _AT_ONCE, len(pairs), 8 * _AT_ONCE)):
        overlays, support = alignment.rough_overlays(*spots[some.T])
        kept = support >= _LEAST_SUPPORT
        likely += zip(support[kept], some[kept].tolist(), overlays[kept], strict=True)
    likely.sort(key=lambda candidate: -candidate[0])
    unlinked = (candidate[1:] for candidate in likely if not linked.connected(*candidate[1]))
    links = []
    for batch in batched(unlinked, _AT_ONCE // 4):
        photos, overlays = map(np.array, zip(*batch, strict=True))
        firsts, seconds = miniatures[photos.T]
        scores = alignment.similarities(firsts, seconds, overlays)
        for score, (first, second) in sorted(zip(scores, photos.tolist(), strict=True))[::-1]:
            if score >= SAME_PICTURE and linked.merge(first, second):
                links.append((score, first, second))
    return links
