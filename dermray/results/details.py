"""How what is recorded about an image is compared and updated. An image is known by its bytes."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

type Cells = pa.Array | pa.ChunkedArray


def image_hashes(rows: pa.Table) -> Cells:
    """Each row's `sha256`, but null for an empty file: all have one hash, whoever's they are."""
    return pc.if_else(pc.equal(rows["size"], 0).fill_null(False), None, rows["sha256"])


def digests(sha256s: Cells) -> pa.Array:
    """The first 64 bits of each hash, by which indexes and erasures know an image."""
    digits = "".join(pc.utf8_slice_codeunits(sha256s.fill_null("0" * 16), 0, 16).to_pylist())
    return pa.array(np.frombuffer(bytes.fromhex(digits), "<i8"), mask=as_mask(sha256s.is_null()))


def as_mask(flags: Cells) -> np.ndarray:
    """Null counts as false."""
    return np.asarray(flags.fill_null(False), bool)


def is_among(cells: Cells, others: Cells) -> np.ndarray:
    """A null is among nothing."""
    return as_mask(pc.is_in(cells, others, skip_nulls=True))


def differs(now: pa.Table, before: pa.Table, columns: Sequence[str]) -> np.ndarray:
    """Whether each row differs in any of these columns. Null equals null, and nothing else."""
    found = np.zeros(len(now), bool)
    for name in columns:
        new, old = now[name], before[name]
        if pa.types.is_list(new.type):
            new, old = pc.binary_join(new, "\n"), pc.binary_join(old, "\n")
        found |= as_mask(pc.coalesce(pc.not_equal(new, old), pc.xor(new.is_null(), old.is_null())))
    return found


def updated(stored: Cells, given: Cells, has_cell: Cells) -> Cells:
    """A cell in today's tables wins, blank or not. Without one, the stored value stays."""
    return pc.coalesce(given, pc.if_else(has_cell.fill_null(False), None, stored))


def first_value(images: Cells, among: Cells, values: Cells) -> Cells:
    """For each of `images`, the first of `values` that is not null and is about the same bytes.

    `among` says which image each value is about. Both are hashes, or both digests.
    """
    if values.null_count == len(values):
        return pa.nulls(len(images), values.type)
    is_known = values.is_valid()
    places = pc.index_in(images, among.filter(is_known), skip_nulls=True)
    return values.filter(is_known).take(places)


def with_columns(table: pa.Table, columns: pa.Table | Mapping[str, Cells]) -> pa.Table:
    """The table with these columns added, or in place of those with their names."""
    new = columns if isinstance(columns, pa.Table) else pa.table(columns)
    both = zip(table.column_names + new.column_names, table.columns + new.columns, strict=True)
    return pa.table(dict(both), metadata=table.schema.metadata)
