"""Exact search over vectors that may be larger than memory. Distances are squared Euclidean."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import faiss
import numpy as np

_GPU_QUERIES = 64  # fewer are done before the vectors could reach the GPU
_GPU_MAX_K = 2048
_RERANKED_VALUES = 1 << 18  # at a time, which keeps them in the processor's cache


class Vectors:
    """Blocks of rows, addressed by position as if they were one array. Position -1 is no row."""

    def __init__(self, blocks: Sequence[np.ndarray], width: int) -> None:
        self.blocks, self.width = list(blocks), width
        self.starts = np.cumsum([0, *map(len, blocks)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def locate(self, positions: np.ndarray) -> Iterator[tuple[int, int]]:
        """The block of each position, and the row in it."""
        blocks = self.starts.searchsorted(positions, "right") - 1
        return zip(blocks.tolist(), (positions - self.starts[blocks]).tolist(), strict=True)

    def take(self, positions: np.ndarray) -> np.ndarray:
        rows = [self.blocks[block][row] for block, row in self.locate(positions)]
        return np.concatenate([np.empty(0, np.float32), *rows]).reshape(-1, self.width)

    def since(self, first: int) -> Iterator[tuple[int, np.ndarray]]:
        """The rows from position `first` on, a block at a time, each with its first position."""
        for index in range(self.starts.searchsorted(first, "right") - 1, len(self.blocks)):
            skipped = max(0, first - int(self.starts[index]))
            yield int(self.starts[index]) + skipped, self.blocks[index][skipped:]

    def scan(
        self, queries: np.ndarray, count: int, allowed: np.ndarray | None = None, first: int = 0
    ) -> np.ndarray:
        """Positions (queries, up to count) of the nearest allowed rows, in no set order."""
        distances = np.empty((len(queries), 0), np.float32)
        positions = np.empty((len(queries), 0), np.int64)
        knn = _knn_for(len(queries), count)
        for start, block in self.since(first):
            # Rows are picked here, since a GPU would ignore a selector of FAISS's own.
            rows = None if allowed is None else np.flatnonzero(allowed[start : start + len(block)])
            if rows is not None and not len(rows):
                continue
            chosen = block if rows is None else block[rows]
            near, found = knn(queries, chosen, min(count, len(chosen)))
            distances = np.hstack([distances, near])
            positions = np.hstack([positions, start + (found if rows is None else rows[found])])
            if positions.shape[1] > count:
                best = distances.argpartition(count - 1)[:, :count]
                distances = np.take_along_axis(distances, best, 1)
                positions = np.take_along_axis(positions, best, 1)
        return positions

    def rerank(self, queries: np.ndarray, candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Exact distances and positions, nearest first. Of equals, the older comes first."""
        candidates = np.sort(candidates)
        distances = np.empty(candidates.shape, np.float32)
        step = max(1, _RERANKED_VALUES // max(1, candidates.shape[1] * self.width))
        for start in range(0, len(queries), step):
            some = candidates[start : start + step]
            gaps = self.take(np.maximum(some.ravel(), 0)).reshape(*some.shape, self.width)
            gaps -= queries[start : start + step, None]
            distances[start : start + step] = np.vecdot(gaps, gaps)
        distances[candidates < 0] = np.inf
        order = distances.argsort(kind="stable")
        return np.take_along_axis(distances, order, 1), np.take_along_axis(candidates, order, 1)


@contextmanager
def threads_for(queries: int) -> Iterator[None]:
    """Keep one query on its caller's thread: idle OpenMP workers spin, and starve the network."""
    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(1 if queries == 1 else before)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(before)


@cache
def has_gpu() -> bool:
    return faiss.get_num_gpus() > 0


def _knn_for(queries: int, count: int) -> Callable[..., Any]:
    """The GPU only proposes rows. Re-ranking is the CPU's, so the answers are the same."""
    if queries < _GPU_QUERIES or count > _GPU_MAX_K or not has_gpu():
        return faiss.knn
    resources = faiss.StandardGpuResources()  # one for each scan, as threads may not share it
    resources.noTempMemory()  # it would reserve memory that the network may need
    resources.setPinnedMemory(0)
    return partial(faiss.knn_gpu, resources)
