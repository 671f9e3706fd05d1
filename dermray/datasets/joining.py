"""Reads the tables given, and joins each to the images: by their names, lesions or patients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dermray.console import counted, listed, say, warn
from dermray.datasets import agreement
from dermray.datasets.agreement import Claims
from dermray.datasets.inner_fields import read_tables_or_shards
from dermray.errors import UserError
from dermray.tables.columns import (
    check_chosen,
    columns_named,
    find_layout,
    withdrawing_columns,
)
from dermray.tables.image_columns import find_image_columns, image_names
from dermray.tables.label_map import LabelMap
from dermray.tables.matching import Pairs, match_ids, match_names
from dermray.tables.options import KINDS, Tables
from dermray.tables.records import Records, read_records
from dermray.vocabulary.ids import id_keys


@dataclass(frozen=True)
class Joined:
    """A table beside the images: its row `rows[i]` is about `images[i]`."""

    records: Records
    rows: np.ndarray
    images: np.ndarray

    def claims(self, values: pd.Series) -> Claims:
        return Claims(self.records.name, values.take(self.rows), self.images)

    def unmatched(self) -> int:
        """How many distinct names or ids found no image."""
        keys = self.records.rows[self.records.layout.roles[_key(self.records)][0]]
        return keys[np.bincount(self.rows, minlength=len(keys)) == 0].nunique()


def claims_of(joined: Sequence[Joined], role: str) -> list[Claims]:
    return [j.claims(j.records.values[role]) for j in joined if role in j.records.values]


def have_rows(joined: Sequence[Joined], count: int) -> np.ndarray:
    found = np.zeros(count, bool)
    for table in joined:
        found[table.images] = True
    return found


def behind(inner: Records, given: Sequence[Joined]) -> Joined:
    """A source's own fields, less those for which a table that the user gave has a cell."""
    if inner.layout.roles:
        say(f"{inner.name}: {inner.layout}")
    for note in inner.notes:
        warn(f"  {note}")
    for role, values in inner.values.items():
        tables = [table for table in given if role in table.records.values]
        inner.values[role] = values.mask(have_rows(tables, len(values)))
    rows = np.flatnonzero(inner.rows.notna().any(axis=1))
    return Joined(inner, rows, rows)


def read_given(tables: Tables, label_map: LabelMap, of_sources: list[str]) -> list[list[Records]]:
    """The tables at each path given. One given twice, as labels and as tags say, is read once."""
    kinds: dict[str, set[str]] = {}
    for kind in KINDS:
        for path in tables.paths(kind):
            kinds.setdefault(str(path), set()).add(kind)
    read = {path: read_tables_or_shards(path) for path in kinds}
    if read:
        every = [table.rows for parts in read.values() for table in parts]
        check_chosen(tables.columns, [*every, pd.DataFrame(columns=of_sources)])
    return [
        [
            read_records(t, find_layout(t.rows, t.name, kinds[path], tables.columns), label_map)
            for t in parts
        ]
        for path, parts in read.items()
    ]


def join(
    tables: list[list[Records]], files: pd.DataFrame, chosen: Mapping[str, str]
) -> tuple[list[Joined], pd.Series, pd.Series]:
    """Match every table's rows to images. Also gives the images' lesion and patient ids."""
    everything = [records for table in tables for records in table]
    ids = {role: [files[f"{role}_id"]] for role in ("lesion", "patient")}
    for records in everything:
        if not columns_named(records.rows, chosen.get("image", "")):
            find_image_columns(records, files)
    joined: dict[Records, Joined] = {}
    # Tables keyed by lesion or patient come last, as the others say which images those have.
    for records in sorted(everything, key=lambda r: ("image", "lesion", "patient").index(_key(r))):
        joined[records] = table = Joined(records, *_match(records, files, ids))
        for role, namings in ids.items():
            namings += agreement.agreed_ids(f"{role} id", claims_of([table], role), files["path"])
    ids["lesion"] += [
        _rows_as_lesions(table, files["path"])
        for table in joined.values()
        if table.records.has_several_photos_a_row
    ]
    for parts in tables:
        _report([joined[records] for records in parts], files)
    patients = agreement.one_id(ids["patient"])
    in_order = [joined[records] for records in everything]
    return in_order, agreement.one_id(ids["lesion"], patients), patients


def _key(records: Records) -> str:
    for role in ("image", "lesion", "patient"):
        if role in records.layout.roles:
            return role
    raise UserError(_no_image_column(records))


