"""CPU inference: one view at a time on each core. Only the first conversion imports torch."""

import tempfile
import threading
import warnings
from collections.abc import Container
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import openvino as ov
from PIL import Image

from dermray.console import say
from dermray.model.folder import Model
from dermray.model.runtimes.features import NO_SPATIAL, Features, Viewer
from dermray.model.spec import BackboneSpec, fingerprint
from dermray.model.views import View, render
from dermray.storage.locations import Location, cache_folder

_GRAPH_REVISION = 2  # raise it when `convert` changes, so that cached graphs are made again
_failures: dict[Path, str] = {}  # why a graph could not be made, which took seconds to find out


@cache
def _core() -> ov.Core:
    """One for the process, as each loads the CPU plugin anew."""
    return ov.Core()


def precisions() -> list[str]:
    """What this processor computes natively, fastest first."""
    native = _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return ["bf16", "fp32"] if "BF16" in native else ["fp32"]


def compile_settings(precision: str, threads: int) -> dict[str, str | int]:
    return {
        "PERFORMANCE_HINT": "THROUGHPUT",
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": threads,
        # Several workers on one machine would all pin themselves to the same cores.
        "ENABLE_CPU_PINNING": False,
    }


class OpenVinoRuntime:
    renders_on_device = False

    def __init__(self, model: Model, backbone: BackboneSpec, precision: str, threads: int) -> None:
        core = _core()
        structure, weights = _graph_paths(backbone)
        if structure.name in model.held:
            graph = core.read_model(model.held[structure.name], model.held[weights.name])
        else:
            graph = core.read_model(convert(model, backbone))
        self._compiled = core.compile_model(graph, "CPU", compile_settings(precision, threads))
        self.capacity, self._side = threads, backbone.image_size
        # Two requests a stream, so that a core never waits for Python to hand it the next.
        self._pool = ThreadPoolExecutor(2 * threads, "openvino")
        self._thread = threading.local()
        # Two threads that make a process's first inference together can deadlock in the bindings.
        self.submit(np.zeros((self._side, self._side, 3), np.uint8)).result()

    def submit(self, view: np.ndarray, spatial: bool = False) -> Future[Features]:
        return self._pool.submit(self._infer, view, spatial)

    def viewer(self, picture: Image.Image, spatial: Container[View] = ()) -> Viewer:
        # In the pool, so that no view waits for another's crop.
        def features_of(view: View) -> Features:
            return self._infer(np.asarray(render(picture, view, self._side)), view in spatial)

        return lambda views: [self._pool.submit(features_of, view) for view in views]

    def _infer(self, view: np.ndarray, spatial: bool) -> Features:
        if not hasattr(self._thread, "request"):
            self._thread.request = self._compiled.create_infer_request()
        outputs = self._thread.request.infer([view[None]], share_outputs=True)
        return Features(outputs[0][0].copy() if spatial else NO_SPATIAL, outputs[1][0].copy())


def graph_files(model: Model, backbone: BackboneSpec) -> dict[str, bytes]:
    convert(model, backbone)
    return {path.name: path.read_bytes() for path in _graph_paths(backbone)}


def convert(model: Model, backbone: BackboneSpec) -> Path:
    """The cached graph of a backbone, normalisation included.

    Raises NotImplementedError for a network that OpenVINO cannot express.
    """
    structure, weights = _graph_paths(backbone)
    if structure.name in model.held or (structure.exists() and weights.exists()):
        return structure
    if structure in _failures:
        raise NotImplementedError(_failures[structure])
    say(f"Preparing {backbone.name} for this processor. This is done once.")
    import torch

    network = model.network(backbone)
    example = torch.zeros(1, backbone.image_size, backbone.image_size, 3, dtype=torch.uint8)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.export.export(network, (example,))
            graph = ov.convert_model(program, input=[(example.shape, ov.Type.u8)])
    except Exception as error:  # the converter has no common class for its failures
        _failures[structure] = str(error).strip().partition("\n")[0].rstrip(".")
        raise NotImplementedError(_failures[structure]) from error
    with tempfile.TemporaryDirectory() as scratch:
        ov.save_model(graph, Path(scratch, structure.name), compress_to_fp16=False)
        for path in (weights, structure):
            Location.of(path).upload(Path(scratch, path.name))
    return structure


def _graph_paths(backbone: BackboneSpec) -> tuple[Path, Path]:
    stem = cache_folder().path / "openvino" / fingerprint(backbone, ov.__version__, _GRAPH_REVISION)
    return stem.with_suffix(".xml"), stem.with_suffix(".bin")
