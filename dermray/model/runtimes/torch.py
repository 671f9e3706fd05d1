"""Inference with torch. Views that wait together go through the network as one batch."""

from collections.abc import Container, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dermray.model.folder import Model
from dermray.model.runtimes.features import NO_SPATIAL, Features, Viewer
from dermray.model.runtimes.tensor_views import render_tensor, to_device
from dermray.model.spec import BackboneSpec
from dermray.model.views import View, render

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def cpu_precisions() -> list[str]:
    """What this processor computes natively, fastest first. Emulated bf16 is slower than fp32."""
    return ["bf16", "fp32"] if torch.cpu._is_avx512_bf16_supported() else ["fp32"]


def arithmetic(device: str, precision: str) -> AbstractContextManager:
    return torch.autocast(device, _HALF_TYPES.get(precision), enabled=precision in _HALF_TYPES)


class _Request(NamedTuple):
    view: np.ndarray | Tensor
    spatial: bool
    answer: Future[Features]


class TorchRuntime:
    def __init__(self, model: Model, backbone: BackboneSpec, device: str, precision: str) -> None:
        self._network = model.network(backbone).to(device)
        self._network.to(memory_format=torch.channels_last)
        self._device, self._precision, self._side = device, precision, backbone.image_size
        self.capacity = 4 if device == "cpu" else 64
        # Pillow is the faster on a CPU, and an Apple GPU takes work from one thread only.
        self.renders_on_device = device == "cuda"
        # One thread bounds the memory of resampling, and keeps it all on the default stream.
        self._renderer = ThreadPoolExecutor(1, "views")
        self._waiting: SimpleQueue[_Request] = SimpleQueue()
        if device == "cuda":
            if precision == "fp32":
                torch.backends.cudnn.allow_tf32 = False  # or it would keep only ten bits
            torch.cuda.synchronize()
            # A stream each, so that one batch is copied while the other is computed.
            self._workers = ThreadPoolExecutor(
                2, "torch", lambda: torch.cuda.set_stream(torch.cuda.Stream())
            )
        else:
            self._workers = ThreadPoolExecutor(1, "torch")

    def submit(self, view: np.ndarray, spatial: bool = False) -> Future[Features]:
        return self._queue([view], [spatial])[0]

    def viewer(self, picture: Image.Image, spatial: Container[View] = ()) -> Viewer:
        photo = None
        if self.renders_on_device:
            photo = self._renderer.submit(to_device, np.asarray(picture), self._device).result()

        def make(views: Sequence[View]) -> Sequence[np.ndarray | Tensor]:
            if photo is None or any(view.angle % 90 for view in views):
                return [np.asarray(render(picture, view, self._side)) for view in views]
            return list(self._renderer.map(lambda v: render_tensor(photo, v, self._side), views))

        return lambda views: self._queue(make(views), [view in spatial for view in views])

    def _queue(
        self, views: Sequence[np.ndarray | Tensor], spatial: Sequence[bool]
    ) -> list[Future[Features]]:
        requests = [_Request(*asked, Future()) for asked in zip(views, spatial, strict=True)]
        for request in requests:
            self._waiting.put(request)
        for _ in requests[:: self.capacity]:
            self._workers.submit(self._run_batch)
        return [request.answer for request in requests]

    def _run_batch(self) -> None:
        batch: list[_Request] = []
        with suppress(Empty):
            while len(batch) < self.capacity:
                if (request := self._waiting.get_nowait()).answer.set_running_or_notify_cancel():
                    batch.append(request)
        try:
            answers = self._infer(batch) if batch else []
        except Exception as error:
            for request in batch:
                request.answer.set_exception(error)
        else:
            for request, features in zip(batch, answers, strict=True):
                request.answer.set_result(features)

    def _infer(self, batch: list[_Request]) -> list[Features]:
        """`batch` holds its views until the answers are back, so no stream can reuse them."""
        if self._device == "cuda":
            torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())  # the renderer's
        views = [v if isinstance(v, Tensor) else to_device(v, self._device) for v, _, _ in batch]
        with torch.inference_mode(), arithmetic(self._device, self._precision):
            grids, embeddings = self._network(torch.stack(views))
        return [
            Features(grid.cpu().float().numpy() if request.spatial else NO_SPATIAL, embedding)
            for request, grid, embedding in zip(batch, grids, embeddings.cpu().numpy(), strict=True)
        ]
