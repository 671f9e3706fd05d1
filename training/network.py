"""The network that is trained: a backbone, a dense layer over metadata, and one linear output."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from timm.models import VisionTransformer, group_parameters
from torch import Tensor, nn

from dermray.errors import UserError
from dermray.model.backbone import Backbone
from dermray.model.folder import Model
from dermray.model.head import Head, unpack_head
from dermray.model.metadata import MetadataEncoding
from dermray.model.outline import CELLS
from dermray.model.spec import ModelSpec
from dermray.training.data.examples import Examples
from dermray.training.recipe import Recipe
from dermray.vocabulary.diagnoses import map_to_classes

_HIDDEN = 32


class Patches(NamedTuple):
    """What the network makes of each patch that it saw."""

    cells: Tensor  # (views, patches, cells): logits of lying on the lesion
    evidence: Tensor  # (views, patches, outputs); its mean over patches is the image's logits
    places: Tensor | None  # (views, patches) on the grid, if some patches were dropped
    grid: int  # patches in a whole view


class Outputs(NamedTuple):
    logits: Tensor
    patches: Patches | None  # only if there are masks to learn from


class _PatchDropout(nn.Module):
    """Keeps a random share of a transformer's patches, and remembers which."""

    def __init__(self, prefix: int) -> None:
        super().__init__()
        self.share, self._prefix = 0.0, prefix
        self.places: Tensor | None = None
        self.grid = 0

    def forward(self, tokens: Tensor) -> Tensor:
        self.places, self.grid = None, tokens.shape[1] - self._prefix
        if not (self.training and self.share):
            return tokens
        order = torch.rand(len(tokens), self.grid, device=tokens.device).argsort()
        self.places = order[:, : max(1, int(self.grid * (1 - self.share)))]
        kept = tokens.take_along_dim(self._prefix + self.places[..., None], dim=1)
        return torch.cat([tokens[:, : self._prefix], kept], dim=1)


