"""How much of a scoring run is the network, and how near the network is to the processor's peak.

python -m benchmarks.network PHOTOS [--model M] [--views V] [--images N] [--precision P]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import dermray
from benchmarks.timing import jpegs, linked, processor, seconds_of
from dermray.model.folder import open_model
from dermray.model.runtimes import choose_backend, usable_cores

_MATRIX_SIDE = 2048


def matrix_peak(precision):
    """GFLOP/s of the best of several matrix products on all cores."""
    matrix = np.ones((_MATRIX_SIDE, _MATRIX_SIDE), np.float32)
    if precision == "bf16":
        import torch

        matrix = torch.from_numpy(matrix).bfloat16()
    seconds = min(seconds_of(lambda: matrix @ matrix) for _ in range(10))
    return 2 * _MATRIX_SIDE**3 / seconds / 1e9


def bare_rate(runtime, side, count):
    view = np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)
    return count / seconds_of(lambda: [f.result() for f in [*map(runtime.submit, [view] * count)]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", default="starter")
    parser.add_argument("--views", default="auto")
    parser.add_argument("--images", type=int, default=60)
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    model = open_model(options.model)
    backbone = model.spec.members[0].backbone
    backend = choose_backend(model, precision=options.precision)
    runtime = backend.start(model, backbone, usable_cores())
    settings = {"views": options.views, "precision": options.precision, "engine": "local"}
    rates, shares = [], []
    with tempfile.TemporaryDirectory() as scratch:
        source = linked(jpegs(options.photos), options.images, Path(scratch, "in"))
        for repeat in range(3):
            stages = dermray.score(source, model, out := f"{scratch}/{repeat}", **settings)
            views = pd.read_parquet(out)["views"].sum()
            rates.append(bare_rate(runtime, backbone.image_size, views // 2))
            seconds = stages.stage_seconds["scoring"] + stages.stage_seconds["writing"]
            shares.append(1 - views / rates[-1] / seconds)
    rate = statistics.median(rates)
    print(f"{processor()}; {backend}; matrix peak {matrix_peak(backend.precision):.0f} GFLOP/s")
    print(f"network alone: {rate:.1f} views a second, {rate * backbone.gflops:.0f} GFLOP/s")
    print("outside the network:", ", ".join(f"{share:.1%}" for share in shares))


if __name__ == "__main__":
    main()
