"""Each keypoint votes for the photo that has the keypoint most like it.

The search is a forest of random projections, which needs no FAISS and takes n log n steps.
"""

import numpy as np

_TREES = 8
_LEAF = 256  # keypoints that are all compared with each other
_LEAST_COSINE = 0.8
_SURE_COSINE = 0.99  # a vote that counts alone, as a burst of copies scatters a photo's votes
_PROPOSALS = 3  # the most that a photo makes
_PHOTOS_AT_ONCE = 4096


def likely_pairs(descriptors: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    """(pairs, 2): an earlier and a later photo of different groups that may be copies."""
    random = np.random.default_rng(seed)
    photos, spots = np.nonzero(descriptors.any(-1))
    pairs = [np.empty((0, 2), int)]
    if not len(photos):
        return pairs[0]
    vectors = descriptors[photos, spots]
    votes = np.full((*descriptors.shape[:2], _TREES), -1, np.int32)
    weights = np.zeros(votes.shape, np.float16)
    for tree in range(_TREES):
        nearest, cosines = _nearest(vectors, groups[photos].astype(np.int32), random)
        votes[photos, spots, tree] = photos[nearest]
        weights[photos, spots, tree] = (cosines > _LEAST_COSINE) * cosines + (
            cosines > _SURE_COSINE
        )
        weights[..., tree] *= (votes[..., :tree] != votes[..., tree, None]).all(-1)
    for start in range(0, len(votes), _PHOTOS_AT_ONCE):
        some = slice(start, start + _PHOTOS_AT_ONCE)
        pairs.append(_winners(votes[some], weights[some]) + np.array([start, 0]))
    return np.sort(np.concatenate(pairs))


def _winners(votes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(pairs, 2): each photo, with those that got most of its votes, and more than one."""
    cast = weights > 0
    span = int(votes.max()) + 1
    keys, places = np.unique(np.nonzero(cast)[0] * span + votes[cast], return_inverse=True)
    totals = np.bincount(places, weights[cast])
    voters, chosen = np.divmod(keys[totals > 1.1], span)
    order = np.lexsort((-totals[totals > 1.1], voters))
    is_among_best = np.arange(len(voters)) - voters.searchsorted(voters) < _PROPOSALS
    return np.column_stack([voters, chosen])[order[is_among_best]]


def _nearest(
    vectors: np.ndarray, groups: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """For each vector, the nearest of another group in its leaf of one tree, and their cosine."""
    nearest, cosines = np.zeros(len(vectors), int), np.zeros(len(vectors), np.float32)
    for leaf in _leaves(vectors, random):
        block, group = vectors[leaf].astype(np.float32) / 127, groups[leaf]
        products = block @ block.T.copy()
        products[group[:, None] == group] = 0
        best = products.argmax(1)
        nearest[leaf], cosines[leaf] = leaf[best], products[np.arange(len(leaf)), best]
    return nearest, cosines


def _leaves(vectors: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """(leaves, up to _LEAF) places of like vectors, by halving them along random directions."""
    depth = ((len(vectors) - 1) // _LEAF).bit_length()
    padded = -(-len(vectors) >> depth) << depth
    leaves = np.resize(random.permutation(len(vectors)), (1, padded))
    for direction in random.standard_normal((depth, vectors.shape[1]), np.float32):
        along = np.einsum("vw,w->v", vectors, direction)[leaves]
        half = leaves.shape[1] // 2
        leaves = np.take_along_axis(leaves, along.argpartition(half), 1).reshape(-1, half)
    return leaves
