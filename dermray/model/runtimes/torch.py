"""Inference with torch. Views that wait together go through the network as one batch."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np
import torch

from dermray.model.folder import Model
from dermray.model.runtimes import NO_SPATIAL, Features
from dermray.model.spec import BackboneSpec
from dermray.model.weights import load_backbone

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def cpu_precisions() -> list[str]:
    """What this processor computes natively, fastest first. Emulated bf16 is slower than fp32."""
    return ["bf16", "fp32"] if torch.cpu._is_avx512_bf16_supported() else ["fp32"]


def arithmetic(device: str, precision: str) -> AbstractContextManager:
    return torch.autocast(device, _HALF_TYPES.get(precision), enabled=precision in _HALF_TYPES)


class _Request(NamedTuple):
    view: np.ndarray
    spatial: bool
    answer: Future[Features]


class TorchRuntime:
    def __init__(self, model: Model, backbone: BackboneSpec, device: str, precision: str) -> None:
        self._network = load_backbone(model, backbone).to(device)
        self._network.to(memory_format=torch.channels_last)
        self._device, self._precision = device, precision
        self.capacity = 4 if device == "cpu" else 64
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
        self._waiting.put(request := _Request(view, spatial, Future()))
        self._workers.submit(self._run_batch)
        return request.answer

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
        shape = len(batch), *batch[0].view.shape
        views = torch.empty(shape, dtype=torch.uint8, pin_memory=self._device == "cuda")
        np.stack([request.view for request in batch], out=views.numpy())
        with torch.inference_mode(), arithmetic(self._device, self._precision):
            grids, embeddings = self._network(views.to(self._device, non_blocking=True))
        return [
            Features(grid.cpu().float().numpy() if request.spatial else NO_SPATIAL, embedding)
            for request, grid, embedding in zip(batch, grids, embeddings.cpu().numpy(), strict=True)
        ]
