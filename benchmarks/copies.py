"""How many planted copies are grouped with their originals, and what the grouping costs.

    python -m benchmarks.copies FOLDER LABELS [--copies 500] [--seed 1]

LABELS gives the photos' lesion ids. Each copy has an original of its own, so that none is found
through another.
"""

import argparse
import time

import numpy as np
import pandas as pd

from benchmarks.planting import WAYS, copy_of
from dermray import Tables, decode, image_files, open_sources
from dermray.datasets.cases import read_cases
from dermray.images.copies import find_copies
from dermray.images.thumbnails import THUMBNAIL_SIDE, as_jpeg, shrink


def thumbnail(data):
    return as_jpeg(shrink(decode(data, THUMBNAIL_SIDE).image))


def plant(files, ways, random):
    """The originals' places, and the thumbnails of their copies."""
    originals = random.choice(len(files), len(ways), replace=False)
    contents = (files[place].read() for place in originals)
    pairs = zip(contents, ways, strict=True)
    return originals, [thumbnail(copy_of(d, decode(d).image, way, random)) for d, way in pairs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("labels")
    parser.add_argument("--copies", type=int, default=500, help="of each way")
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    ways = np.repeat(WAYS, given.copies)
    with open_sources([given.folder]) as listing:
        files = image_files(listing)
        lesions = read_cases(listing, Tables(metadata=given.labels))["lesion_id"]
        originals, copies = plant(files, ways, np.random.default_rng(given.seed))
        thumbnails = [thumbnail(file.read()) for file in files] + copies

    started = time.process_time()
    groups = find_copies(thumbnails, len(thumbnails)).groups
    print(f"{len(thumbnails):,} photos in {time.process_time() - started:.1f} s of one core")
    found = pd.Series(groups[originals] == groups[len(files) :])
    print(found.groupby(ways, sort=False).agg(found="sum", planted="size"))
    joined = lesions.groupby(groups[: len(files)]).transform("nunique") > 1
    print(f"In a group with another lesion id: {joined.sum()} of {lesions.count():,} that have one")
    for _, places in joined[joined].groupby(groups[: len(files)][joined]):
        print("  " + " ".join(files[place].image_id for place in places.index))


if __name__ == "__main__":
    main()
