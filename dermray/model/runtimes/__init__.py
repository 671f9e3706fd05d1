"""What runs a backbone: OpenVINO on CPUs, torch on GPUs and wherever OpenVINO cannot."""

import os
import platform
import shutil
from collections.abc import Container
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, Protocol, cast, get_args

import numpy as np
from PIL import Image

from dermray.console import warn
from dermray.errors import UserError, require_known
from dermray.model.folder import Model
from dermray.model.gpus import why_cuda_is_unusable
from dermray.model.runtimes.features import Features, Viewer
from dermray.model.spec import BackboneSpec
from dermray.model.views import View

RuntimeName = Literal["auto", "torch", "openvino"]
Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


class Runtime(Protocol):
    capacity: int  # how many views it works on at once
    renders_on_device: bool  # then each call for views sends it the whole photo

    def submit(self, view: np.ndarray, spatial: bool = False) -> Future[Features]:
        """Queue one uint8 view of shape (side, side, 3). Any thread may call this."""

    def viewer(self, picture: Image.Image, spatial: Container[View] = ()) -> Viewer:
        """Take a picture once. The function that is returned makes and queues views of it.

        The views in `spatial` keep their spatial features.
        """


@dataclass(frozen=True)
class Backend:
    """A settled choice of runtime, device and arithmetic."""

    runtime: str
    device: str
    precision: str

    def __str__(self) -> str:
        library = "OpenVINO" if self.runtime == "openvino" else "torch"
        return f"{library} on {self.device.upper()} at {self.precision}"

    def on_this_machine(self, model: Model) -> "Backend":
        """A worker's processor need not be its driver's. Without bf16 it takes fp32."""
        if self.device != "cpu" or self.precision == "fp32":
            return self
        return choose_backend(model, cast(RuntimeName, self.runtime), "auto", "cpu", self.precision)

    def start(self, model: Model, backbone: BackboneSpec, threads: int) -> Runtime:
        if self.runtime == "openvino":
            from dermray.model.runtimes.openvino import OpenVinoRuntime

            return OpenVinoRuntime(model, backbone, self.precision, threads)
        from dermray.model.runtimes.torch import TorchRuntime

        return TorchRuntime(model, backbone, self.device, self.precision)

    def portable(self, model: Model) -> Model:
        """The model in memory, with what this backend needs on a machine that has none of it."""
        names = model.spec.files()
        held: dict[str, bytes] = {}
        for backbone in (member.backbone for member in model.spec.members):
            if self.runtime == "openvino":
                from dermray.model.runtimes.openvino import graph_files

                held |= graph_files(model, backbone)
            if self.runtime == "openvino" and backbone.pooled:  # others' heat maps need torch
                names.discard(backbone.weights_file)
            elif backbone.base_sha256:  # a worker may not reach the hub
                held |= model.whole_weights(backbone)
        return Model(model.spec, held=held | {name: model.read(name) for name in names})


def usable_cores() -> int:
    """Those that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):  # there is no container, or its quota is `max`
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores or 1, quota // period)
    return cores or 1


def local_device() -> str:
    """`cuda`, `mps` or `cpu`. torch is slow to import, so is asked only if there may be a GPU."""
    if platform.system() == "Darwin":
        import torch

        return "mps" if torch.backends.mps.is_available() else "cpu"
    if not shutil.which("nvidia-smi"):
        return "cpu"
    if fault := why_cuda_is_unusable():
        warn(f"This machine's GPU cannot be used: {fault}.")
    return "cpu" if fault else "cuda"


def choose_backend(
    model: Model,
    runtime: RuntimeName = "auto",
    precision: Precision = "auto",
    device: str | None = None,
    preferred: str | None = None,
) -> Backend:
    """The fastest backend that fits the request, for `device` or else for this machine.

    `preferred` is the precision that `auto` takes where it is on offer.
    """
    for name, value, kind in [
        ("runtime", runtime, RuntimeName),
        ("precision", precision, Precision),
    ]:
        require_known(name, value, get_args(kind))
    device = "cpu" if runtime == "openvino" else device or local_device()
    if device == "cpu" and runtime != "torch" and _converts(model, required=runtime == "openvino"):
        from dermray.model.runtimes import openvino

        runtime, offered = "openvino", openvino.precisions()
    elif device == "cpu":
        from dermray.model.runtimes import torch

        runtime, offered = "torch", torch.cpu_precisions()
    else:
        runtime, offered = "torch", ["fp16", "bf16", "fp32"]
    if precision not in ("auto", *offered):
        raise UserError(
            f"{runtime} has no {precision} arithmetic on this {device.upper()}. "
            f"Choose from: {', '.join(offered)}."
        )
    chosen = next(name for name in (precision, preferred, *offered) if name in offered)
    return Backend(runtime, device, str(chosen))


def _converts(model: Model, required: bool) -> bool:
    """Whether OpenVINO can run this model, which is converted here unless it was before."""
    try:
        if not find_spec("openvino"):
            raise NotImplementedError("it is not installed")
        from dermray.model.runtimes.openvino import convert

        for member in model.spec.members:
            convert(model, member.backbone)
    except NotImplementedError as error:
        if required:
            raise UserError(f"OpenVINO cannot run this model: {error}. Use torch.") from None
        _report_fallback(str(error))
        return False
    return True


@cache
def _report_fallback(reason: str) -> None:
    """Cached, so that it is said once however often a backend is chosen."""
    warn(f"Using torch, which is slower, as OpenVINO cannot run this model: {reason}.")
