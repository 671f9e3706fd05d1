"""Four-bit codes in inverted lists, which propose the candidates that `Vectors` re-ranks."""

from typing import Self

import faiss
import numpy as np

from dermray.retrieval.segments import damaged, on_disk
from dermray.retrieval.vectors import Vectors, has_gpu
from dermray.storage import Location

_MAX_AXES = 256
_POINTS_A_LIST = 40  # to train on
_TRAINING_VALUES = 1 << 27


class Codes:
    """Ids are the cases' keys, which never change."""

    def __init__(self, index: faiss.IndexPreTransform) -> None:
        self._index = index
        self._lists = faiss.downcast_index(index.index)
        self._transform = faiss.downcast_VectorTransform(index.chain.at(0))

    @classmethod
    def train(cls, vectors: Vectors) -> Self:
        lists = max(1, int(2 * len(vectors) ** 0.5))
        axes = min(_MAX_AXES, vectors.width // 2 * 2)
        size = min(len(vectors), _POINTS_A_LIST * lists, _TRAINING_VALUES // vectors.width)
        picks = np.random.default_rng(0).choice(len(vectors), size, replace=False)
        index = faiss.index_factory(vectors.width, f"PCAR{axes},IVF{lists},PQ{axes // 2}x4fsr")
        codes = cls(index)
        codes._lists.cp.min_points_per_centroid = codes._lists.pq.cp.min_points_per_centroid = 1
        if has_gpu():
            codes._lists.clustering_index = on_gpu = faiss.index_cpu_to_all_gpus(
                faiss.IndexFlatL2(axes)
            )
        index.train(vectors.take(np.sort(picks)))
        return codes

    @classmethod
    def read(cls, file: Location) -> Self:
        with on_disk(file) as path:
            try:
                return cls(faiss.read_index(path, faiss.IO_FLAG_SKIP_PRECOMPUTE_TABLE))
            except RuntimeError:
                raise FileNotFoundError(file.url) from None

    def write(self, file: Location) -> None:
        file.write_bytes(faiss.serialize_index(self._index).data)

    def __len__(self) -> int:
        return self._index.ntotal

    @property
    def lists(self) -> int:
        return self._lists.nlist

    def add(self, vectors: np.ndarray, keys: np.ndarray) -> None:
        self._index.add_with_ids(vectors, keys)

    def remove(self, keys: np.ndarray) -> None:
        self._index.remove_ids(keys)

    def list_sizes(self, allowed: np.ndarray) -> np.ndarray:
        """How many of each list's keys are allowed; `allowed` is by key."""
        lists, sizes = self._lists.invlists, np.zeros(self.lists, np.int64)
        for number in range(self.lists):
            if size := lists.list_size(number):
                keys = faiss.rev_swig_ptr(lists.get_ids(number), size)
                sizes[number] = np.count_nonzero(allowed[keys])
        return sizes

    def probes_to_see(self, queries: np.ndarray, sizes: np.ndarray, cases: float) -> np.ndarray:
        """How many lists each query must scan to meet this many cases, given the lists' sizes."""
        order = self._lists.quantizer.search(self._transform.apply(queries), self.lists)[1]
        return np.minimum((sizes[order].cumsum(axis=1) < cases).sum(axis=1) + 1, self.lists)

    def search(
        self, queries: np.ndarray, count: int, probes: int, bitmap: np.ndarray | None = None
    ) -> np.ndarray:
        """Keys (queries, count), padded with -1. `bitmap` has a bit for each allowed key."""
        selector = None if bitmap is None else faiss.IDSelectorBitmap(bitmap)
        settings = faiss.SearchParametersIVF(nprobe=min(probes, self.lists), sel=selector)
        return self._lists.search(self._transform.apply(queries), count, params=settings)[1]
