"""Finds the damaged files of a RESULTS folder, and what can still be trusted in them."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from dermray.console import counted, warn
from dermray.results.reader import READS_AT_ONCE, DamagedError, Results
from dermray.results.schema import EXTRAS, REMEMBERED, Part, results_schema
from dermray.storage.store import is_intact


@dataclass(frozen=True)
class Damage:
    parts: list[Part]
    whole_rows: Iterator[pa.Table]  # of the parts that lost only their extras
    remembered: pa.Table  # all that was, and the other parts' images as far as they can be read


def find_damage(results: Results) -> Damage | None:
    """Reads every file. The rows of a damaged part then look unscored, or due to be scored."""
    manifest = results.manifest
    names = sorted(manifest.files() - {manifest.erased_file})
    with ThreadPoolExecutor(READS_AT_ONCE) as pool:
        verdicts = pool.map(lambda name: _is_whole(results, name), names)
        damaged = {name for name, is_whole in zip(names, verdicts, strict=True) if not is_whole}
    results.intact.update(set(names) - damaged)
    if not damaged:
        return None
    parts = [part for part in manifest.parts if {part.file, part.extras_file} & damaged]
    remembered = [results.schema.empty_table().select(REMEMBERED)]
    if manifest.remembered_file not in damaged:
        remembered.append(results.remembered())
    remembered += [_salvaged(results, part) for part in parts if part.file in damaged]
    warn(
        f"{results.folder / min(damaged)} is missing or damaged"
        + (f", and so are {len(damaged) - 1:,} more files. " if len(damaged) > 1 else ". ")
        + f"{counted(sum(part.rows for part in parts), 'image')} must be scored again."
    )
    columns = results_schema(results.spec).names
    whole_rows = (
        _with_nulls(results, results.read_part(part, columns), results.schema.names)
        for part in parts
        if part.file not in damaged
    )
    return Damage(parts, whole_rows, pa.concat_tables(remembered))


def _is_whole(results: Results, name: str) -> bool:
    if recorded := results.manifest.checksums.get(name):
        return is_intact(results.folder / name, recorded)
    with suppress(DamagedError):  # version 1 has no checksums, so it must at least be readable
        results.read_file(name, results.schema.names)
        return True
    return False


def _salvaged(results: Results, part: Part) -> pa.Table:
    """Most of a part is embeddings, so the pages with its images' details are usually whole."""
    columns = [name for name in (*REMEMBERED, "status") if name not in EXTRAS.names]
    if part.file in results.manifest.checksums:
        with suppress(DamagedError, pa.ArrowException):
            rows = results.read_file(part.file, columns, check=False)
            if rows.column_names == columns and len(rows) == part.rows:
                return _with_nulls(results, rows.filter(pc.equal(rows["status"], "ok")), REMEMBERED)
    warn(f"The metadata in {results.folder / part.file} is lost. Give it again with --metadata.")
    return results.schema.empty_table().select(REMEMBERED)


def _with_nulls(results: Results, rows: pa.Table, columns: list[str]) -> pa.Table:
    empty = results.schema.empty_table()
    return pa.concat_tables([empty, rows], promote_options="default").select(columns)