def _no_image_column(records: Records) -> str:
    return (
        f"{records.name} has no column that clearly names the image. Choose it with "
        f"--column image=NAME. It has: {listed(records.rows)}."
    )


def _match(records: Records, files: pd.DataFrame, ids: dict[str, list[pd.Series]]) -> Pairs:
    key, values = _key(records), records.values
    if key == "image":
        return _match_images(records, files)
    if all(naming.isna().all() for naming in ids[key]):  # the files may be named after them
        pairs = match_names(values[key], files, records.name)
        if len(pairs[0]):
            records.notes.append(f"no image column: files are taken to be named by {key} id")
        return pairs
    if key == "patient" and records.has_truth:
        raise UserError(
            f"{records.name} names patients but no image or lesion, and a patient's lesions may "
            "differ. Choose the column with --column image=NAME or lesion=NAME."
        )
    patients = agreement.one_id(ids["patient"])
    for naming in ids[key]:
        if key == "lesion" and "patient" in values and patients.notna().any():
            pairs = match_ids(_both(values["patient"], values[key]), _both(patients, naming))
        else:
            pairs = match_ids(values[key], naming)
            if key == "lesion":
                _check_one_patient(records, naming.take(pairs[1]), patients.take(pairs[1]))
        if len(pairs[0]):
            break
    if "source" in values and values["source"].isin(files["source"]).all():
        # Each clinic has its own patient 1.
        own = values["source"].to_numpy()[pairs[0]] == files["source"].to_numpy()[pairs[1]]
        return pairs[0][own], pairs[1][own]
    return pairs


def _match_images(records: Records, files: pd.DataFrame) -> Pairs:
    names = image_names(records)
    rows, values = names.index.to_numpy(), records.values
    found, images = match_names(
        names.set_axis(records.rows.index[rows]),
        files,
        records.name,
        values["source"].take(rows) if "source" in values else None,
        None if records.folders is None else records.folders.take(rows),
    )
    records.has_several_photos_a_row = not names.index.is_unique
    return rows[found], images


def _rows_as_lesions(table: Joined, paths: pd.Series) -> pd.Series:
    """The photos of one row are of one lesion. Where it has no id, it is named after the first."""
    firsts = paths.take(table.images).groupby(table.rows).transform("first")
    return firsts[~firsts.index.duplicated()].reindex(paths.index)


def _both(patients: pd.Series, lesions: pd.Series) -> pd.Series:
    return id_keys(patients) + "\n" + id_keys(lesions)


def _check_one_patient(records: Records, lesions: pd.Series, patients: pd.Series) -> None:
    shared = id_keys(patients).groupby(id_keys(lesions).array).nunique() > 1
    if shared.any():
        raise UserError(
            f"{records.name}: several patients have a lesion {shared.idxmax()!r}. "
            "Add a patient_id column to say whose each row is."
        )


def _report(parts: list[Joined], files: pd.DataFrame) -> None:
    """Say how a table was understood. Of a folder's tables, one that matches is enough."""
    first = parts[0].records
    if len(files) and not any(len(part.rows) for part in parts):
        key = _key(first)
        column = first.layout.roles[key][0]
        written = ", ".join(first.rows[column].dropna().head(2))
        paths = ", ".join(files["path"].head(2))
        if key == "image":
            raise UserError(
                f"{first.name} matches no image: its column {column!r} has {written}, and the "
                f"images are {paths}. Check that they belong together, or give --column image=NAME."
            )
        message = f"{_no_image_column(first)} The images are {paths}."
        if key == "lesion" or not first.has_truth:
            message += (
                f" If its rows are {key}s ({written}), give --metadata with each image's {key} id."
            )
        raise UserError(message)
    for part in parts:
        records = part.records
        rows, images = (np.count_nonzero(np.bincount(side)) for side in (part.rows, part.images))
        say(
            f"{records.name}: {rows:,} of {counted(len(records.rows), 'row')} match "
            f"{images:,} of {counted(len(files), 'image')}"
        )
        say(f"  {records.layout}")
        used = {column for columns in records.layout.roles.values() for column in columns}
        if "tags" in records.values:
            used.update(withdrawing_columns(records.rows))
        if others := [column for column in records.rows if column not in used]:
            say(f"  no role: {listed(others, 8)}")
        for note in records.notes:
            warn(f"  {note}")
