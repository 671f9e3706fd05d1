"""What the benchmarks share: clocks, the wording of a result, and photos to time."""

import itertools
import time
from pathlib import Path

import numpy as np


def seconds_of(work, *arguments, **options):
    started = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - started


def in_turns(contenders, repeats=3):
    """The seconds that each took, by name. All go once first, untimed, to warm up."""
    rounds = [[seconds_of(work) for work in contenders.values()] for _ in range(repeats + 1)]
    return dict(zip(contenders, np.transpose(rounds[1:]), strict=True))


def spread(values, digits=2):
    return f"{np.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def processor():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next(line.partition(": ")[2] for line in lines if line.startswith("model name"))


def jpegs(folder):
    if not (found := sorted(folder.glob("*.jpg"))):
        raise SystemExit(f"{folder} holds no .jpg files.")
    return found


def linked(photos, count, folder):
    """A new folder of `count` links, to the photos over and over."""
    folder.mkdir()
    for index, photo in zip(range(count), itertools.cycle(photos)):
        (folder / f"{index:06}{photo.suffix}").symlink_to(photo.resolve())
    return folder


def at_least(megapixels, photos, folder):
    """The photos of that size or more. If there is none, a few are enlarged into `folder`."""
    from PIL import Image

    def zoom(photo):
        with Image.open(photo) as image:
            return (megapixels * 1e6 / image.width / image.height) ** 0.5

    if large := [photo for photo in photos if zoom(photo) <= 1]:
        return large
    folder.mkdir()
    for photo in photos[:6]:
        with Image.open(photo) as image:
            size = [round(side * zoom(photo)) for side in image.size]
            image.resize(size).save(folder / photo.name, quality=90)
    return jpegs(folder)
