"""A backbone's weights as safetensors: whole, or as small differences from the hub's."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from dermray.errors import UserError
from dermray.model.backbone import Backbone, hub_weights, pretrained_config
from dermray.model.spec import BackboneSpec, sha256

_STEP = ".step"  # suffix of the tensor that scales a matrix's int8 differences, row by row


def pack(
    backbone: Backbone, spec: BackboneSpec, compact: bool = False
) -> tuple[BackboneSpec, bytes]:
    """The weights file, and the spec with its hashes filled in.

    A compact file leaves out the matrices that equal the hub's, and rounds the others' change.
    """
    tensors = {name: value.cpu() for name, value in backbone.net.state_dict().items()}
    if compact:
        base = Backbone(spec.name, spec.image_size, pretrained=True).net.state_dict()
        for name in [name for name, value in tensors.items() if value.ndim in (2, 4)]:
            if (change := tensors.pop(name) - base[name]).any():
                tensors[name], tensors[name + _STEP] = _round_to_int8(change)
    data = safetensors.torch.save({name: value.contiguous() for name, value in tensors.items()})
    hashes = {"weights_sha256": sha256(data), "base_sha256": _hub_sha256(spec) if compact else None}
    return spec.model_copy(update=hashes), data


def unpack(spec: BackboneSpec, data: bytes) -> Backbone:
    """The backbone that `pack` stored, ready for inference."""
    compact = spec.base_sha256 is not None
    if compact and _hub_sha256(spec) != spec.base_sha256:
        raise UserError(
            f"The weights of {spec.name} in {hub_weights(spec.name)} are not those that this model "
            "was trained from. Delete that file to download it again."
        )
    backbone = Backbone(spec.name, spec.image_size, pretrained=compact)
    tensors = safetensors.torch.load(data)
    if compact:
        base = backbone.net.state_dict()
        for name in [name.removesuffix(_STEP) for name in tensors if name.endswith(_STEP)]:
            tensors[name] = base[name] + tensors[name] * tensors.pop(name + _STEP)
        tensors = base | tensors
    backbone.net.load_state_dict(tensors)
    return backbone.eval()


def pack_published(name: str) -> tuple[BackboneSpec, bytes]:
    """A published backbone as it is. `NAME@224` sets its image size."""
    name, _, size = name.partition("@")
    if size and not size.isdecimal():
        raise UserError(f"{size!r} is not an image size. Write, for example, timm:{name}@224.")
    if not any(map(pretrained_config(name).get, ("hf_hub_id", "url"))):
        raise UserError(f"timm has no published weights for {name!r}.")
    backbone = Backbone(name, int(size) if size else None, pretrained=True)
    return pack(backbone, backbone.describe(color_constancy=False))


def _round_to_int8(change: Tensor) -> tuple[Tensor, Tensor]:
    step = change.abs().amax(dim=tuple(range(1, change.ndim)), keepdim=True).clamp(min=1e-12) / 127
    return (change / step).round().to(torch.int8), step


def _hub_sha256(spec: BackboneSpec) -> str:
    if (file := hub_weights(spec.name)) is None:
        raise UserError(f"{spec.name} is not on the model hub, so it cannot be stored compactly.")
    return sha256(Path(file).read_bytes())
