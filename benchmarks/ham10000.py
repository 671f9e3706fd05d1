"""A split of HAM10000 by a checksum of the lesion's id, which is the same for any subset of it."""

import tempfile
import zlib
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

import dermray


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
