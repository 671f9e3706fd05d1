"""Inference with torch. Requests that wait together go through the network as one batch."""

import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from dermray.console import warn
from dermray.model.folder import Model
from dermray.model.runtimes.cuda import FixedShapes, Network, Transfers
from dermray.model.runtimes.requests import Answer, BatchingRuntime, Request
from dermray.model.runtimes.tensor_views import render_batch, to_device
from dermray.model.spec import BackboneSpec

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_CAPACITIES = {"cpu": 4, "mps": 64, "cuda": 120}  # the last must hold any one request
_FIXED_SHARES = (1 / 6, 1 / 3, 2 / 3, 1)  # of the capacity
_FILLING_SECONDS = 0.008
_BATCH_PIXELS = 10**8  # of padded photos, one for each view; it bounds the memory of resampling


def cpu_precisions() -> list[str]:
    """What this processor computes natively, fastest first. Emulated bf16 is slower than fp32."""
    return ["bf16", "fp32"] if torch.cpu._is_avx512_bf16_supported() else ["fp32"]


def arithmetic(device: str, precision: str) -> AbstractContextManager:
    return torch.autocast(device, _HALF_TYPES.get(precision), enabled=precision in _HALF_TYPES)


class TorchRuntime(BatchingRuntime):
    def __init__(self, model: Model, backbone: BackboneSpec, device: str, precision: str) -> None:
        # Pillow is the faster on a CPU, and an Apple GPU takes work from one thread only.
        is_cuda = device == "cuda"
        super().__init__(backbone.image_size, _CAPACITIES[device], renders_on_device=is_cuda)
        if is_cuda and precision == "fp32":
            torch.backends.cudnn.allow_tf32 = False  # or it would keep only ten bits
        module = model.network(backbone).to(device)
        module.to(memory_format=torch.channels_last)
        self.network: Network = partial(_forward, module, device, precision)
        self._device, self._transfers = device, Transfers(device)
        self._dtype = torch.float16 if precision == "fp16" else torch.float32
        self._waiting: deque[tuple[Request, Future[Answer]]] = deque()
        self._filling_seconds = 0.0
        self._idle_workers = 2 if is_cuda else 1  # one batch is prepared while another is computed
        self._workers = ThreadPoolExecutor(self._idle_workers, "torch")
        self._queueing, self._filling, self._launching = (threading.Lock() for _ in range(3))

    def favour_throughput(self) -> None:
        """Prepare for a long job: fix the shapes of batches, and give each a moment to fill."""
        if self._filling_seconds:
            return
        self._filling_seconds = _FILLING_SECONDS
        sizes = {max(1, round(share * self.capacity)) for share in _FIXED_SHARES}
        try:
            self.network = FixedShapes(self.network, list(sizes), self.side, self._device)
        except RuntimeError as error:  # such as a network that reads a tensor's values as it runs
            cause = str(error).strip().partition("\n")[0]
            warn(f"Running without CUDA graphs, which is slower: {cause}")

    def ask(self, request: Request) -> Future[Answer]:
        answer: Future[Answer] = Future()
        with self._queueing:
            self._waiting.append((request, answer))
            if self._idle_workers:
                self._workers.submit(self._work)
                self._idle_workers -= 1
        return answer

    def _work(self) -> None:
        while batch := self._next_batch():
            try:
                answers = self._infer([request for request, _ in batch])
            except Exception as error:
                for _, future in batch:
                    future.set_exception(error)
            else:
                for (_, future), answer in zip(batch, answers, strict=True):
                    future.set_result(answer)

    def _next_batch(self) -> list[tuple[Request, Future[Answer]]]:
        """The oldest requests that fit together. A worker that finds none counts as idle."""
        with self._filling:
            if self._filling_seconds and not self._fills_a_batch():
                time.sleep(self._filling_seconds)
            with self._queueing:
                batch = [self._waiting.popleft() for _ in range(self._fitting())]
                self._idle_workers += not batch
        return batch

    def _fills_a_batch(self) -> bool:
        with self._queueing:
            return self._fitting() < len(self._waiting)

    def _fitting(self) -> int:
        views = height = width = 0
        for count, (request, _) in enumerate(self._waiting):
            views += len(request.placements)
            height, width = map(max, (height, width), request.pixels.shape)
            if count and (views > self.capacity or views * height * width > _BATCH_PIXELS):
                return count
        return len(self._waiting)

    def _infer(self, batch: list[Request]) -> list[Answer]:
        counts = [len(request.placements) for request in batch]
        starts = np.cumsum([0, *counts]).tolist()
        kept = [at + i for at, request in zip(starts, batch, strict=False) for i in request.spatial]
        are_rendered = all(request.is_rendered for request in batch)
        staged = self._stage(batch, multiple=1 if are_rendered else 8)  # which tensor cores need
        with self._launching:
            photos = views = self._transfers.upload(staged)
            if not are_rendered:
                owners = np.repeat(np.arange(len(batch)), counts)
                placements = np.concatenate([request.placements for request in batch])
                views = render_batch(photos, owners, placements, self.side, self._dtype)
            grids, embeddings = self.network(views)
            grids = grids[to_device(np.array(kept), self._device)] if kept else grids[:0]
            copies, wait = self._transfers.download(embeddings, grids.to(self._dtype).contiguous())
        wait()
        all_embeddings, spatial = (copy.numpy() for copy in copies)
        answers = []
        for request, start, stop in zip(batch, starts, starts[1:], strict=False):
            answers.append(Answer(all_embeddings[start:stop], spatial[: len(request.spatial)]))
            spatial = spatial[len(request.spatial) :]
        return answers

    def _stage(self, batch: list[Request], multiple: int) -> Tensor:
        """The photos as one array, each in the top left corner of its place."""
        shapes = [request.pixels.shape[:2] for request in batch]
        height, width = (n + -n % multiple for n in map(max, zip(*shapes, strict=True)))
        staged = self._transfers.staging(len(batch), height, width, 3)
        for place, request, (rows, columns) in zip(staged.numpy(), batch, shapes, strict=True):
            place[:rows, :columns] = request.pixels
        return staged


def _forward(
    module: nn.Module, device: str, precision: str, views: Tensor
) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(), arithmetic(device, precision):
        return module(views)
