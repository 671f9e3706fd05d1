"""Heat maps: their cost and agreement beside pytorch-grad-cam, and how much lies on the lesion.

    python -m benchmarks.explaining speed PHOTOS [--model MODEL]
    python -m benchmarks.explaining agreement PHOTOS [--model MODEL]
    python -m benchmarks.explaining masks PHOTOS MASKS --model MODEL

The first two need `pip install grad-cam`, and use EfficientNet-B4 unless given a model.
"""

import io
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import typer
from PIL import Image

import dermray
from benchmarks.models import timing_model
from benchmarks.timing import spread
from dermray.model.color_constancy import shades_of_gray
from dermray.model.heatmaps import Explainer
from dermray.model.membership import Membership
from dermray.model.overlays import as_png, hotter_half
from dermray.model.runtimes import choose_backend
from dermray.model.spec import sha256
from dermray.model.views import FULL_VIEWS, render
from dermray.vocabulary.patient import Patient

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


@app.command()
def masks(photos: Path, masks: Path, model: str = "starter", count: int | None = None) -> None:
    """The share of heat inside HAM10000's lesion masks, beside maps that never saw the photo."""
    predictor = dermray.load(model)
    explainer = Explainer(predictor)
    membership = Membership.unpack(predictor.model.read(predictor.spec.split_file))

    def shares(path: Path) -> tuple[bool, list[float]]:
        data = (photos / path.name.replace("_segmentation.png", ".jpg")).read_bytes()
        explanation = explainer.explain_photo(predictor.open(data), Patient())
        heat = explanation.heat
        inside = _resized(np.asarray(Image.open(path).convert("L")) / 255, heat.shape[::-1])
        y, x = np.meshgrid(*(np.linspace(-0.5, 0.5, side) for side in heat.shape), indexing="ij")
        blobs = [np.exp(-(x**2 + y**2) / (2 * sigma**2)) for sigma in (1 / 4, 1 / 6)]
        maps = [heat, hotter_half(heat, explanation.seen), *blobs, np.ones_like(heat)]
        trained_on = membership.split_of(sha256(data), None, None) == "train"
        return trained_on, [(one * inside).sum() / (one.sum() or 1) for one in maps]

    with ThreadPoolExecutor(predictor.concurrency) as pool:
        rows = list(pool.map(shares, sorted(masks.glob("*_segmentation.png"))[:count]))
    print("Mean share of heat inside the lesion, with its standard error")
    names = ["raw map", "as drawn", "centred blob, sigma 1/4", "the same, sigma 1/6", "even heat"]
    for title, chosen in [("all", rows), ("not trained on", [r for r in rows if not r[0]])]:
        print(f"{title}: {len(chosen)} photos")
        for name, values in zip(names, np.transpose([row for _, row in chosen]), strict=False):
            print(f"  {name}: {values.mean():.3f} ± {values.std() / len(values) ** 0.5:.3f}")


def _resized(values: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    picture = Image.fromarray(values.astype(np.float32))
    return np.asarray(picture.resize(size, Image.Resampling.BILINEAR))


if __name__ == "__main__":
    app()
