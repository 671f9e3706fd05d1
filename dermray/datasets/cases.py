"""Images joined with what the user's tables say about them: one row, or case, for each image."""

from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256

import numpy as np
import pandas as pd
import pyarrow as pa

from dermray.console import counted, listed, say, warn
from dermray.datasets import agreement
from dermray.datasets.agreement import Claims
from dermray.datasets.folder_labels import read_folders
from dermray.datasets.inner_fields import inner_records
from dermray.datasets.joining import Joined, behind, claims_of, have_rows, join, read_given
from dermray.errors import ImageError, UserError, suggestion
from dermray.images.sources import image_files, path_columns
from dermray.tables.cells import parse_column
from dermray.tables.columns import columns_named
from dermray.tables.label_map import LabelMap
from dermray.tables.options import Tables
from dermray.tables.records import TAG_SEPARATOR, Records
from dermray.vocabulary.diagnoses import is_malignant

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


def read_cases(
    images: pa.Table,
    tables: Tables,
    *,
    folder_labels: bool = False,
    extra: Sequence[str] = (),
    listed_for: Sequence[str] = (),
) -> pd.DataFrame:
    """Join tables to images, and say how they were understood.

    Args:
        images: `path` and `image_id`, and if they are known `source`, `lesion_id`, `patient_id`
            and `sha256`. With hashes, or a whole listing, an id may name identical files.
        folder_labels: take classes from a source's own fields or folder names, if no table gives
            labels or tags, and the split from folders named train, val and test.
        extra: further columns of the tables to keep, as text.
        listed_for: any of `CASE_COLUMNS` and `extra`. Each gets a column `listed_<name>`, which
            says whether a table has a cell for the image, even a blank or `unknown` one. An id
            also gets `stated_<name>`, which is the tables' own and owes nothing to `images`.

    Returns:
        A row for each image, in order, with `CASE_COLUMNS` and `extra`. `tags` is a list, or None
        where the image was not annotated; `listed` says whether any table has a row for it.
    """
    return join_tables(images, tables, folder_labels, extra, listed_for=listed_for)[0]


def join_tables(
    images: pa.Table,
    tables: Tables,
    folder_labels: bool,
    extra: Sequence[str],
    optional: Sequence[str] = (),
    listed_for: Sequence[str] = (),
) -> tuple[pd.DataFrame, int]:
    """As `read_cases`, with those `optional` columns that a table has.

    Also gives how many images, at least, the truth names beyond these.
    """
    cases = pd.DataFrame({name: _missing(len(images), t) for name, t in CASE_COLUMNS.items()})
    label_map = LabelMap.read(tables.label_map)
    has_truth = bool(tables.labels or tables.tags)
    inner = inner_records(images, folder_labels and not has_truth, tables.columns, label_map)
    files = _files(images, inner)
    # Only for truth: scoring must not read an archive's files just to join its metadata.
    if has_truth and "file" in images.column_names and "sha256" not in files:
        files["sha256"] = _hashes_of_likely_copies(images, files["image_id"])
    read = read_given(tables, label_map, [*path_columns(images), *(inner.rows if inner else ())])
    joined, cases["lesion_id"], cases["patient_id"] = join(read, files, tables.columns)
    unmatched = max((table.unmatched() for table in joined if table.records.has_truth), default=0)
    if inner:
        joined.append(behind(inner, joined))
        has_truth |= inner.has_truth

    paths = files["path"]
    for field, resolve in agreement.RESOLVERS.items():
        if claims := claims_of(joined, field):
            cases[field] = agreement.agreed(field, claims, paths, resolve)
    cases["source"] = cases["source"].fillna(files["source"])
    if tags := claims_of(joined, "tags"):
        one_a_row = [_has_one_tag_a_row(j.records) for j in joined if "tags" in j.records.values]
        cases["tags"] = agreement.agreed_tags(tags, paths, one_a_row)
    labels = claims_of(joined, "label")
    cases["listed"] = have_rows(joined, len(files))
    for field in listed_for:
        with_field = [j for j in joined if _has_column_for(j.records, field)]
        cases[f"listed_{field}"] = have_rows(with_field, len(files))
        if field in ("lesion_id", "patient_id"):
            claims = claims_of(joined, role := field.removesuffix("_id"))
            namings = agreement.agreed_ids(role, claims, paths) or [_missing(len(files), "str")]
            patients = cases["patient_id"] if role == "lesion" else None
            cases[f"stated_{field}"] = agreement.one_id(namings, patients)
    if folder_labels and len(files):
        folders = read_folders(files)
        if not has_truth:
            labels = [_folder_claims(folders["label"], label_map)]
        usable = cases["listed"] if has_truth else folders["label"].notna()
        # A folder named for a split that holds every image only wraps them.
        if folders["split"][usable].fillna("train").nunique() > 1:
            cases["split"] = cases["split"].fillna(folders["split"])
    label_map.warn_of_unused()
    if labels:
        cases["label"] = agreement.agreed_labels(labels, paths)
    if cases["label"].isna().all():
        cases["label"] = cases["malignant"].map({True: "malignant", False: "benign"}).astype("str")
    by_name = parse_column(cases["label"], is_malignant, "boolean")[0]
    if (at_odds := (cases["malignant"] != by_name).fillna(False)).any():
        warn(
            f"Benign or malignant is at odds with the diagnosis for "
            f"{counted(at_odds.sum(), 'image')}, such as {paths[at_odds].iloc[0]} "
            f"({cases['label'][at_odds].iloc[0]}). Both are kept as given."
        )
    cases["malignant"] = cases["malignant"].fillna(by_name)
    present = [n for n in optional if any(columns_named(j.records.rows, n) for j in joined)]
    for name in (*extra, *present):
        if name not in cases:
            cases[name] = _extra_column(name, joined, files)
    return cases, unmatched


def _files(images: pa.Table, inner: Records | None) -> pd.DataFrame:
    """All that a table's row can name an image by."""
    files = pd.DataFrame(index=pd.RangeIndex(len(images)))
    for name in ("path", "image_id", "source", "lesion_id", "patient_id", "sha256"):
        if name in images.column_names:
            files[name] = pd.Series(images[name].cast(pa.large_string()), dtype="str")
        elif name != "sha256":
            files[name] = _missing(len(files), "str")
    for role in ("lesion", "patient"):
        if inner and role in inner.values:
            ids = inner.values[role].set_axis(files.index)
            files[f"{role}_id"] = files[f"{role}_id"].fillna(ids)
    return files


def _folder_claims(folders: pd.Series, label_map: LabelMap) -> Claims:
    names = parse_column(folders, label_map)[0]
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
    if dtype == "str":
        return pd.Series(pa.nulls(length, pa.large_string()), dtype=dtype)
    blank = pd.Series([None], dtype=dtype)
    return blank.take(np.zeros(length, int)).reset_index(drop=True)


def _has_column_for(records: Records, field: str) -> bool:
    if field not in CASE_COLUMNS:
        return bool(columns_named(records.rows, field))
    # A diagnosis says whether a lesion is malignant, too.
    roles = {"malignant", "label"} if field == "malignant" else {field.removesuffix("_id")}
    return bool(roles & {*records.values, *records.layout.blank_roles})


def _has_one_tag_a_row(records: Records) -> bool:
    several = records.values["tags"].str.contains(TAG_SEPARATOR, regex=False).any()
    return not several and not records.layout.is_flags("tags")


def _extra_column(name: str, joined: Sequence[Joined], files: pd.DataFrame) -> pd.Series:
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
