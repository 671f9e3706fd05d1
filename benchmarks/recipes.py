"""What each of `fast`'s choices is worth: short runs of equal time, and their paired differences.

    python -m benchmarks.recipes IMAGES HAM10000_metadata.csv OUT [--minutes M] [KEY=VALUE[,...]]...

Each run changes the named settings, and is compared with the first; `seed=0` changes nothing.
A run is the loop and the calibration alone, without `refit_head`.
Answers are kept in OUT, so runs can be added, or shared among processes. The starter's test lesions
take no part. A short run cannot see every image anyway, so three in ten of the others judge it.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.ham10000 import bucket_of, split_of
from benchmarks.paired import Paired
from benchmarks.timing import processor
from dermray import Tables
from dermray.images.sources import open_sources
from dermray.model.head import activate
from dermray.model.views import View
from dermray.storage.locations import Location
from dermray.training.data.cases import usable_cases
from dermray.training.data.examples import Examples
from dermray.training.data.photos import PhotoCache
from dermray.training.finishing.calibration import calibrate
from dermray.training.finishing.refitting import Embedded
from dermray.training.job import Job
from dermray.training.loop import Loop
from dermray.training.recipe import resolve_recipe
from dermray.vocabulary.patient import Patient

_TRAIN_FROM_BUCKET = 38
_VALIDATION_A_CLASS = 150  # more of a common class would hardly narrow a balanced figure


class TimedLoop(Loop):
    """Spends all of the recipe's minutes on steps."""

    def _seconds_allowed(self):
        return 60 * self.job.recipe.minutes

    def _end_epoch(self, training_loss):
        self._best = self.network.weights()

    def _save(self):
        pass


def splits(cases):
    lesions = cases["lesion_id"]
    trains = lesions.map(bucket_of) >= _TRAIN_FROM_BUCKET
    spare = cases[~trains & (lesions.map(split_of) != "test")].sample(frac=1, random_state=0)
    validates = cases.index.isin(spare.groupby("label").head(_VALIDATION_A_CLASS).index)
    return pd.Series(np.select([trains, validates], ["train", "validation"], "test"), cases.index)


def run(folder, table, recipe, out):
    """Train, and save the calibrated answers at one view, with and without metadata."""
    cache = PhotoCache(str(out), recipe.image_size, recipe.color_constancy)
    try:
        with open_sources([folder]) as images:
            cases = usable_cases(images, Tables(labels=table), recipe, cache)
            examples = Examples.of(images, cases, splits(cases))
        unused = Location.of(f"{out}.unused")
        job = Job(recipe, examples, cache, None, out=unused, checkpoint=unused, deadline=None)
        loop = TimedLoop(job, torch.device("cpu"), lambda event: None)
        loop.run()
        rows, backbone = examples.rows("validation"), loop.network.eval().backbone
        batches = list(loop.batches.plain(rows, [View()], 8))
    finally:
        cache.clear()
    with torch.no_grad():
        embeddings = np.concatenate([backbone(torch.from_numpy(b.views))[1] for b in batches])
    photos = [examples.photos[row] for row in rows]

    def answers(patients):
        metadata = [
            loop.encoding.encode(patient, photo.size, photo.gains, View())
            for patient, photo in zip(patients, photos, strict=True)
        ]
        embedded = Embedded(rows, embeddings[:, None], np.array(metadata)[:, None])
        return embedded.logits(loop.network.head())

    informed, blank = (
        answers([examples.patients[row] for row in rows]),
        answers([Patient()] * len(rows)),
    )
    calibration, _ = calibrate(informed, rows, examples, recipe)
    informed, blank = (
        activate(x, len(examples.classes), calibration)[:, 0] for x in (informed, blank)
    )
    seen = loop._state.step * recipe.batch_size
    truth, lesions = examples.labels[rows], examples.lesions[rows]
    np.savez(out, informed=informed, blank=blank, seen=seen, truth=truth, lesions=lesions)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    parser.add_argument("table")
    parser.add_argument("out", type=Path)
    parser.add_argument("changes", nargs="+")
    parser.add_argument("--minutes", type=float, default=7)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    print(f"{processor()}; {torch.get_num_threads()} threads, {options.minutes:g} minutes a run")
    base = None
    for change in options.changes:
        if not (file := options.out / f"{change}-{options.minutes:g}.npz").exists():
            settings = dict(setting.split("=") for setting in change.split(","))
            recipe = resolve_recipe("fast", settings | {"minutes": options.minutes})
            run(options.images, options.table, recipe, file)
        result = np.load(file)
        base = base or result
        paired = Paired(base["truth"], base["lesions"])
        print(f"{change}: saw {result['seen']:,} images, judged on {len(base['truth'])}")
        print(f"  {paired.figures(result['informed'])}")
        print(f"  against the first: {paired.change(result['informed'], base['informed'])}")
        print(
            f"  given no metadata: {paired.change(result['blank'], base['informed'])}", flush=True
        )


if __name__ == "__main__":
    main()
