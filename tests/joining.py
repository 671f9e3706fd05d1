"""Listings of images to join tables to."""

from pathlib import PurePosixPath

import pyarrow as pa


def listing(paths, **columns):
    paths = paths.split() if isinstance(paths, str) else paths
    return pa.table({"path": paths, "image_id": [PurePosixPath(p).stem for p in paths], **columns})


def values(column):
    return column.astype(object).where(column.notna(), None).tolist()
