"""Inference with torch. Views that wait together go through the network as one batch."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager

import numpy as np
import torch

from dermray.model.folder import Model
from dermray.model.runtimes import Features
from dermray.model.spec import BackboneSpec
from dermray.model.weights import load_backbone

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def cpu_precisions() -> list[str]:
    """What this processor computes natively, fastest first. Emulated bf16 is slower than fp32."""
    return ["bf16", "fp32"] if torch.cpu._is_avx512_bf16_supported() else ["fp32"]


def arithmetic(device: str, precision: str) -> AbstractContextManager:
    return torch.autocast(device, _HALF_TYPES.get(precision), enabled=precision in _HALF_TYPES)


class TorchRuntime:
    def __init__(self, model: Model, backbone: BackboneSpec, device: str, precision: str) -> None:
        self._network = load_backbone(model, backbone).to(device)
        self._device, self._precision = device, precision
        if device == "cuda" and precision == "fp32":
            torch.backends.cudnn.allow_tf32 = False  # or fp32 would keep only ten bits
        self.capacity = 4 if device == "cpu" else 64
        self._waiting: deque[tuple[np.ndarray, Future[Features]]] = deque()
        self._worker = ThreadPoolExecutor(1, "torch")

    def submit(self, view: np.ndarray) -> Future[Features]:
        future: Future[Features] = Future()
        self._waiting.append((view, future))
        self._worker.submit(self._run_batch)
        return future

    def _run_batch(self) -> None:
        taken = [self._waiting.popleft() for _ in range(min(len(self._waiting), self.capacity))]
        wanted = [(view, future) for view, future in taken if future.set_running_or_notify_cancel()]
        if not wanted:
            return
        try:
            spatial, embeddings = self._infer(np.stack([view for view, _ in wanted]))
        except Exception as error:
            for _, future in wanted:
                future.set_exception(error)
        else:
            for index, (_, future) in enumerate(wanted):
                future.set_result(Features(spatial[index], embeddings[index]))

    def _infer(self, views: np.ndarray) -> list[np.ndarray]:
        with torch.inference_mode(), arithmetic(self._device, self._precision):
            outputs = self._network(torch.from_numpy(views).to(self._device))
        return [output.cpu().float().numpy() for output in outputs]
