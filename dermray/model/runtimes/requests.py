"""A photo and the views wanted of it, as one request to a network that works in batches.

Nothing here imports torch, so a process that only makes requests starts quickly.
"""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from concurrent.futures import Future
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from dermray.model.runtimes.features import NO_SPATIAL, Features, Viewer
from dermray.model.views import View, render

_LONGEST_SIDE = 2048  # a batch pads its photos to one size, so a panorama is left to Pillow


class Request(NamedTuple):
    pixels: np.ndarray  # uint8 (height, width, 3)
    placements: np.ndarray  # (views, 7); see `placement`
    spatial: list[int]  # which of the views keep their spatial features
    is_rendered: bool = False  # the pixels are already the one view


class Answer(NamedTuple):
    embeddings: np.ndarray  # (views, width)
    spatial: np.ndarray  # (views that keep them, positions, channels)


@lru_cache(maxsize=1024)
def placement(view: View, size: tuple[int, int]) -> np.ndarray:
    """Where a view that turns by whole quarters lies in a photo.

    The numbers are the x and y of its first corner, its signed extent along x and y, the photo's
    width and height, and 1 if the view's rows are the photo's columns.
    """
    matrix = view.matrix(size)[:2]
    numbers = [*matrix[:, 2], *matrix[:, :2].sum(axis=1), *size, view.angle % 180 != 0]
    return np.array(numbers, np.float32)


class BatchingRuntime(ABC):
    """A `Runtime` that turns whatever it is given into requests."""

    def __init__(self, side: int, capacity: int, renders_on_device: bool) -> None:
        self.side, self.capacity, self.renders_on_device = side, capacity, renders_on_device

    @abstractmethod
    def ask(self, request: Request) -> Future[Answer]:
        """Queue a request. Any thread may call this."""

    def submit(self, view: np.ndarray, spatial: bool = False) -> Future[Features]:
        whole = placement(View(), (self.side, self.side))[None]
        return self._features(Request(view, whole, [0] if spatial else [], is_rendered=True))[0]

    def viewer(self, picture: Image.Image, spatial: Container[View] = ()) -> Viewer:
        on_device = self.renders_on_device and max(picture.size) <= _LONGEST_SIDE
        pixels = np.asarray(picture) if on_device else None

        def request_views(views: Sequence[View]) -> list[Future[Features]]:
            if pixels is None or not views or any(view.angle % 90 for view in views):
                made = [np.asarray(render(picture, view, self.side)) for view in views]
                return list(map(self.submit, made, [view in spatial for view in views]))
            placements = np.array([placement(view, picture.size) for view in views])
            kept = [index for index, view in enumerate(views) if view in spatial]
            return self._features(Request(pixels, placements, kept))

        return request_views

    def _features(self, request: Request) -> list[Future[Features]]:
        futures: list[Future[Features]] = [Future() for _ in request.placements]
        for future in futures:
            future.set_running_or_notify_cancel()  # one view cannot be taken out of a request

        def share_out(asked: Future[Answer]) -> None:
            if error := asked.exception():
                for future in futures:
                    future.set_exception(error)
                return
            embeddings, spatial = asked.result()
            # Copies, or one small result would keep its whole batch in pinned memory.
            grids = dict(zip(request.spatial, spatial.astype(np.float32), strict=True))
            for index, future in enumerate(futures):
                future.set_result(Features(grids.get(index, NO_SPATIAL), embeddings[index].copy()))

        self.ask(request).add_done_callback(share_out)
        return futures
