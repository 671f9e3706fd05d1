"""`dermray score` beside the stock and the tuned peer, taking turns within one run.

    python -m benchmarks.scoring PHOTOS [--model M] [--views N] [--images N] [--engine E]

The steady rate runs from the first finished work to the last, so it leaves start-up out.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from threading import Thread
from typing import NamedTuple

import psutil

from benchmarks.models import timing_model
from benchmarks.timing import at_least, jpegs, linked, processor, spread

_BURST_SECONDS = 0.02
# The real command, printing in the peers' form: after each image here, or each shard from Ray.
_OURS = """
import contextlib, os, dermray.console, dermray.shards
here, shards, score = [], [], dermray.shards.ShardScorer._score
def score_and_tell(*arguments):
    row = score(*arguments)
    here.append(1)
    os.write(1, b"done %d\\n" % len(here))
    return row
def advance(count):
    shards.append(count)
    here or print("done", sum(shards), flush=True)
@contextlib.contextmanager
def progress(*_):
    yield advance
dermray.shards.ShardScorer._score = score_and_tell
dermray.console.progress = progress
from dermray.__main__ import main
main()
"""


class Timing(NamedTuple):
    rate: float  # images a second
    seconds: float  # from start to exit
    gigabytes: float  # peak of all processes together, shared pages counted once


def score_command(source, model, out, *options):
    return [sys.executable, "-c", _OURS, "score", source, "--model", model, "--out", out, *options]


def time_command(command):
    started, marks, peak = time.monotonic(), [], [0]
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        Thread(target=_watch_memory, args=(process, peak), daemon=True).start()
        for line in process.stdout:
            if line.startswith("done "):
                marks.append((time.monotonic(), int(line.split()[1])))
        if process.wait():
            log.seek(0)
            raise SystemExit(log.read())
    return Timing(_steady_rate(marks), time.monotonic() - started, peak[0] / 1e9)


def _steady_rate(marks):
    if not marks or marks[-1][0] - marks[0][0] < _BURST_SECONDS:
        return float("nan")
    # Work that finishes together is reported together: count from the end of the first burst.
    first = [mark for mark in marks if mark[0] - marks[0][0] < _BURST_SECONDS][-1]
    return (marks[-1][1] - first[1]) / (marks[-1][0] - first[0])


def _watch_memory(process, peak):
    while process.is_running():
        try:
            family = [process, *process.children(recursive=True)]
            peak[0] = max(peak[0], sum(member.memory_full_info().pss for member in family))
        except psutil.Error:
            pass
        time.sleep(4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs, repeated as needed")
    parser.add_argument("--model", help="by default, EfficientNet-B4 at 380 px")
    parser.add_argument("--views", default="10")
    parser.add_argument("--fewer-views", help="also time the tuned peer cut to this many")
    parser.add_argument("--images", type=int, default=60)
    parser.add_argument("--stock-images", type=int, default=10, help="0 leaves that peer out")
    parser.add_argument("--tuned-images", type=int)
    parser.add_argument("--megapixels", type=float, default=0, help="take only photos this large")
    parser.add_argument("--engine", default="ray")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    model = options.model or timing_model()
    peer_views = options.views.replace("auto", "10")
    counts = {
        "dermray": options.images,
        "tuned": options.tuned_images,
        "cut": options.tuned_images if options.fewer_views else 0,
        "stock": options.stock_images,
    }
    counts = {name: count or options.images for name, count in counts.items() if count != 0}

    print(f"{processor()}; {model}; views {options.views}, peers {peer_views}")
    timings = {name: [] for name in counts}
    with tempfile.TemporaryDirectory() as scratch:
        photos = at_least(options.megapixels, jpegs(options.photos), Path(scratch, "enlarged"))
        folders = {name: linked(photos, n, Path(scratch, name)) for name, n in counts.items()}
        for repeat, name in itertools.product(range(options.repeats), counts):
            out = Path(scratch, f"{name}-{repeat}")
            peer, views = ("tuned", options.fewer_views) if name == "cut" else (name, peer_views)
            command = [sys.executable, "-m", "benchmarks.peers", peer, model, folders[name]]
            command += [views, out]
            if name == "dermray":
                command = score_command(folders[name], model, out, "--views", options.views)
                command += ["--engine", options.engine]
            timings[name].append(timing := time_command(command))
            print(
                f"{name:8} {timing.rate:7.2f} images/s steady; {counts[name]} images in "
                f"{timing.seconds:.1f} s; {timing.gigabytes:.2f} GB",
                flush=True,
            )
    for peer in list(counts)[1:]:
        pairs = list(zip(timings["dermray"], timings[peer], strict=True))
        print(f"rate against {peer}:", spread([a.rate / b.rate for a, b in pairs]))
        if counts[peer] == counts["dermray"]:
            print(f"time against {peer}:", spread([a.seconds / b.seconds for a, b in pairs]))


if __name__ == "__main__":
    main()
