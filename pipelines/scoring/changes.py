"""What a scoring run has left to do: today's listing against the stored rows.

An image's details follow its bytes, which are known only once a worker has read them. So a file is
scored with the details that it most likely has, and again in the rare case that it has others.
"""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from dermray.datasets.cases import Tables, read_cases
from dermray.results import METADATA, Results
from dermray.results.details import (
    Cells,
    as_mask,
    differs,
    first_value,
    image_hashes,
    is_among,
    updated,
    with_columns,
)
from dermray.results.schema import IDS, STAMP

_CELLS = pa.schema([*METADATA, *((f"listed_{name}", pa.bool_()) for name in METADATA.names)])
_FILE = ["size", "version", *STAMP.names]
_STORED = ["path", "sha256", "status", "retry", "stored_at", *_FILE, *METADATA.names]


def with_metadata(images: pa.Table, tables: Tables) -> pa.Table:
    """The listing with the metadata columns, and for each a `listed_*`, as in `read_cases`."""
    cases = read_cases(images, tables, listed_for=METADATA.names) if tables.has_rows else None
    for field in _CELLS:
        values = pa.nulls(len(images)) if cases is None else pa.array(cases[field.name])
        images = images.append_column(field, values.cast(field.type))
    return images


class Changes:
    """New and changed images, those whose metadata changed, and those worth another try.

    Attributes:
        to_score: rows of the listing, with their metadata.
        replaced: those of its paths that have a row already.
        first_tries: those of its paths that have not failed before.
    """

    def __init__(
        self,
        images: pa.Table,
        results: Results,
        incomplete: Sequence[str] = (),
        retry: bool = True,
    ) -> None:
        """`images` is from `with_metadata`. The `incomplete` paths are due in any case."""
        stored, cells = results.read(_STORED), images.select(_CELLS.names)
        places = pc.index_in(images["path"], stored["path"])
        before = stored.take(places)
        is_unchanged = ~differs(images, before, _FILE)
        self._named = with_columns(
            cells, {"sha256": pc.if_else(is_unchanged, image_hashes(before), None)}
        )
        self._known = _latest_first(stored, results.remembered())

        own = before.append_column("is_unchanged", pa.array(is_unchanged))
        likely = _likely_hashes(images, own, stored)
        details = self._details(likely, own, cells)
        is_due = ~is_unchanged | (retry & as_mask(before["retry"]))
        is_due |= differs(details, before, METADATA.names)
        is_due |= is_among(images["path"], pa.array(incomplete, pa.string()))

        self.to_score = with_columns(images, details).filter(is_due)
        self.replaced = before["path"].filter(is_due).drop_null()
        has_failed = as_mask(pc.not_equal(before["status"], "ok"))
        self.first_tries = images["path"].filter(is_due & ~has_failed)
        self._own, self._cells = own.filter(is_due), cells.filter(is_due)

    def confirm(self, scored: pa.Table) -> tuple[pa.Table, pa.Table]:
        """The rows that were scored with their bytes' own details, and a listing of the others."""
        places = pc.index_in(scored["path"], self.to_score["path"])
        details = self._details(scored["sha256"], self._own.take(places), self._cells.take(places))
        is_wrong = differs(details, scored, METADATA.names)
        is_wrong &= as_mask(pc.equal(scored["status"], "ok"))
        listed = self.to_score.take(places)
        rows = with_columns(with_columns(scored, details), listed.select(STAMP.names))
        return rows.filter(~is_wrong), with_columns(listed, details).filter(is_wrong)

    def _details(self, hashes: Cells, own: pa.Table, cells: pa.Table) -> pa.Table:
        """Today's cells over what is stored for these bytes. `own` is the row at each path."""
        is_same = as_mask(pc.equal(hashes, image_hashes(own)))
        # Where bytes could not be read, then or now, an untouched file is all there is to go by.
        is_untouched = as_mask(own["is_unchanged"]) & ~as_mask(pc.not_equal(hashes, own["sha256"]))
        latest = self._known.take(pc.index_in(hashes, self._known["sha256"], skip_nulls=True))
        columns = {}
        for name in METADATA.names:
            stored = latest[name]
            if name in IDS:  # an erasure depends on these, so any copy's will do
                stored = first_value(hashes, self._known["sha256"], self._known[name])
            stored = pc.coalesce(stored, pc.if_else(is_untouched, own[name], None))
            stored = pc.if_else(is_same, own[name], stored)
            of_copy = first_value(hashes, self._named["sha256"], self._named[name])
            columns[name] = updated(
                pc.coalesce(of_copy, stored), cells[name], cells[f"listed_{name}"]
            )
        return pa.table(columns, METADATA)


def _latest_first(stored: pa.Table, remembered: pa.Table) -> pa.Table:
    columns = ["sha256", "stored_at", *METADATA.names]
    stored = with_columns(stored, {"sha256": image_hashes(stored)})
    known = pa.concat_tables([stored.select(columns), remembered.select(columns)])
    return known.sort_by([("stored_at", "descending")])


def _likely_hashes(images: pa.Table, own: pa.Table, stored: pa.Table) -> Cells:
    """A file of the same size is most likely what it was, and a moved one keeps its time."""
    likely = pc.if_else(pc.equal(images["size"], own["size"]), own["sha256"], None)
    absent = stored.filter(~is_among(stored["path"], images["path"]))
    if not (len(absent) and likely.null_count):
        return likely

    def keys(files: pa.Table) -> Cells:
        size, version = (files[name].cast(pa.string()) for name in ("size", "version"))
        return pc.binary_join_element_wise(size, version, " ")

    return pc.coalesce(likely, first_value(keys(images), keys(absent), absent["sha256"]))
