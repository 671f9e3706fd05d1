"""Any timm network, or torchvision's AlexNet, as a map from pixels to features."""

import re
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from dermray.errors import UserError, suggestion
from dermray.model.spec import BackboneSpec

ALEXNET = "alexnet"
_LONGEST_WAIT_SECONDS = 24 * 3600


class Backbone(nn.Module):
    """Takes uint8 views (batch, side, side, 3), and gives spatial features and the embedding.

    The features are (batch, positions, channels), row by row over a square grid.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, name: str, image_size: int | None = None, pretrained: bool = False, **options: Any
    ) -> None:
        super().__init__()
        self.name = name
        self.net: Any = _create(name, image_size, pretrained, options)
        config = self.net.pretrained_cfg
        self.image_size: int = image_size or config["input_size"][-1]
        self.width: int = getattr(self.net, "head_hidden_size", self.net.num_features)
        # Some networks have learned layers between their last features and their classifier.
        self.pooled: bool = self.width == self.net.num_features
        for statistic in ("mean", "std"):
            levels = 255 * torch.tensor(config[statistic]).view(1, 3, 1, 1)
            self.register_buffer(statistic, levels, persistent=False)

    def forward(self, views: Tensor) -> tuple[Tensor, Tensor]:
        pixels = (views.permute(0, 3, 1, 2).float() - self.mean) / self.std
        features = self.net.forward_features(pixels)
        if features.ndim == 3:
            features = features[:, getattr(self.net, "num_prefix_tokens", 0) :]
        elif getattr(self.net, "output_fmt", None) == "NHWC":
            features = features.flatten(1, 2)
        else:
            features = features.permute(0, 2, 3, 1).flatten(1, 2)
        return features, self.embed(features)

    def embed(self, features: Tensor) -> Tensor:
        if self.pooled:
            return features.float().mean(dim=1)
        side = round(int(features.shape[1]) ** 0.5)
        grid = features.unflatten(1, (side, side))
        if getattr(self.net, "output_fmt", None) != "NHWC":
            grid = grid.permute(0, 3, 1, 2)
        return self.net.forward_head(grid, pre_logits=True).float()

    def describe(self, color_constancy: bool) -> BackboneSpec:
        """Its settings, less the hashes of the weights. Runs it once, which checks the size."""
        blank = torch.zeros(1, self.image_size, self.image_size, 3, device=self.mean.device)
        try:
            with torch.no_grad(), FlopCounterMode(display=False) as counter:
                self.eval()(blank)
        except (RuntimeError, AssertionError) as error:
            raise UserError(f"{self.name} cannot take {self.image_size} pixels: {error}") from None
        return BackboneSpec(
            name=self.name,
            image_size=self.image_size,
            color_constancy=color_constancy,
            mean=self.net.pretrained_cfg["mean"],
            std=self.net.pretrained_cfg["std"],
            width=self.width,
            pooled=self.pooled,
            gflops=round(counter.get_total_flops() / 1e9, 3),
        )


def pretrained_config(name: str) -> dict[str, Any]:
    """What timm records about a backbone's published weights."""
    if name == ALEXNET:
        return _AlexNet.pretrained_cfg
    try:
        config = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # a known network with an unknown tag
        config = None
    if config is None:
        raise UserError(
            f"timm has no backbone {name!r}. {suggestion(name, timm.list_pretrained())}"
        )
    return config.to_dict()


def has_layer_norm(name: str) -> bool:
    """True of transformers and of ConvNeXt, which need far gentler rates than other networks."""
    with torch.device("meta"):
        layers = _create(name, None, False, {}).modules()
    return any(re.match("LayerNorm|RmsNorm", type(layer).__name__) for layer in layers)


def hub_weights(name: str) -> str | None:
    """The path of a backbone's published weights. The hub is asked only if they are not here."""
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    # The hub's HTTP library overflows on a timeout of weeks, which people set to mean "never".
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_WAIT_SECONDS)
    if not (repository := pretrained_config(name).get("hf_hub_id")):
        return None
    if isinstance(cached := try_to_load_from_cache(repository, "model.safetensors"), str):
        return cached
    try:
        return hf_hub_download(repository, "model.safetensors")
    except Exception as error:  # the hub's client raises its HTTP library's errors as well
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"Could not download {repository} from the model hub: {reason}") from None


def fetch_weights(name: str) -> None:
    """Download a backbone's published weights, unless they are here."""
    if name != ALEXNET:
        hub_weights(name)
        return
    try:
        _AlexNet(pretrained=True)
    except OSError as error:
        raise UserError(
            f"Could not download AlexNet's weights from PyTorch: {error}. Set pretrained=false, "
            "or another backbone."
        ) from None


def _create(name: str, image_size: int | None, pretrained: bool, options: dict[str, Any]) -> Any:
    if name == ALEXNET:
        return _AlexNet(pretrained)
    config = pretrained_config(name)  # which also refuses an unknown name
    if image_size and config.get("fixed_input_size"):
        options["img_size"] = image_size
    if pretrained and (file := hub_weights(name)):
        options["pretrained_cfg_overlay"] = {"file": file, "custom_load": False}
    try:
        return timm.create_model(name, pretrained=pretrained, num_classes=0, **options)
    except TypeError as error:
        if "drop_path_rate" not in str(error):
            raise
        raise UserError(f"{name} has no blocks to skip, so set drop_path=0.") from None


class _AlexNet(nn.Module):
    """torchvision's AlexNet behind the part of timm's interface that `Backbone` uses."""

    num_features = 256
    head_hidden_size = 4096
    pretrained_cfg: dict[str, Any] = {  # noqa: RUF012
        "input_size": (3, 224, 224),
        "mean": timm.data.IMAGENET_DEFAULT_MEAN,
        "std": timm.data.IMAGENET_DEFAULT_STD,
    }

    def __init__(self, pretrained: bool) -> None:
        from torchvision.models import alexnet

        super().__init__()
        net = alexnet(weights="DEFAULT" if pretrained else None)
        self.features = net.features
        self.dense = nn.Sequential(net.avgpool, nn.Flatten(), *net.classifier[:-1])

    def forward_features(self, pixels: Tensor) -> Tensor:
        return self.features(pixels)

    def forward_head(self, features: Tensor, pre_logits: bool) -> Tensor:
        return self.dense(features)

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        return {"blocks": r"^features\.(\d+)"}
