"""Every call that only CUDA has. On other devices each does the plain thing instead."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Network = Callable[[Tensor], tuple[Tensor, Tensor]]


class Transfers:
    """Copies to and from a device, which on CUDA overlap with its work."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._stream = torch.cuda.Stream() if device == "cuda" else None

    def staging(self, *shape: int) -> Tensor:
        """Bytes to fill and upload."""
        return torch.empty(shape, dtype=torch.uint8, pin_memory=self._stream is not None)

    def upload(self, staged: Tensor) -> Tensor:
        """Keep the result until the work on it is done, or the next upload may overwrite it."""
        if self._stream is None:
            return staged.to(self._device)
        with torch.cuda.stream(self._stream):
            uploaded = staged.to(self._device, non_blocking=True)
        torch.cuda.current_stream().wait_stream(self._stream)
        return uploaded

    def download(self, *tensors: Tensor) -> tuple[list[Tensor], Callable[[], None]]:
        """Copies on the host, and a function that waits until they are filled."""
        if self._stream is None:
            return [tensor.to("cpu", copy=True) for tensor in tensors], lambda: None
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        done = torch.cuda.Event(blocking=True)  # or waiting would keep a core spinning
        done.record()
        return copies, done.synchronize


class FixedShapes:
    """A network that pads each batch to one of a few sizes. On CUDA each is a recorded graph.

    A result lasts until the next call. Nothing else may use the GPU while this is being made.
    """

    def __init__(self, network: Network, sizes: Sequence[int], side: int, device: str) -> None:
        self._network, self._sizes = network, sorted(sizes)
        self._views = torch.zeros(max(sizes), side, side, 3, dtype=torch.uint8, device=device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, tuple[Tensor, Tensor]]] = {}
        if device == "cuda":
            self._record()

    def __call__(self, views: Tensor) -> tuple[Tensor, Tensor]:
        size = next(size for size in self._sizes if size >= len(views))
        self._views[: len(views)] = views
        if size not in self._graphs:
            return self._network(self._views[:size])
        graph, outputs = self._graphs[size]
        graph.replay()
        return outputs

    def _record(self) -> None:
        stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for size in self._sizes:  # libraries set themselves up at each shape's first run
                self._network(self._views[:size])
            for size in reversed(self._sizes):  # the smaller fit in the largest one's memory
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    outputs = self._network(self._views[:size])
                self._graphs[size] = graph, outputs
        torch.cuda.synchronize()
