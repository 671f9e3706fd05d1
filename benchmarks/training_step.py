"""A training step of `dermoscopy-b4`, augmentation included, beside a stock timm loop.

    python -m benchmarks.training_step [--device D] [--set KEY=VALUE]... [--profile]

It needs neither Ray nor FAISS. On a CPU a batch is four photos, unless `batch_size` is set.
The stock loop has torchvision's transforms in loader processes, and the same precision as ours.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import pandas as pd
import timm
import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.timing import in_turns, processor, spread
from dermray import Tables
from dermray.datasets.synthetic import KINDS, draw_lesion
from dermray.images.sources import open_sources
from dermray.model.runtimes import local_device, usable_cores
from dermray.model.runtimes.torch import arithmetic
from dermray.storage.locations import Location
from dermray.training.data.cases import usable_cases
from dermray.training.data.examples import Examples
from dermray.training.data.photos import PhotoCache
from dermray.training.job import Job
from dermray.training.loop import Loop
from dermray.training.optimization import follow_schedule
from dermray.training.recipe import resolve_recipe

_PHOTOS_A_CLASS = 6
_CPU_BATCH = 4
_GPU_STEPS = 100  # a turn; far more than the loader can prepare while the other side has its own
_ENDLESS = 10**6


def our_loop(photos, recipe, cache, device):
    with open_sources([photos], columns={}) as images:
        cases = usable_cases(images, Tables(), recipe, cache)
        examples = Examples.of(images, cases, pd.Series("train", cases.index))
    unused = Location.of(photos)
    job = Job(recipe, examples, cache, parent=None, out=unused, checkpoint=unused, deadline=None)
    return Loop(job, torch.device(device), print)


def our_steps(loop):
    follow_schedule(loop._optimizer, loop.job.recipe, 0)
    loop.network.train()
    for batch in loop.batches.augmented(loop._draws(0, _ENDLESS), loop.device):
        yield loop._step(loop.network, batch)


def stock_steps(photos, recipe, device, precision):
    network = timm.create_model(recipe.backbone, recipe.pretrained, num_classes=len(KINDS))
    network.to(device).train()
    augment = [
        v2.RandomResizedCrop(recipe.image_size, scale=(recipe.min_scale**2, 1)),
        v2.RandomRotation(180),
        v2.RandomHorizontalFlip(),
        v2.ColorJitter(recipe.brightness, recipe.contrast, recipe.saturation, recipe.hue),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"]),
    ]
    dataset = ImageFolder(photos, v2.Compose(augment))
    loader = torch.utils.data.DataLoader(
        dataset,
        recipe.batch_size,
        sampler=torch.utils.data.RandomSampler(dataset, True, _ENDLESS),
        num_workers=usable_cores(),
        pin_memory=device == "cuda",
    )
    optimizer = torch.optim.SGD(network.parameters(), recipe.learning_rate, momentum=0.9)
    scaler = torch.GradScaler(device, enabled=precision == "fp16")
    for pixels, labels in loader:
        with arithmetic(device, precision):
            loss = torch.nn.functional.cross_entropy(network(pixels.to(device)), labels.to(device))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield loss.item()


def compare(device, settings, repeats=3, profile=False):
    on_cpu = device == "cpu"
    smaller = {"batch_size": _CPU_BATCH} if on_cpu else {}
    recipe = resolve_recipe("dermoscopy-b4", smaller | settings)
    steps = 1 if on_cpu else _GPU_STEPS
    with tempfile.TemporaryDirectory() as scratch:
        photos = Path(scratch)
        for number, kind in enumerate([*KINDS] * _PHOTOS_A_CLASS):
            (photos / kind).mkdir(exist_ok=True)
            draw_lesion(kind, number, size=(600, 450)).save(photos / kind / f"{number}.jpg")
        cache = PhotoCache(photos.name, recipe.image_size, recipe.color_constancy)
        try:
            loop = our_loop(photos, recipe, cache, device)
            ours = our_steps(loop)
            stock = stock_steps(photos, recipe, device, loop.precision)
            seconds = in_turns(
                {
                    "stock": lambda: list(itertools.islice(stock, steps)),
                    "dermray": lambda: list(itertools.islice(ours, steps)),
                },
                repeats,
            )
            if profile:
                with torch.profiler.profile() as profiler:
                    next(ours)
                order = "self_cpu_time_total" if on_cpu else "self_device_time_total"
                print(profiler.key_averages().table(order, row_limit=15))
            ours.close()  # both have photos in hand
            stock.close()
        finally:
            cache.clear()
    print(f"training {recipe.backbone} at {loop.precision}, in batches of {recipe.batch_size}")
    for name, taken in seconds.items():
        print(f"{name}, images a second: {spread(steps * recipe.batch_size / taken)}")
    print(f"rate against stock: {spread(seconds['stock'] / seconds['dermray'])}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=local_device())
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="list our step's costliest parts")
    options = parser.parse_args()
    print(torch.cuda.get_device_name() if options.device == "cuda" else processor())
    settings = dict(setting.split("=", 1) for setting in options.set)
    compare(options.device, settings, options.repeats, options.profile)


if __name__ == "__main__":
    main()
