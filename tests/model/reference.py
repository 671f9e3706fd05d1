"""The paper's steps, one after another in plain fp32 torch, as the measure of the fast path.

It shares no arithmetic with the product: only the weights and the numbers in `model.json`.
"""

import math

import safetensors.torch
import torch
from PIL import Image, ImageOps
from torch.nn import functional
from torchvision.transforms.functional import pil_to_tensor

from dermray.model.folder import open_model


class Reference:
    def __init__(self, model):
        model = open_model(model)
        self.spec, (self.member,) = model.spec, model.spec.members
        self.net = model.network(self.member.backbone).net
        self.head = safetensors.torch.load(model.read(self.member.head_file))

    def predict(self, path, age=None, sex=None, site=None):
        """Class probabilities over ten views, and the first view's embedding."""
        seen = self.look(path)
        return self.judge(seen, age, sex, site).mean(axis=0), seen[0][0].numpy()

    @torch.no_grad()
    def look(self, path):
        """The ten views' embeddings, the photo's size and its colour gains."""
        backbone, views = self.member.backbone, self.spec.views[:10]
        original = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        size = [round(side * 1024 / max(original.size)) for side in original.size[::-1]]
        photo, gains = _resize(pil_to_tensor(original).float(), size), torch.ones(3)
        if backbone.color_constancy:
            light = photo.double().pow(6).mean(dim=(1, 2)).pow(1 / 6).float()
            gains = light.norm() / math.sqrt(3) / light
            photo = (photo * gains[:, None, None]).clamp(0, 255)

        batch = torch.stack([_view(photo, view, backbone.image_size) for view in views]) / 255
        mean, std = (
            torch.tensor(values)[:, None, None] for values in (backbone.mean, backbone.std)
        )
        features = self.net.forward_features((batch - mean) / std)
        if features.ndim == 3:
            embeddings = features[:, self.net.num_prefix_tokens :].mean(dim=1)
        else:
            embeddings = features.mean(dim=(2, 3))
        return embeddings, original.size, gains

    def judge(self, seen, age=None, sex=None, site=None):
        """Each view's class probabilities."""
        (embeddings, size, gains), views = seen, self.spec.views[:10]
        metadata = torch.tensor(
            [self._metadata(age, sex, site, size, gains, view) for view in views]
        )
        head, calibration = self.head, self.member.calibration
        hidden = functional.linear(metadata, head["hidden_weight"], head["hidden_bias"]).relu()
        weight = torch.cat([head["image_weight"], head["metadata_weight"]], dim=1)
        logits = functional.linear(torch.cat([embeddings, hidden], dim=1), weight, head["bias"])
        logits = logits[:, : len(self.spec.classes)] / calibration.temperature
        return (logits + torch.tensor(calibration.bias)).softmax(dim=1).numpy()

    def _metadata(self, age, sex, site, size, gains, view):
        encoding = self.member.metadata
        vector = [0 if age is None else 1 if age >= limit else -1 for limit in range(5, 91, 5)]
        vector.append({"male": 1, "female": -1, None: 0}[sex])
        vector += [site == name for name in encoding.sites]
        measured = [*map(math.log2, size), *gains.tolist(), view.scale, view.shift_x, view.shift_y]
        for value, (low, high) in zip(measured, encoding.ranges, strict=False):
            clipped = min(max(value, low), high)
            vector.append(0 if low == high else (2 * clipped - low - high) / (high - low))
        return [float(value) for value in vector]


def _resize(photo, size):
    return functional.interpolate(photo[None], size, mode="bicubic", antialias=True)[0].clamp(
        0, 255
    )


def _view(photo, view, pixels):
    height, width = photo.shape[1:]
    down, across = (min(round(view.scale * min(height, width)), side) for side in (height, width))
    top = round((height - down) * (1 + view.shift_y) / 2)
    left = round((width - across) * (1 + view.shift_x) / 2)
    square = _resize(photo[:, top : top + down, left : left + across], (pixels, pixels))
    square = square.rot90(int(view.angle) // 90, dims=(1, 2))
    return square.flip(2) if view.flip else square