class Network(nn.Module):
    def __init__(
        self, recipe: Recipe, examples: Examples, encoding: MetadataEncoding, parent: Model | None
    ) -> None:
        super().__init__()
        options = {"drop_path_rate": recipe.drop_path} if recipe.drop_path else {}
        pretrained = recipe.pretrained and parent is None
        self.backbone = Backbone(recipe.backbone, recipe.image_size, pretrained, **options)
        self.hidden = nn.Linear(encoding.width, _HIDDEN)
        self.output = nn.Linear(
            self.backbone.width + _HIDDEN, len(examples.classes + examples.tags)
        )
        self.outline: nn.Linear | None = None
        if examples.has_masks and self.backbone.pooled:
            self.outline = nn.Linear(self.backbone.width, CELLS**2)
        self._classes, self._dropout = len(examples.classes), None
        if isinstance(net := self.backbone.net, VisionTransformer):
            self._dropout = _PatchDropout(net.num_prefix_tokens)
            net.add_module("patch_drop", self._dropout)
        with torch.no_grad():
            self.output.weight.zero_()
            self.output.bias.zero_()
            frequencies = torch.from_numpy(examples.tag_frequencies())
            self.output.bias[len(examples.classes) :] = frequencies.logit()
            if parent:
                self._inherit(parent, examples, encoding)
        if recipe.pretrained or parent:
            layers = self.layers()
            for layer in layers[: round(recipe.frozen * len(layers))]:
                for parameter in layer:
                    parameter.requires_grad_(False)

    def forward(self, views: Tensor, metadata: Tensor) -> Outputs:
        features, embeddings = self.backbone(views)
        with torch.autocast(views.device.type, enabled=False):
            logits = self.output(torch.cat([embeddings, self.hidden(metadata).relu()], dim=1))
        if self.outline is None or not self.training:
            return Outputs(logits, None)
        evidence = features @ self.output.weight[:, :-_HIDDEN].T
        dropout = self._dropout
        kept = (dropout.places, dropout.grid) if dropout else (None, features.shape[1])
        return Outputs(logits, Patches(self.outline(features).float(), evidence.float(), *kept))

    def layers(self) -> list[list[nn.Parameter]]:
        """The backbone's parameters, layer by layer from the input."""
        net = self.backbone.net
        groups = group_parameters(net, net.group_matcher(coarse=False), return_values=True)
        return [groups[depth] for depth in sorted(groups)]

    def drop_patches(self, share: float) -> None:
        """Train a vision transformer on only some of each view's patches."""
        if self._dropout:
            self._dropout.share = share

    def prefer_plain_attention(self) -> None:
        """On CPUs the fused kernel's backward pass is far slower than plain matrix products."""
        for module in self.modules():
            if hasattr(module, "fused_attn"):
                module.fused_attn = False  # type: ignore[assignment]

    def weights(self) -> dict[str, Tensor]:
        return {name: value.to("cpu", copy=True) for name, value in self.state_dict().items()}

    def average_with(self, weights: dict[str, Tensor]) -> None:
        """Move halfway back to what a parent handed down, but for the outputs that it lacked."""
        halves = 0.5 * weights["output.weight"].any(dim=1)
        shares = {"output.weight": halves[:, None], "output.bias": halves}
        for name, own in self.state_dict().items():
            if own.is_floating_point():
                own.lerp_(weights[name].to(own), shares.get(name, torch.tensor(0.5)).to(own))

    def head(self) -> Head:
        def array(tensor: Tensor) -> np.ndarray:
            return tensor.detach().cpu().numpy()

        image, metadata = np.split(array(self.output.weight).copy(), [self.backbone.width], axis=1)
        if self._classes:  # what all classes share changes no answer, but would tint heat maps
            image[: self._classes] -= image[: self._classes].mean(axis=0)
        outline = None
        if self.outline:
            outline = array(torch.column_stack([self.outline.weight, self.outline.bias]))
        return Head(
            image,
            array(self.hidden.weight),
            array(self.hidden.bias),
            metadata,
            array(self.output.bias),
            outline=outline,
        )

    def _inherit(self, parent: Model, examples: Examples, encoding: MetadataEncoding) -> None:
        """Take the parent's backbone, and its head for the classes and tags that it knew."""
        from timm.models.vision_transformer import checkpoint_filter_fn

        member, net = parent.spec.members[0], self.backbone.net
        if member.backbone.name != self.backbone.name:
            raise UserError(
                f"init has the backbone {member.backbone.name}, so leave backbone unset."
            )
        weights = parent.network(member.backbone).net.state_dict()
        if (
            isinstance(net, VisionTransformer)
            and member.backbone.image_size != self.backbone.image_size
        ):
            weights = checkpoint_filter_fn(weights, net)  # resamples the position embedding
        net.load_state_dict(weights)
        if not parent.spec.predicts:
            return
        head, _ = unpack_head(parent.read(member.head_file))
        ours, theirs = _shared_outputs(examples, parent.spec)
        self.output.weight[ours, :-_HIDDEN] = torch.tensor(head.image_weight[theirs])
        self.output.bias[ours] = torch.tensor(head.bias[theirs])
        if self.outline and head.outline is not None:
            self.outline.weight.copy_(torch.tensor(head.outline[:, :-1]))
            self.outline.bias.copy_(torch.tensor(head.outline[:, -1]))
        if member.metadata == encoding:
            self.hidden.weight.copy_(torch.tensor(head.hidden_weight))
            self.hidden.bias.copy_(torch.tensor(head.hidden_bias))
            self.output.weight[ours, -_HIDDEN:] = torch.tensor(head.metadata_weight[theirs])


def _shared_outputs(examples: Examples, parent: ModelSpec) -> tuple[list[int], list[int]]:
    """The places of the classes and tags that both models have: ours, and then the parent's."""
    places = np.full(len(examples.classes), -1)
    if examples.classes and parent.classes:
        names = map_to_classes(pd.Series(examples.classes), parent.classes)
        places = pd.Index(parent.classes).get_indexer(names)
    tags = pd.Index(parent.tags).get_indexer(list(examples.tags))
    places = np.append(places, np.where(tags < 0, -1, tags + len(parent.classes)))
    return np.flatnonzero(places >= 0).tolist(), places[places >= 0].tolist()
