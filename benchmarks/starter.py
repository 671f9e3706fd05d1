"""Rebuilds the starter model.

    python -m benchmarks.starter IMAGES HAM10000_metadata.csv OUT [KEY=VALUE]...

Lesions are split by a checksum of their id, so that the test lesions stay the same for any subset
of HAM10000 and any experiment. Recipes are chosen without them.
"""

import sys
import tempfile
import zlib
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

Rebuild it with `python -m benchmarks.starter IMAGES HAM10000_metadata.csv OUT`."""
SETTINGS = {"minutes": 60, "compact": True, "photos": "dermoscopy of one lesion", "notes": NOTES}


def split_of(lesion_id):
    bucket = zlib.crc32(lesion_id.encode()) % 100
    return "test" if bucket < 12 else "validation" if bucket < 21 else "train"


def main(images, table, out, *changes):
    cases = pd.read_csv(table)
    settings = SETTINGS | dict(change.split("=", 1) for change in changes)
    with tempfile.TemporaryDirectory() as scratch:
        labels = Path(scratch, "labels.csv")
        cases.assign(split=cases["lesion_id"].map(split_of)).to_csv(labels, index=False)
        dermray.train(images, out, dermray.Tables(labels=labels), settings=settings)


if __name__ == "__main__":
    main(*sys.argv[1:])
