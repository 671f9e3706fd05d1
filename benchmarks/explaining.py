"""Heat maps: their cost and agreement beside pytorch-grad-cam.

    python -m benchmarks.explaining speed PHOTOS [--model MODEL]
    python -m benchmarks.explaining agreement PHOTOS [--model MODEL]

Both need `pip install grad-cam`, and use EfficientNet-B4 unless given a model.
"""

import io
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import typer
from PIL import Image

import dermray
from benchmarks.models import timing_model
from benchmarks.timing import spread
from dermray.model.color_constancy import shades_of_gray
from dermray.model.overlays import as_png
from dermray.model.runtimes import choose_backend
from dermray.model.views import FULL_VIEWS, render

app = typer.Typer(help=__doc__, add_completion=False)


class Reference(torch.nn.Module):
    """pytorch-grad-cam on the same weights and views, put together without dermray's matrices."""

    def __init__(self, predictor: dermray.Predictor) -> None:
        super().__init__()
        self.spec = predictor.spec
        self.backbone = predictor.model.network(self.spec.members[0].backbone)
        self.last_features = torch.nn.Identity()
        self.weight = torch.tensor(predictor.heads[0].image_weight)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        features, _ = self.backbone(pixels.permute(0, 2, 3, 1))
        side = round(features.shape[1] ** 0.5)
        grid = self.last_features(features.mT.unflatten(2, (side, side)))
        return self.backbone.embed(grid.flatten(2).mT) @ self.weight.T

    def heat(self, data: bytes, target: str) -> np.ndarray:
        from pytorch_grad_cam import GradCAM
        from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

        backbone, photo = self.spec.members[0].backbone, Image.open(io.BytesIO(data))
        if backbone.color_constancy:
            photo = shades_of_gray(photo)[0]
        targets = [ClassifierOutputTarget((self.spec.classes + self.spec.tags).index(target))]
        total, covered = np.zeros((2, photo.height, photo.width))
        with GradCAM(self, [self.last_features]) as grad_cam:
            for view in self.spec.views[:FULL_VIEWS]:  # on a CPU, faster singly than as a batch
                pixels = torch.tensor(np.asarray(render(photo, view, backbone.image_size)))
                [cam] = grad_cam(pixels[None].permute(0, 3, 1, 2).float(), targets)
                upright = np.rot90(cam[:, ::-1] if view.flip else cam, -int(view.angle // 90))
                left, top, right, bottom = map(round, view.box(photo.size))
                total[top:bottom, left:right] += _resized(upright, (right - left, bottom - top))
                covered[top:bottom, left:right] += 1
        return total / np.where(covered, covered, np.nan)


@app.command()
def speed(photos: Path, model: str = "", count: int = 5) -> None:
    """Seconds from a file's bytes to an answer, to an overlay as PNG, and to the peer's map."""
    predictor = dermray.load(model or timing_model())
    reference, target = Reference(predictor), predictor.spec.classes[0]
    contenders: dict[str, Callable[[bytes], object]] = {
        "classify": lambda data: predictor.predict(data, views=FULL_VIEWS),
        "explain": lambda data: as_png(dermray.explain(data, predictor).overlay()),
        "pytorch-grad-cam": lambda data: reference.heat(data, target),
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for path in sorted(photos.glob("*.jpg"))[: count + 1]:
        for name, run in contenders.items():
            started = time.perf_counter()
            run(path.read_bytes())
            seconds[name].append(time.perf_counter() - started)
    classify, explain, peer = (np.array(times[1:]) for times in seconds.values())  # less warm-up
    for name, times in seconds.items():
        print(f"{name}, seconds: {spread(times[1:])}")
    print(f"explain / classify: {spread(explain / classify)}")
    print(f"pytorch-grad-cam / explain: {spread(peer / explain)}")


@app.command()
def agreement(photos: Path, model: str = "", count: int = 5) -> None:
    """Correlation with pytorch-grad-cam where views cover the photo, at fp32 and by default."""
    source = model or timing_model()
    predictors = [dermray.load(source, precision="fp32")]
    if choose_backend(predictors[0].model) != predictors[0].backend:
        predictors.append(dermray.load(source))
    reference, correlations = Reference(predictors[0]), []
    for path in sorted(photos.glob("*.jpg"))[:count]:
        first = dermray.explain(path, predictors[0])
        others = [dermray.explain(path, one, target=first.target) for one in predictors[1:]]
        maps = [explanation.heat for explanation in (first, *others)]
        expected = _resized(reference.heat(path.read_bytes(), first.target), maps[0].shape[::-1])
        covered = ~np.isnan(expected)
        correlations.append(np.corrcoef([heat[covered] for heat in (expected, *maps)])[0, 1:])
    for predictor, values in zip(predictors, np.transpose(correlations), strict=True):
        print(f"{predictor.backend}, correlation: {spread(values, 4)}")


def _resized(values: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    picture = Image.fromarray(values.astype(np.float32))
    return np.asarray(picture.resize(size, Image.Resampling.BILINEAR))


if __name__ == "__main__":
    app()
