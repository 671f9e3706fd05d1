"""Views and metadata vectors in batches, made in the background while the network works."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from dermray.model.metadata import MetadataEncoding
from dermray.model.views import View, render
from dermray.training.data.augmentation import (
    Distortion,
    draw_distortion,
    random_view,
    recompress,
)
from dermray.training.data.examples import Examples
from dermray.training.data.metadata import MetadataDropout
from dermray.training.data.photos import PhotoCache
from dermray.training.recipe import Recipe

Draw = tuple[int, int]  # a row of the examples, and a serial number that decides its chances
_Sample = tuple[Any, ...]  # one view's part of each array of a batch
_BATCHES_AHEAD = 2
_MASK_SIDE = 96
_NO_MASK = np.zeros((_MASK_SIDE, _MASK_SIDE), np.uint8)


class Batch(NamedTuple):
    """An entry for each view. A photo's views follow one another."""

    rows: np.ndarray  # of the examples
    views: np.ndarray  # uint8 (batch, side, side, 3)
    metadata: np.ndarray
    masks: np.ndarray | None = None  # uint8 (batch, side, side); black where the photo has none
    distortion: Distortion | None = None  # not yet applied


class Batches(Dataset):
    def __init__(
        self, examples: Examples, encoding: MetadataEncoding, recipe: Recipe, cache: PhotoCache
    ) -> None:
        self._examples, self._encoding = examples, encoding
        self._recipe, self._cache = recipe, cache
        self._dropout = MetadataDropout.of(examples, encoding)
        self._files, self._whole = examples.files, examples.has_masks

    def augmented(
        self, draws: Iterable[Sequence[Draw]], device: torch.device
    ) -> Generator[Batch, None, None]:
        """A batch for each list of draws."""
        if device.type != "cuda":
            yield from _on_threads(self._augmented, draws)
            return
        # Threads would take turns at the interpreter with the one that keeps the GPU busy.
        yield from DataLoader(
            self,
            batch_size=None,
            sampler=draws,
            num_workers=max(1, torch.get_num_threads() - 1),
            pin_memory=True,
            multiprocessing_context="fork",  # the others run the user's script again
            generator=torch.Generator(),
        )

    def __getitem__(self, draws: Sequence[Draw]) -> Batch:
        return _collate(map(self._augmented, draws))

    def plain(self, rows: np.ndarray, views: Sequence[View], size: int) -> Iterator[Batch]:
        """Every view of every row, in that order, and in batches of about `size` views."""
        groups = batched(rows, max(1, size // len(views)))
        return _on_threads(lambda row: self._plain(row, views), groups)

    def _augmented(self, draw: Draw) -> list[_Sample]:
        (row, serial), recipe, examples = draw, self._recipe, self._examples
        random = np.random.default_rng([recipe.seed, serial, 1])
        facts, mask_file = examples.photos[row], examples.masks[row]
        photo = self._cache.get(self._files[row], facts)
        mask = mask_file and self._cache.mask(mask_file, facts)
        patient = self._dropout(examples.patients[row], random)
        samples: list[_Sample] = []
        for _ in range(recipe.views_of_a_photo):
            view = random_view(recipe, random, self._whole)
            picture = recompress(render(photo, view, recipe.image_size), recipe, random)
            samples.append(
                (
                    row,
                    np.asarray(picture),
                    self._encoding.encode(patient, facts.size, facts.gains, view),
                    np.asarray(render(mask, view, _MASK_SIDE)) if mask else _NO_MASK,
                    *draw_distortion(picture, view, facts.size, recipe, random),
                )
            )
        return samples

    def _plain(self, row: int, views: Sequence[View]) -> list[_Sample]:
        facts, patient = self._examples.photos[row], self._examples.patients[row]
        photo = self._cache.get(self._files[row], facts)
        return [
            (
                row,
                np.asarray(render(photo, view, self._recipe.image_size)),
                self._encoding.encode(patient, facts.size, facts.gains, view),
            )
            for view in views
        ]


def _on_threads[Item](
    make: Callable[[Item], list[_Sample]], groups: Iterable[Sequence[Item]]
) -> Iterator[Batch]:
    pending: deque[list[Future[list[_Sample]]]] = deque()
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for group in groups:
            pending.append([pool.submit(make, item) for item in group])
            if len(pending) > _BATCHES_AHEAD:
                yield _collate(map(Future.result, pending.popleft()))
        yield from (_collate(map(Future.result, futures)) for futures in pending)


def _collate(photos: Iterable[list[_Sample]]) -> Batch:
    rows, views, metadata, *rest = map(np.stack, zip(*chain(*photos), strict=True))
    if not rest:
        return Batch(rows, views, metadata)
    return Batch(rows, views, metadata, rest[0], Distortion(*rest[1:]))
