"""Four-bit codes in inverted lists, which propose the candidates that `Vectors` re-ranks."""

import errno
from typing import Any, Self

import faiss
import numpy as np

from dermray.retrieval.segments import on_disk
from dermray.retrieval.vectors import Vectors
from dermray.storage.locations import Location

_VARIANCE_KEPT = 0.98
_FEWEST_NIBBLES, _MOST_NIBBLES = 32, 256  # a vector's code. FAISS sums them in 16 bits
_POINTS_A_LIST = 40  # to train on
_TRAINING_VALUES = 1 << 27


class Codes:
    """Ids are the cases' keys, which never change."""

    def __init__(self, index: Any) -> None:  # FAISS's type stubs lack most of what is used here
        self._index = index
        self._lists: Any = faiss.downcast_index(index.index)
        self._transform = faiss.downcast_VectorTransform(index.chain.at(0))

    @classmethod
    def train(cls, vectors: Vectors) -> Self:
        lists = int(2 * len(vectors) ** 0.5)
        size = min(len(vectors), _POINTS_A_LIST * lists, _TRAINING_VALUES // vectors.width)
        picks = np.random.default_rng(0).choice(len(vectors), size, replace=False)
        sample = vectors.take(np.sort(picks))
        axes, nibbles = _code_shape(sample)
        # The random rotation evens out the axes' variances, as each gets the same four bits.
        codes = cls(faiss.index_factory(vectors.width, f"PCAR{axes},IVF{lists},PQ{nibbles}x4fs"))
        codes._lists.cp.min_points_per_centroid = codes._lists.pq.cp.min_points_per_centroid = 1
        codes._index.train(sample)
        return codes

    @classmethod
    def read(cls, file: Location, checksum: str | None) -> Self:
        with on_disk(file, checksum) as path:
            try:
                return cls(faiss.read_index(path))
            except RuntimeError:
                raise FileNotFoundError(errno.ENOENT, "Not a FAISS index", file.url) from None

    def pack(self) -> bytes:
        return faiss.serialize_index(self._index).tobytes()

    def __len__(self) -> int:
        return self._index.ntotal

    @property
    def lists(self) -> int:
        return self._lists.nlist

    def add(self, vectors: np.ndarray, keys: np.ndarray) -> None:
        self._index.add_with_ids(vectors, keys)

    def remove(self, keys: np.ndarray) -> None:
        lists: Any = faiss.downcast_InvertedLists(self._lists.invlists)
        before = [lists.list_size(number) for number in range(self.lists)]
        self._index.remove_ids(keys)
        self._index.ntotal = self._lists.ntotal = lists.compute_ntotal()  # older FAISS miscounts
        # FAISS leaves an erased code behind, in the unused slots of a list's last block.
        packer, blank = lists.packer, np.zeros(self._lists.code_size, np.uint8)
        for number, was in enumerate(before):
            size = lists.list_size(number)
            if size < was and (used := size % packer.nvec):
                blocks = size // packer.nvec + 1
                data = faiss.rev_swig_ptr(lists.get_codes(number), blocks * packer.block_size)
                for slot in range(used, packer.nvec):
                    packer.pack_1(blank, slot, data.reshape(blocks, -1)[-1:])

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
        settings = faiss.SearchParametersIVF()
        settings.nprobe = min(probes, self.lists)
        if bitmap is not None:
            selector = faiss.IDSelectorBitmap(len(bitmap), faiss.swig_ptr(bitmap))
            settings.sel = selector  # which does not keep it alive
        return self._lists.search(self._transform.apply(queries), count, params=settings)[1]


def _code_shape(sample: np.ndarray) -> tuple[int, int]:
    """How many principal axes to keep, and in how many nibbles: at most a sixteenth of float32.

    Trained features have few strong axes, and each gets a nibble. Otherwise several share one.
    """
    width = sample.shape[1]
    centred = sample - sample.mean(axis=0)
    variances = np.linalg.eigvalsh(centred.T @ centred)[::-1].cumsum()
    needed = max(_FEWEST_NIBBLES, int((variances < _VARIANCE_KEPT * variances[-1]).sum()) + 1)
    most = min(_MOST_NIBBLES, max(_FEWEST_NIBBLES, width // 2))
    share = max(1, round(min(needed, width) / most))
    nibbles = min(most, -(-needed // share), width // share)
    return nibbles * share, nibbles
