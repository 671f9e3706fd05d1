"""The network that is trained: a backbone, a dense layer over metadata, and one linear output."""

import numpy as np
import pandas as pd
import torch
from timm.layers import PatchDropout
from timm.models import VisionTransformer, group_parameters
from torch import Tensor, nn

from dermray.data.diagnoses import map_to_classes
from dermray.errors import UserError
from dermray.model.backbone import Backbone
from dermray.model.folder import Model
from dermray.model.head import Head, unpack_head
from dermray.model.metadata import MetadataEncoding
from dermray.model.weights import load_backbone
from dermray.training.examples import Examples
from dermray.training.recipe import Recipe

_HIDDEN = 32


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
        with torch.no_grad():
            self.output.weight.zero_()
            self.output.bias.zero_()
            frequencies = torch.from_numpy(examples.tag_frequencies())
            self.output.bias[len(examples.classes) :] = frequencies.logit()
            if parent:
                self._inherit(parent, examples)
        if recipe.pretrained or parent:
            layers = self.layers()
            for layer in layers[: round(recipe.frozen * len(layers))]:
                for parameter in layer:
                    parameter.requires_grad_(False)

    def forward(self, views: Tensor, metadata: Tensor) -> Tensor:
        _, embeddings = self.backbone(views)
        with torch.autocast(views.device.type, enabled=False):
            joined = torch.cat([embeddings, self.hidden(metadata).relu()], dim=1)
            return self.output(joined)

    def layers(self) -> list[list[nn.Parameter]]:
        """The backbone's parameters, layer by layer from the input."""
        net = self.backbone.net
        groups = group_parameters(net, net.group_matcher(coarse=False), return_values=True)
        return [groups[depth] for depth in sorted(groups)]

    def drop_patches(self, share: float) -> None:
        """Train a vision transformer on only some of each view's patches."""
        if isinstance(net := self.backbone.net, VisionTransformer):
            net.patch_drop = PatchDropout(share, net.num_prefix_tokens).train(self.training)

    def prefer_plain_attention(self) -> None:
        """On CPUs the fused kernel's backward pass is far slower than plain matrix products."""
        for module in self.modules():
            if hasattr(module, "fused_attn"):
                module.fused_attn = False  # type: ignore[assignment]

    def weights(self) -> dict[str, Tensor]:
        return {name: value.to("cpu", copy=True) for name, value in self.state_dict().items()}

    def average_with(self, weights: dict[str, Tensor]) -> None:
        """Move halfway to `weights` in what a parent hands down: its backbone and classes."""
        for name, own in self.state_dict().items():
            if name.startswith("backbone.") and own.is_floating_point():
                own.lerp_(weights[name].to(own), 0.5)
            elif name == "output.weight":
                inherited = weights[name][:, :-_HIDDEN].to(own)
                own[:, :-_HIDDEN].lerp_(inherited, 0.5 * inherited.any(dim=1, keepdim=True))

    def head(self) -> Head:
        def array(tensor: Tensor) -> np.ndarray:
            return tensor.detach().cpu().numpy()

        image, metadata = np.split(array(self.output.weight), [self.backbone.width], axis=1)
        return Head(
            image,
            array(self.hidden.weight),
            array(self.hidden.bias),
            metadata,
            array(self.output.bias),
        )

    def _inherit(self, parent: Model, examples: Examples) -> None:
        """Take the parent's backbone, and its weights for the classes that it knew already."""
        from timm.models.vision_transformer import checkpoint_filter_fn

        member, net = parent.spec.members[0], self.backbone.net
        if member.backbone.name != self.backbone.name:
            raise UserError(
                f"init has the backbone {member.backbone.name}, so leave backbone unset."
            )
        weights = load_backbone(parent, member.backbone).net.state_dict()
        if (
            isinstance(net, VisionTransformer)
            and member.backbone.image_size != self.backbone.image_size
        ):
            weights = checkpoint_filter_fn(weights, net)  # resamples the position embedding
        net.load_state_dict(weights)
        if parent.spec.classes and examples.classes:
            head, _ = unpack_head(parent.read(member.head_file))
            matches = map_to_classes(pd.Series(examples.classes), parent.spec.classes).dropna()
            for index, name in matches.items():
                row = head.image_weight[parent.spec.classes.index(name)]
                self.output.weight[index, : self.backbone.width] = torch.tensor(row)
