"""What each choice in the `fast` recipe is worth, from small runs that differ in that one choice.

    python -m benchmarks.recipes IMAGES HAM10000_metadata.csv OUT [KEY=VALUE]...

Each run is one epoch at 112 pixels, with the same images in the same order, and is judged at one
view on the starter's test lesions. OUT keeps the runs' answers, so more changes can be added later.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.paired import Paired
from benchmarks.starter import with_splits
from dermray.data.patient import Patient
from dermray.data.sources import open_sources
from dermray.data.splits import split_cases
from dermray.model.head import activate
from dermray.storage import Location
from dermray.training.calibration import calibrate
from dermray.training.examples import Examples, usable_cases
from dermray.training.job import Job
from dermray.training.loop import Loop
from dermray.training.photos import PhotoCache
from dermray.training.recipe import resolve_recipe

SMALL = {"image_size": 112, "epochs": 1, "patch_drop": 0.5}


def answers(source, tables, changes):
    """The test split's truth, lesions and probabilities, with its metadata and without."""
    recipe = resolve_recipe("fast", SMALL | changes)
    with open_sources([source]) as images, tempfile.TemporaryDirectory() as scratch:
        cache = PhotoCache(Path(scratch).name, recipe.image_size, recipe.color_constancy)
        cases = usable_cases(images, tables, recipe, cache)
        examples, out = Examples.of(images, cases, split_cases(cases)), Location.of(scratch)
        job = Job(recipe, examples, cache, None, out, out / "checkpoint", None)
        loop = Loop(job, torch.device("cpu"), lambda event: None)
        loop.run()
        validation, test = examples.rows("validation"), examples.rows("test")
        calibration, _ = calibrate(loop.logits(validation), validation, examples, recipe)
        given = loop.logits(test)
        examples.patients[:] = [Patient()] * len(examples.patients)
        blank = loop.logits(test)
        cache.clear()
    given, blank = activate(np.array([given, blank]), len(examples.classes), calibration)[:, :, 0]
    return {
        "truth": examples.labels[test],
        "lesions": examples.lesions[test],
        "given": given,
        "blank": blank,
    }


def main(source, table, out, *changes):
    runs = {}
    Path(out).mkdir(exist_ok=True)
    for change in ["seed=0", *changes]:
        if not (kept := Path(out, f"{change}.npz")).exists():
            with with_splits(table) as tables:
                np.savez(kept, **answers(source, tables, dict([change.split("=", 1)])))
        runs[change] = np.load(kept)
    base = runs.pop("seed=0")
    paired = Paired(base["truth"], base["lesions"])
    print(f"as it stands: {paired.figures(base['given'])}")
    print(f"given no metadata: {paired.change(base['blank'], base['given'])}")
    for change, run in runs.items():
        print(f"{change}: {paired.change(run['given'], base['given'])}")
    if image_only := runs.get("metadata=false"):
        print(f"given none, beside image-only: {paired.change(base['blank'], image_only['given'])}")


if __name__ == "__main__":
    main(*sys.argv[1:])
