"""Nearest vectors: exactly while that is fast, and beyond that by codes and exact re-ranking."""

from dataclasses import dataclass

import numpy as np

from dermray.retrieval.compressed import Codes
from dermray.retrieval.manifest import Tuning
from dermray.retrieval.vectors import Vectors, threads_for

EXACT_VALUES = 1 << 24  # 64 MB of vectors, which one core scans in a few milliseconds
TARGET_RECALL = 0.99
_RECALL_AT = 10
_TUNING_QUERIES = 500  # and as many again to measure the result
_DEPTHS = (2, 3, 5, 8, 16, 32, 64)
_CODES_A_RERANK = 300  # re-ranking one vector takes about as long as scanning this many codes
_SPARE = 8  # candidates beyond those wanted, as a scan's rounding may swap near ties


def exact_limit(width: int) -> int:
    """The most vectors that are searched without codes."""
    return EXACT_VALUES // min(width, 2048)


@dataclass(frozen=True)
class Subset:
    """The vectors that a filter allows, in each form that a search needs."""

    allowed: np.ndarray  # by position
    size: int
    bitmap: np.ndarray | None = None  # by key. None where so few are allowed that all are scanned
    list_sizes: np.ndarray | None = None


@dataclass(frozen=True)
class Nearest:
    vectors: Vectors
    keys: np.ndarray  # of each position, ascending
    codes: Codes | None = None  # of the first `len(codes)` positions
    tuning: Tuning | None = None

    def subset(self, allowed: np.ndarray) -> Subset:
        size = int(np.count_nonzero(allowed))
        if self.codes is None or size <= exact_limit(self.vectors.width) // 4:
            return Subset(allowed, size)
        by_key = np.zeros(self.keys[-1] + 1, bool)
        by_key[self.keys[allowed]] = True
        bitmap = np.packbits(by_key, bitorder="little")
        return Subset(allowed, size, bitmap, self.codes.list_sizes(by_key))

    def search(
        self, queries: np.ndarray, count: int, subset: Subset | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Squared distances and positions of each query's `count` nearest, or of all there are."""
        count = min(count, subset.size if subset else len(self.vectors))
        with threads_for(len(queries)):
            distances, positions = self.vectors.rerank(
                queries, self._candidates(queries, count, subset)
            )
            distances, positions = distances[:, :count], positions[:, :count]
            if (short := (positions < 0).any(axis=1)).any():  # the lists held too few
                allowed = subset.allowed if subset else None
                scanned = self.vectors.scan(queries[short], count, allowed)
                distances[short], positions[short] = self.vectors.rerank(queries[short], scanned)
        return distances, positions

    def _candidates(self, queries: np.ndarray, count: int, subset: Subset | None) -> np.ndarray:
        allowed, codes, tuning = subset.allowed if subset else None, self.codes, self.tuning
        if not codes or not tuning or (subset and subset.bitmap is None) or count > len(codes) // 4:
            return self.vectors.scan(queries, count + _SPARE, allowed)
        wanted = max(count, _RECALL_AT)
        probes, depth = int(tuning.probes * (wanted / _RECALL_AT) ** 0.5), tuning.depth * wanted
        if subset is None or subset.list_sizes is None:
            keys = codes.search(queries, depth, probes)
        else:
            # The allowed cases may all lie far away: go on until as many were seen as usual.
            usual = probes * len(codes) / codes.lists
            needed = codes.probes_to_see(queries, subset.list_sizes, usual).tolist()
            keys = np.vstack(
                [
                    codes.search(query[None], depth, max(probes, lists), subset.bitmap)
                    for query, lists in zip(queries, needed, strict=True)
                ]
            )
        coded = np.where(keys < 0, -1, self.keys.searchsorted(keys))
        newer = self.vectors.scan(queries, count + _SPARE, allowed, first=len(codes))
        return np.hstack([coded, newer])


def tune(vectors: Vectors, keys: np.ndarray, codes: Codes) -> Tuning:
    """The cheapest settings that reach the target, with stored vectors standing in as queries."""
    size = min(len(vectors), 2 * _TUNING_QUERIES)
    own = np.random.default_rng(1).choice(len(vectors), size, replace=False)
    queries = vectors.take(own)
    # A query finds itself first, which proves nothing: so one more is sought, and one not counted.
    count = _RECALL_AT + 1
    furthest = Nearest(vectors, keys).search(queries, count)[0][:, -1:]

    def recall(probes: int, depth: int, half: slice) -> float:
        found = codes.search(queries[half], depth * _RECALL_AT + 1, probes)
        positions = np.where(found < 0, -1, keys.searchsorted(found))
        distances = vectors.rerank(queries[half], positions)[0]
        return float((distances[:, 1:count] <= furthest[half]).mean())

    fitting, measuring = slice(0, None, 2), slice(1, None, 2)
    probe_counts = np.unique(np.geomspace(1, codes.lists, 40).round().astype(int)).tolist()
    best, least = (codes.lists, _DEPTHS[-1]), np.inf
    for probes in probe_counts:
        scanning = probes * len(codes) / codes.lists
        before = 0.0
        for depth in _DEPTHS:
            if (cost := scanning + depth * _RECALL_AT * _CODES_A_RERANK) >= least:
                break
            if (found := recall(probes, depth, fitting)) >= TARGET_RECALL:
                best, least = (probes, depth), cost
            elif found - before < (TARGET_RECALL - found) / 4:  # only more lists would help
                break
            before = found
    return Tuning(probes=best[0], depth=best[1], recall=round(recall(*best, measuring), 4))
