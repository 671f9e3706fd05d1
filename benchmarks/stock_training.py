"""A quarter of an hour of `fast`, beside an hour of fine-tuning as timm's manual shows it.

    python -m benchmarks.stock_training IMAGES HAM10000_metadata.csv OUT [IMAGES LABELS]...

Both start from the same weights, and are judged at one view and without metadata: on the starter's
test lesions, and on any further images. All of the stock loop's time goes on training. It has the
flips and mild crops that a user would choose, and a rate that suits a transformer. OUT keeps both.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
from PIL import Image
from timm.data import create_transform, resolve_model_data_config
from timm.scheduler import CosineLRScheduler
from torch.utils.data import DataLoader, Dataset

import dermray
from benchmarks.agreement import held_out
from benchmarks.ham10000 import split_of, with_splits
from benchmarks.paired import Paired
from benchmarks.timing import processor
from dermray import metrics
from dermray.model.runtimes import usable_cores
from dermray.model.runtimes.torch import arithmetic, cpu_precisions

_OUR_MINUTES, _STOCK_MINUTES = 15, 60
_BATCH = 32
_TICKS = 1000  # of the schedule, which follows the clock


class Photos(Dataset):
    def __init__(self, files, labels, transform):
        self.files, self.labels, self.transform = list(files), list(labels), transform

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.transform(Image.open(self.files[index]).convert("RGB")), self.labels[index]


class StockModel:
    def __init__(self, backbone, size, classes):
        torch.manual_seed(0)
        self.network = timm.create_model(backbone, True, num_classes=classes, img_size=size)
        self._config = resolve_model_data_config(self.network) | {"input_size": (3, size, size)}

    def train(self, files, labels, minutes):
        """Returns the number of images seen."""
        transform = create_transform(
            **self._config, is_training=True, scale=(0.45, 1), vflip=0.5, color_jitter=0.15
        )
        photos = Photos(files, labels, transform)
        loader = DataLoader(photos, _BATCH, shuffle=True, num_workers=usable_cores())
        optimizer = torch.optim.AdamW(self.network.parameters(), 5e-5, weight_decay=0.05)
        schedule = CosineLRScheduler(optimizer, _TICKS, warmup_t=_TICKS // 20)
        self.network.train()
        started, seen = time.monotonic(), 0
        while True:
            for pixels, truth in loader:
                if (done := (time.monotonic() - started) / 60 / minutes) >= 1:
                    return seen
                schedule.step(int(done * _TICKS))
                optimizer.zero_grad()
                with arithmetic("cpu", cpu_precisions()[0]):  # as ours
                    loss = torch.nn.functional.cross_entropy(self.network(pixels), truth)
                loss.backward()
                optimizer.step()
                seen += len(truth)

    @torch.inference_mode()
    def probabilities(self, files):
        self.network.eval()
        loader = DataLoader(Photos(files, files, create_transform(**self._config)), 8)
        return np.concatenate([self.network(pixels).softmax(1) for pixels, _ in loader])


def main(images, table, out, *others):
    with with_splits(table) as tables:
        model = dermray.train(images, Path(out, "fast"), tables, settings={"minutes": _OUR_MINUTES})
    classes, backbone = pd.Index(model.spec.classes), model.spec.members[0].backbone
    test_cases = held_out(model, [(images, table), *zip(others[::2], others[1::2], strict=True)])
    files, truth = test_cases["file"].tolist(), classes.get_indexer(test_cases["label"])
    names = pd.Index([file.stem for file in files], name="image_id")

    cases = pd.read_csv(table)
    cases["file"] = [Path(images, f"{name}.jpg") for name in cases["image_id"]]
    cases = cases[cases["file"].map(Path.exists) & (cases["lesion_id"].map(split_of) == "train")]
    labels = classes.get_indexer(cases["dx"])
    if not (kept := Path(out, "stock.csv")).exists():
        peer = StockModel(backbone.name, backbone.image_size, len(classes))
        print(f"The stock loop saw {peer.train(cases['file'], labels, _STOCK_MINUTES):,} images.")
        pd.DataFrame(peer.probabilities(files), names, classes).to_csv(kept)
    stock = pd.read_csv(kept, index_col="image_id").loc[names, classes].to_numpy()
    balanced = stock / np.bincount(labels)
    balanced /= balanced.sum(axis=1, keepdims=True)

    predictions = dermray.load(model).predict(files, views=1)
    ours = np.array([list(prediction.probabilities.values()) for prediction in predictions])
    paired = Paired(truth, test_cases["lesion_id"].fillna(test_cases["file"]).map(str))
    print(f"{processor()}; {len(files)} images")
    error = metrics.calibration_error(truth, ours)
    print(f"fast: {paired.figures(ours)}, calibration error {error:.3f}")
    for name, theirs in [("stock", stock), ("stock, divided by class frequency", balanced)]:
        print(f"{name}: {paired.figures(theirs)}\n  fast less that: {paired.change(ours, theirs)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
