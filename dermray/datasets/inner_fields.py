"""What a source says about its own photos, in WebDataset sidecars or other Parquet columns."""

from collections.abc import Mapping

import pandas as pd
import pyarrow as pa

from dermray.images.sources import inner_table, open_sources
from dermray.storage.locations import Location
from dermray.tables.columns import find_layout
from dermray.tables.label_map import LabelMap
from dermray.tables.options import TABLE_SUFFIXES, TablePath
from dermray.tables.reading import Table, read_tables
from dermray.tables.records import Records, read_records

_NAME = "The source's own fields"
_SHARDS = (".tar", ".tar.gz", ".tgz")


def inner_records(
    images: pa.Table, with_labels: bool, chosen: Mapping[str, str], label_map: LabelMap
) -> Records | None:
    """A row for each of the images, in order."""
    if (rows := inner_table(images)) is None or rows.empty:
        return None
    rows = rows.mask(rows == "").set_axis(pd.Index(images["path"].to_pandas()))
    kinds = ["labels" if with_labels else "metadata"]
    layout = find_layout(rows, _NAME, kinds, {**chosen, "image": ""}, needs_label=False)
    return read_records(Table(_NAME, rows), layout, label_map)


def read_tables_or_shards(path: TablePath) -> list[Table]:
    """Shards can stand in for a table, so that RESULTS can be judged against their sidecars."""
    location = Location.of(path)
    names = [entry.path for entry in location.walk()] if location.is_dir() else [location.name]
    names = [name.lower() for name in names if name.lower().endswith((*_SHARDS, *TABLE_SUFFIXES))]
    if names and all(name.endswith(_SHARDS) for name in names):
        with open_sources([path]) as images:
            if (rows := inner_table(images)) is not None:
                rows = rows.mask(rows == "").assign(path=images["path"].to_pandas().astype("str"))
                return [Table(str(location), rows.set_axis(rows.index + 1))]
    return read_tables(location)
