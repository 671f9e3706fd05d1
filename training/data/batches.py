"""Views and metadata vectors in batches, made on threads while the network works."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from dermray.model.metadata import MetadataEncoding
from dermray.model.views import View, render
from dermray.training.data.augmentation import distort, random_view
from dermray.training.data.examples import Examples
from dermray.training.data.metadata import MetadataDropout
from dermray.training.data.photos import PhotoCache
from dermray.training.recipe import Recipe

_Sample = tuple[int, np.ndarray, np.ndarray]
_BATCHES_AHEAD = 2


class Batch(NamedTuple):
    rows: np.ndarray  # of the examples
    views: np.ndarray  # uint8 (batch, side, side, 3)
    metadata: np.ndarray


class Batches:
    def __init__(
        self, examples: Examples, encoding: MetadataEncoding, recipe: Recipe, cache: PhotoCache
    ) -> None:
        self._examples, self._encoding = examples, encoding
        self._recipe, self._cache = recipe, cache
        self._dropout = MetadataDropout.of(examples, encoding)

    def augmented(self, draws: Iterable[Sequence[tuple[int, int]]]) -> Iterator[Batch]:
        """A batch for each list of (row, serial number). The number alone decides the chances."""
        return _prefetched(self._augmented, draws)

    def plain(self, rows: np.ndarray, views: Sequence[View], size: int) -> Iterator[Batch]:
        """Every view of every row, in that order."""
        pairs = [(row, view) for row in rows for view in views]
        return _prefetched(self._plain, (pairs[i : i + size] for i in range(0, len(pairs), size)))

    def _augmented(self, draw: tuple[int, int]) -> _Sample:
        row, serial = draw
        random = np.random.default_rng([self._recipe.seed, serial, 1])
        view = random_view(self._recipe, random)
        photo, patient = self._examples.photos[row], self._examples.patients[row]
        picture = render(
            self._cache.get(self._examples.files[row], photo), view, self._recipe.image_size
        )
        metadata = self._encoding.encode(
            self._dropout(patient, random), photo.size, photo.gains, view
        )
        return row, distort(picture, self._recipe, random), metadata

    def _plain(self, pair: tuple[int, View]) -> _Sample:
        row, view = pair
        photo, patient = self._examples.photos[row], self._examples.patients[row]
        picture = render(
            self._cache.get(self._examples.files[row], photo), view, self._recipe.image_size
        )
        return (
            row,
            np.asarray(picture),
            self._encoding.encode(patient, photo.size, photo.gains, view),
        )


def _prefetched[Item](
    make: Callable[[Item], _Sample], groups: Iterable[Sequence[Item]]
) -> Iterator[Batch]:
    pending: deque[list[Future[_Sample]]] = deque()
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for group in groups:
            pending.append([pool.submit(make, item) for item in group])
            if len(pending) > _BATCHES_AHEAD:
                yield _collate(pending.popleft())
        yield from map(_collate, pending)


def _collate(samples: list[Future[_Sample]]) -> Batch:
    return Batch(*map(np.stack, zip(*(future.result() for future in samples), strict=True)))
