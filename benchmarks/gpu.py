"""Checks the torch runtime against the CPU's fp32 answers, and times it beside a stock loop.

    python -m benchmarks.gpu [--photos DIR] [--model M] [--images N] [--device D]

It needs neither Ray nor FAISS. The stock loop is eager autocast, with CPU workers decoding.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.models import timing_model
from benchmarks.peers import stock_views
from dermray.data.synthetic import KINDS, draw_lesion
from dermray.model.folder import open_model
from dermray.model.novelty import unit_length
from dermray.model.predictor import Predictor
from dermray.model.runtimes import choose_backend, local_device, usable_cores
from dermray.model.runtimes.torch import arithmetic
from dermray.model.views import FULL_VIEWS
from dermray.model.weights import load_backbone

_CHECKED = 8
_STOCK_IMAGES_A_BATCH = 6


class StockViews(torch.utils.data.Dataset):
    def __init__(self, files, spec):
        self.files, self.spec = files, spec

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        pixels = np.asarray(Image.open(self.files[index]).convert("RGB"))
        return stock_views(pixels, self.spec.views[:FULL_VIEWS], self.spec.members[0].backbone)


def stock_loop(model, backend, files):
    network = load_backbone(model, model.spec.members[0].backbone).to(backend.device)
    loader = torch.utils.data.DataLoader(
        StockViews(files, model.spec),
        _STOCK_IMAGES_A_BATCH,
        num_workers=usable_cores(),
        pin_memory=backend.device == "cuda",
        persistent_workers=True,
    )

    def run():
        with torch.inference_mode(), arithmetic(backend.device, backend.precision):
            for views in loader:
                planar = views.flatten(0, 1).to(backend.device).permute(0, 3, 1, 2).contiguous()
                network(planar.permute(0, 2, 3, 1))[1].cpu()

    return run


def check(predictor, files):
    exact = Predictor(predictor.model, choose_backend(predictor.model, "torch", "fp32", "cpu"))
    pairs = list(zip(*(p.predict(files, views=2) for p in (predictor, exact)), strict=True))
    cosine = min(unit_length(a.embedding) @ unit_length(b.embedding) for a, b in pairs)
    gap = max(
        abs(a.probabilities[k] - b.probabilities[k]) for a, b in pairs for k in a.probabilities
    )
    print(f"against the CPU: least cosine {cosine:.5f}, greatest change of probability {gap:.4f}")
    if cosine < 0.999 or gap > 0.02:
        raise SystemExit("The answers differ.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of JPEGs; by default, drawn ones")
    parser.add_argument("--model", help="by default, EfficientNet-B4 at 380 px")
    parser.add_argument("--images", type=int, default=600)
    parser.add_argument("--device", default=local_device())
    options = parser.parse_args()
    model = open_model(options.model or timing_model())
    backend = choose_backend(model, "torch", device=options.device)
    print(backend, torch.cuda.get_device_name() if backend.device == "cuda" else "")
    with tempfile.TemporaryDirectory() as scratch:
        if not options.photos:
            for number, kind in zip(range(_CHECKED), itertools.cycle(KINDS)):
                draw_lesion(kind, number, size=(600, 450)).save(f"{scratch}/{number}.jpg")
        photos = sorted((options.photos or Path(scratch)).glob("*.jpg"))
        files = list(itertools.islice(itertools.cycle(photos), options.images))
        predictor = Predictor(model, backend)
        check(predictor, photos[:_CHECKED])
        loops = (
            lambda: predictor.predict(files, views=FULL_VIEWS),
            stock_loop(model, backend, files),
        )
        rates = [[len(files) / _seconds(loop) for loop in loops] for _ in range(4)][1:]  # once warm
    for ours, stock in rates:
        print(f"dermray {ours:.1f}, stock {stock:.1f} images a second")
    print(f"ratio {statistics.median(ours / stock for ours, stock in rates):.2f}")


def _seconds(loop):
    started = time.perf_counter()
    loop()
    return time.perf_counter() - started


if __name__ == "__main__":
    main()
