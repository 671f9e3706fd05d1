"""Images joined with what the user's tables say about them: one row, or case, for each image."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256

import numpy as np
import pandas as pd
import pyarrow as pa

from dermray.console import counted, say
from dermray.data import agreement
from dermray.data.agreement import Claims
from dermray.data.cells import parse_column
from dermray.data.columns import check_chosen, columns_named, find_layout, listed
from dermray.data.diagnoses import is_malignant, plain_name
from dermray.data.folder_labels import read_folders
from dermray.data.label_names import read_label_map
from dermray.data.matching import Pairs, match_ids, match_names
from dermray.data.records import TAG_SEPARATOR, Records, read_records
from dermray.data.sources import image_files, path_columns
from dermray.data.table_options import KINDS, Tables
from dermray.data.tables import read_tables
from dermray.errors import ImageError, UserError, suggestion

__all__ = ["Tables", "join_tables", "read_cases"]

CASE_COLUMNS = {
    "label": "str",
    "malignant": "boolean",
    "confirmation": "str",
    "tags": "object",
    "lesion_id": "str",
    "patient_id": "str",
    "age": "float64",
    "sex": "str",
    "site": "str",
    "split": "str",
    "source": "str",
    "listed": "bool",
}


@dataclass(frozen=True)
class _Joined:
    records: Records
    rows: np.ndarray
    images: np.ndarray

    def claims(self, values: pd.Series) -> Claims:
        return Claims(self.records.name, values.take(self.rows), self.images)

    def unmatched(self) -> int:
        """How many distinct names or ids found no image."""
        keys = self.records.rows[self.records.layout.roles[_key(self.records)][0]]
        return keys[np.bincount(self.rows, minlength=len(keys)) == 0].nunique()


def read_cases(
    images: pa.Table, tables: Tables, *, folder_labels: bool = False, extra: Sequence[str] = ()
) -> pd.DataFrame:
    """Join tables to images, and say how they were understood.

    Args:
        images: `path` and `image_id`, and if they are known `source`, `lesion_id`, `patient_id`
            and `sha256`. With hashes, or a whole listing, an id may name identical files.
        folder_labels: take classes from folder names, if no table gives labels or tags, and the
            split from folders named train, val and test.
        extra: further columns of the tables to keep, as text.

    Returns:
        A row for each image, in order, with `CASE_COLUMNS` and `extra`. `tags` is a list, or None
        where the image was not annotated; `listed` says whether any table has a row for it.
    """
    return join_tables(images, tables, folder_labels, extra)[0]


def join_tables(
    images: pa.Table,
    tables: Tables,
    folder_labels: bool,
    extra: Sequence[str],
    optional: Sequence[str] = (),
) -> tuple[pd.DataFrame, int]:
    """As `read_cases`, with those `optional` columns that a table has.

    Also gives how many images, at least, the truth names beyond these.
    """
    files = pd.DataFrame(index=pd.RangeIndex(len(images)))
    for name in ("path", "image_id", "source", "lesion_id", "patient_id", "sha256"):
        if name in images.column_names:
            files[name] = pd.Series(images[name].cast(pa.large_string()), dtype="str")
        elif name != "sha256":
            files[name] = _missing(len(files), "str")
    # Only for truth: scoring must not read an archive's files just to join its metadata.
    if (tables.labels or tables.tags) and "file" in images.column_names and "sha256" not in files:
        files["sha256"] = _hashes_of_likely_copies(images, files["image_id"])
    cases = pd.DataFrame({name: _missing(len(files), t) for name, t in CASE_COLUMNS.items()})
    label_map = read_label_map(tables.label_map) if tables.label_map else {}
    read = _read(tables, label_map, path_columns(images))
    joined, cases["lesion_id"], cases["patient_id"] = _join(read, files, tables.columns)

    paths = files["path"]
    for field, resolve in agreement.RESOLVERS.items():
        if claims := _claims(joined, field):
            cases[field] = agreement.agreed(field, claims, paths, resolve)
    cases["source"] = cases["source"].fillna(files["source"])
    if tags := _claims(joined, "tags"):
        one_a_row = [_has_one_tag_a_row(j.records) for j in joined if "tags" in j.records.values]
        cases["tags"] = agreement.agreed_tags(tags, paths, one_a_row)
    labels = _claims(joined, "label")
    cases["listed"] = _have_rows(joined, len(files))
    if folder_labels and len(files):
        folders = read_folders(files)
        has_truth = bool(tables.labels or tables.tags)
        if not has_truth:
            labels = [_folder_claims(folders["label"], label_map)]
        usable = cases["listed"] if has_truth else folders["label"].notna()
        # A folder named for a split that holds every image only wraps them.
        if folders["split"][usable].fillna("train").nunique() > 1:
            cases["split"] = cases["split"].fillna(folders["split"])
    if labels:
        cases["label"] = agreement.agreed_labels(labels, paths)
    if cases["label"].isna().all():
        cases["label"] = cases["malignant"].map({True: "malignant", False: "benign"}).astype("str")
    by_name = parse_column(cases["label"], is_malignant, "boolean")[0]
    if (at_odds := (cases["malignant"] != by_name).fillna(False)).any():
        say(
            f"Benign or malignant is at odds with the diagnosis for "
            f"{counted(at_odds.sum(), 'image')}, such as {paths[at_odds].iloc[0]} "
            f"({cases['label'][at_odds].iloc[0]}). Both are kept as given."
        )
    cases["malignant"] = cases["malignant"].fillna(by_name)
    present = [n for n in optional if any(columns_named(j.records.rows, n) for j in joined)]
    for name in (*extra, *present):
        if name not in cases:
            cases[name] = _extra_column(name, joined, files)
    truth = [table for table in joined if table.records.has_truth]
    return cases, max((table.unmatched() for table in truth), default=0)


def _folder_claims(folders: pd.Series, label_map: dict[str, str]) -> Claims:
    names = parse_column(folders, lambda name: label_map.get(plain_name(name), name))[0]
    if labelled := names.count():
        say(
            f"Labels from folder names, for {labelled:,} of {counted(len(names), 'image')}: "
            f"{listed(names.dropna().unique(), 10)}"
        )
    return Claims("folders", names, np.arange(len(names)))


def _hashes_of_likely_copies(listing: pa.Table, ids: pd.Series) -> pd.Series:
    """Hash the files whose namesakes all have one size, so that a row can name them together."""
    hashes = np.full(len(ids), None)
    sizes = pd.Series(listing["size"].to_numpy())[ids.duplicated(keep=False)]
    rows = sizes.index[sizes.groupby(ids[sizes.index]).transform("nunique") == 1].to_numpy()
    for row, file in zip(rows, image_files(listing.take(rows)), strict=True):
        with suppress(ImageError):
            hashes[row] = sha256(file.read()).hexdigest()
    return pd.Series(hashes, dtype="str")


def _missing(length: int, dtype: str) -> pd.Series:
    blank = pd.Series([None], dtype=dtype)
    return blank.take(np.zeros(length, int)).reset_index(drop=True)


def _have_rows(joined: Sequence[_Joined], count: int) -> np.ndarray:
    found = np.zeros(count, bool)
    for table in joined:
        found[table.images] = True
    return found


def _read(tables: Tables, label_map: dict[str, str], of_sources: list[str]) -> list[list[Records]]:
    """The tables at each path given. One given twice, as labels and as tags say, is read once."""
    kinds: dict[str, set[str]] = {}
    for kind in KINDS:
        for path in tables.paths(kind):
            kinds.setdefault(str(path), set()).add(kind)
    read = {path: read_tables(path) for path in kinds}
    if read:
        every = [rows for files in read.values() for _, rows in files]
        check_chosen(tables.columns, [*every, pd.DataFrame(columns=of_sources)])
    return [
        [
            read_records(name, rows, find_layout(rows, name, kinds[p], tables.columns), label_map)
            for name, rows in files
        ]
        for p, files in read.items()
    ]


def _join(
    tables: list[list[Records]], files: pd.DataFrame, chosen: Mapping[str, str]
) -> tuple[list[_Joined], pd.Series, pd.Series]:
    """Match every table's rows to images. Also gives the images' lesion and patient ids."""
    everything = [records for table in tables for records in table]
    ids = {role: [files[f"{role}_id"]] for role in ("lesion", "patient")}
    for records in everything:
        if not columns_named(records.rows, chosen.get("image", "")):
            _find_image_column(records, files)
    joined: dict[Records, _Joined] = {}
    # Tables keyed by lesion or patient come last, as the others say which images those have.
    for records in sorted(everything, key=lambda r: ("image", "lesion", "patient").index(_key(r))):
        joined[records] = table = _Joined(records, *_match(records, files, ids))
        for role, namings in ids.items():
            namings += agreement.agreed_ids(f"{role} id", _claims([table], role), files["path"])
    for parts in tables:
        _report([joined[records] for records in parts], files)
    patients = agreement.one_id(ids["patient"])
    in_order = [joined[records] for records in everything]
    return in_order, agreement.one_id(ids["lesion"], patients), patients


def _find_image_column(records: Records, files: pd.DataFrame) -> None:
    """A column with an unfamiliar name is the image's if it alone holds the images' names.

    An `id` of bare numbers may only count the rows, so it gives way to such a column.
    """
    roles, rows = records.layout.roles, records.rows
    numbers = rows[roles["image"][0]].dropna().head(1000) if "image" in roles else None
    if numbers is not None and not numbers.str.isdigit().all():
        return
    taken = {column for columns in roles.values() for column in columns}
    names = pd.concat([files["image_id"], files["path"].str.replace(r"^.*/", "", regex=True)])
    found = []
    for column in rows.columns.difference(taken):
        cells = rows[column].dropna().head(1000)
        cells = cells[~cells.str.isdigit()]  # any count may equal a name such as 1.jpg
        if len(cells) and names.isin(cells).any():
            found.append(column)
    if numbers is not None and found and names.isin(numbers).any():
        stems = rows[found[0]][numbers.index].str.replace(r"\.\w+$", "", regex=True)
        if not stems.equals(numbers):
            raise UserError(
                f"{records.name}: the image could be {roles['image'][0]!r} or {found[0]!r}. "
                "Choose with --column image=NAME."
            )
    elif len(found) == 1:
        roles["image"] = found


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
        names = records.rows[records.layout.roles[key][0]]
        return match_names(names, files, records.name, values.get("source"))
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
            pairs = match_ids(values["patient"] + "\n" + values[key], patients + "\n" + naming)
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


def _check_one_patient(records: Records, lesions: pd.Series, patients: pd.Series) -> None:
    shared = patients.groupby(lesions.array).nunique() > 1
    if shared.any():
        raise UserError(
            f"{records.name}: several patients have a lesion {shared.idxmax()!r}. "
            "Add a patient_id column to say whose each row is."
        )


def _report(parts: list[_Joined], files: pd.DataFrame) -> None:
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
        if others := [column for column in records.rows if column not in used]:
            say(f"  no role: {listed(others, 8)}")
        for note in records.notes:
            say(f"  {note}")


def _claims(joined: Sequence[_Joined], role: str) -> list[Claims]:
    return [j.claims(j.records.values[role]) for j in joined if role in j.records.values]


def _has_one_tag_a_row(records: Records) -> bool:
    several = records.values["tags"].str.contains(TAG_SEPARATOR, regex=False).any()
    return not several and not records.layout.is_flags("tags")


def _extra_column(name: str, joined: Sequence[_Joined], files: pd.DataFrame) -> pd.Series:
    claims = [
        j.claims(j.records.rows[column])
        for j in joined
        for column in columns_named(j.records.rows, name)[:1]
    ]
    if claims:
        return agreement.agreed(name, claims, files["path"], agreement.keep_first)
    if name in files:
        return files[name]
    known = dict.fromkeys([*(c for j in joined for c in j.records.rows), *CASE_COLUMNS])
    raise UserError(f"No table has a column {name!r}. {suggestion(name, known)}")
