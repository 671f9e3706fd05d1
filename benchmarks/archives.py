"""How `score` grows with an archive, what a rerun costs, and what a slow object store costs.

python -m benchmarks.archives growth [--sizes 10000 100000]
python -m benchmarks.archives latency PHOTOS [--model M] [--images N]
"""

import argparse
import itertools
import json
import os
import tempfile
from pathlib import Path

from benchmarks.scoring import score_command, time_command
from benchmarks.timing import jpegs, linked, processor, spread
from dermray.datasets.synthetic import KINDS, draw_lesion
from dermray.pipelines.scoring.run_summary import SUMMARY_FILE
from dermray.storage.locations import Location
from tests.s3 import Relay, SeaweedFS, new_bucket

# A network that costs next to nothing leaves the pipeline's own costs in view.
_TINY_MODEL = Path(__file__).parents[1] / "tests/formats/version_1/model"
_DELAY_SECONDS = 0.05


def growth(scratch, sizes):
    photos = [scratch / f"{number}.jpg" for number in range(30)]
    for number, (photo, kind) in enumerate(zip(photos, itertools.cycle(KINDS))):
        draw_lesion(kind, number, size=(96, 72)).save(photo)
    for size in sizes:
        source, out = linked(photos, size, scratch / f"in-{size}"), scratch / f"out-{size}"
        command = score_command(source, _TINY_MODEL, out, "--views", "1", "--engine", "ray")
        for run in ("first", "rerun"):
            timing = time_command(command)
            stages = json.loads((out / SUMMARY_FILE).read_text())["stage_seconds"]
            print(
                f"{size:,} images, {run}: {timing.seconds:.1f} s, {timing.gigabytes:.2f} GB, "
                f"{len(list(out.glob('*.parquet')))} parts;",
                ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in stages.items()),
                flush=True,
            )


def latency(scratch, photos, model, count):
    source = linked(jpegs(photos), count, scratch / "photos")
    (scratch / "s3").mkdir()
    with SeaweedFS(scratch / "s3") as server, server.as_default():
        bucket = new_bucket()
        for photo in source.iterdir():
            Location.of(f"{bucket}/photos/{photo.name}").upload(photo)
        with Relay(server.endpoint, _DELAY_SECONDS) as relay:
            os.environ["AWS_ENDPOINT_URL"] = relay.endpoint
            ratios = []
            for repeat in range(3):
                disk, s3 = (
                    time_command(score_command(f"{at}/photos", model, f"{at}/out-{repeat}")).rate
                    for at in (scratch, bucket)
                )
                print(f"disk {disk:.2f}, slow S3 {s3:.2f} images a second", flush=True)
                ratios.append(s3 / disk)
    print("rate against the disk:", spread(ratios))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["growth", "latency"])
    parser.add_argument("photos", type=Path, nargs="?")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--model", default="starter")
    parser.add_argument("--images", type=int, default=200)
    options = parser.parse_args()
    print(processor())
    with tempfile.TemporaryDirectory() as scratch:
        if options.what == "growth":
            growth(Path(scratch), options.sizes)
        else:
            latency(Path(scratch), options.photos, options.model, options.images)


if __name__ == "__main__":
    main()
