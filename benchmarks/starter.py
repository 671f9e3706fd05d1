"""Rebuilds the starter model.

    python -m benchmarks.starter IMAGES HAM10000_metadata.csv OUT

It is `fast` as it stands, kept in OUT-first-round, and then five more epochs that see more of each
photo. Lesions are split by a checksum of their id, so that the test lesions stay the same for any
subset of HAM10000 and any experiment. The recipe was chosen without them.
"""

import sys
import tempfile
import zlib
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

import dermray

NOTES = """\
Trained on part of HAM10000, by the ViDIR Group, Medical University of Vienna (Tschandl, Rosendahl \
and Kittler, doi:10.1038/sdata.2018.161): every image that is not a nevus, and 2,472 nevi. \
**Licence: CC BY-NC 4.0, non-commercial use only**, like its data. The photos come from two \
clinics, in Austria and Australia, and show almost only light skin. It knows seven diagnoses and \
will give one of them for anything. The backbone is Meta's DINOv2 (Apache-2.0), fetched from the \
model hub and checked by hash.

It began from an hour of the `fast` recipe on the same split. Rebuild both rounds with \
`python -m benchmarks.starter IMAGES HAM10000_metadata.csv OUT`."""
SETTINGS = {"compact": True, "refit_head": False, "photos": "dermoscopy of one lesion"}
SECOND_ROUND = {"epochs": 5, "patch_drop": 0.6, "learning_rate": 5e-5, "seed": 1, "notes": NOTES}


def bucket_of(lesion_id):
    return zlib.crc32(lesion_id.encode()) % 100


def split_of(lesion_id):
    bucket = bucket_of(lesion_id)
    return "test" if bucket < 12 else "validation" if bucket < 21 else "train"


@contextmanager
def with_splits(table):
    """HAM10000's table with a split column, as `Tables`."""
    cases = pd.read_csv(table)
    with tempfile.TemporaryDirectory() as scratch:
        labels = Path(scratch, "labels.csv")
        cases.assign(split=cases["lesion_id"].map(split_of)).to_csv(labels, index=False)
        yield dermray.Tables(labels=labels)


def main(images, table, out):
    first = f"{out}-first-round"
    with with_splits(table) as tables:
        dermray.train(images, first, tables, settings=SETTINGS)
        dermray.train(images, out, tables, settings=SETTINGS | SECOND_ROUND | {"init": first})


if __name__ == "__main__":
    main(*sys.argv[1:])
