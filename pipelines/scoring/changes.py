"""What a scoring run has left to do: today's listing against the stored rows."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from dermray.console import counted, say
from dermray.datasets.cases import Tables, read_cases
from dermray.results import METADATA, Results


@dataclass(frozen=True)
class Changes:
    to_score: pa.Table  # rows of the listing, with their metadata
    replaced: pa.ChunkedArray  # those of its paths that have a row already
    hopeful: pa.ChunkedArray  # those of its paths that have not failed before
    vanished: pa.ChunkedArray  # stored paths that the source no longer has


def with_metadata(images: pa.Table, tables: Tables) -> pa.Table:
    """The listing with the metadata columns, and for each a `listed_*`, as in `read_cases`."""
    flags = [pa.field(f"listed_{name}", pa.bool_()) for name in METADATA.names]
    cases = read_cases(images, tables, listed_for=METADATA.names) if tables.has_rows else None
    for field in [*METADATA, *flags]:
        values = pa.nulls(len(images)) if cases is None else pa.array(cases[field.name])
        images = images.append_column(field, values.cast(field.type))
    return images


def find_changes(images: pa.Table, results: Results) -> Changes:
    """New and changed images, those whose metadata changed, and those worth another try."""
    stored = results.read(["path", "size", "version", "status", "retry", *METADATA.names])
    before = stored.take(pc.index_in(images["path"], stored["path"]))
    images = _with_stored_metadata(images, before)
    due = before["retry"].fill_null(True)
    for name in ("size", "version", *METADATA.names):
        one_missing = pc.xor(images[name].is_null(), before[name].is_null())
        due = pc.or_(due, pc.coalesce(pc.not_equal(images[name], before[name]), one_missing))
    vanished = stored["path"].filter(pc.invert(pc.is_in(stored["path"], images["path"])))
    for damaged in images["path"].filter(images["fault"].is_valid()).to_pylist():
        # What a damaged archive holds is unknown, not gone.
        vanished = vanished.filter(pc.invert(pc.starts_with(vanished, f"{damaged}/")))
    return Changes(
        to_score=images.filter(due),
        replaced=before["path"].filter(due).drop_null(),
        hopeful=images["path"].filter(
            pc.and_(due, pc.equal(before["status"], "ok").fill_null(True))
        ),
        vanished=vanished,
    )


def _with_stored_metadata(images: pa.Table, before: pa.Table) -> pa.Table:
    """A blank cell clears a value. Where no table has a cell for it, the stored one stays."""
    # Cameras use their names again, so another file under an old name may be another patient's.
    # One that is missing for a night is listed as empty, and is no other file yet.
    resized = pc.and_(pc.not_equal(images["size"], before["size"]), pc.greater(images["size"], 0))
    is_other = pc.and_(pc.equal(before["status"], "ok"), resized)
    is_other, lost = is_other.fill_null(False), pa.scalar(False)
    for name in METADATA.names:
        listed = images[f"listed_{name}"].fill_null(False)
        merged = pc.if_else(listed, images[name], pc.if_else(is_other, None, before[name]))
        images = images.set_column(images.column_names.index(name), name, merged)
        lost = pc.or_(lost, pc.and_not(pc.and_(is_other, before[name].is_valid()), listed))
    if paths := images["path"].filter(lost):
        say(
            f"Dropping the stored metadata of {counted(len(paths), 'replaced file')}, such as "
            f"{paths[0]}. If it still holds, give it again with --metadata."
        )
    return images
