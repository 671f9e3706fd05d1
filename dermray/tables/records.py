"""One table's rows as values that mean the same in every source."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dermray.console import counted
from dermray.errors import UserError
from dermray.tables import cells
from dermray.tables.columns import Layout, withdrawn_rows
from dermray.tables.label_map import LabelMap
from dermray.tables.reading import Table
from dermray.vocabulary import is_unknown, load, name_key
from dermray.vocabulary.diagnoses import display_name
from dermray.vocabulary.patient import parse_age, parse_sex, parse_site

# An image's tags travel as one string, so that they are joined and compared like any other value.
TAG_SEPARATOR = "\x1f"

_PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "age": (parse_age, "float64"),
    "sex": (parse_sex, "str"),
    "site": (parse_site, "str"),
    "malignant": (cells.parse_malignant, "boolean"),
    "confirmation": (cells.parse_confirmation, "str"),
    "split": (cells.parse_split, "str"),
    "source": (str, "str"),
}


@dataclass(eq=False)
class Records:
    """A table's rows under the names of their roles, and what there is to say about them."""

    name: str
    rows: pd.DataFrame
    layout: Layout
    folders: pd.Categorical | None = None  # as in `Table`
    values: dict[str, pd.Series] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    has_several_photos_a_row: bool = False

    @property
    def has_truth(self) -> bool:
        return bool(self.values.keys() & {"label", "malignant", "tags"})


def read_records(table: Table, layout: Layout, renamed: LabelMap) -> Records:
    records = Records(table.name, table.rows, layout, table.folders)
    for role, columns in layout.roles.items():
        if role == "image":
            continue
        if role in ("lesion", "patient"):
            values = cells.parse_ids(table.rows[columns[0]], table.name)
        elif role == "tags":
            values = _tags(records, renamed)
        elif role == "label" and layout.is_flags(role):
            values = _one_hot_labels(records, renamed)
        elif role == "label":
            values = _parsed(records, role, lambda text: renamed(cells.whole_number(text)), "str")
        else:
            values = _parsed(records, role, *_PARSERS[role])
        records.values[role] = values
    return records


def _parsed(records: Records, role: str, parse: Callable[[str], Any], dtype: str) -> pd.Series:
    """Each row's value from the first of the role's columns that has one."""

    def parse_cell(text: str) -> Any:
        return None if (value := cells.one_value(text)) is None else parse(value)

    values = pd.Series(index=records.rows.index, dtype=dtype)
    not_understood = pd.Series(index=records.rows.index, dtype="str")
    for column in records.layout.roles[role]:
        written = records.rows[column]
        parsed, refused = cells.parse_column(written, parse_cell, dtype)
        values = values.fillna(parsed)
        if refused:
            not_understood = not_understood.fillna(written.where(written.isin(refused)))
    not_understood = not_understood[values.isna()].dropna()
    if len(not_understood):
        examples = not_understood.drop_duplicates()
        if role == "split" and values.notna().any():  # left blank, they could be trained on
            raise UserError(
                f"{records.name}, row {examples.index[0]}: the split {examples.iloc[0]!r} is none "
                "of train, validation and test. Mend it, or ignore the column with --column split=."
            )
        shown = ", ".join(f"{text!r} (row {row})" for row, text in examples.head(5).items())
        fault = "is not one diagnosis" if role == "label" else "not understood"
        records.notes.append(
            f"{role} {fault} in {counted(len(not_understood), 'row')}, left blank: "
            f"{shown}{', ...' if len(examples) > 5 else ''}"
        )
    return values


def _one_hot_labels(records: Records, renamed: LabelMap) -> pd.Series:
    flags = records.layout.flags[records.layout.roles["label"]].eq(1)
    marks = flags.sum(axis=1)
    if (marks > 1).any():
        row = (marks > 1).idxmax()
        raise UserError(
            f"{records.name}, row {row}: {' and '.join(flags.columns[flags.loc[row]])} are marked, "
            "but an image has one diagnosis. Mend the row, or give the table as --tags."
        )
    # ISIC 2019's UNK is a finding, "none of the others", where `unknown` is the lack of one.
    names = [None if is_unknown(c) and c != "UNK" else renamed(c) for c in flags]
    labels = pd.Series(names, dtype="str").take(flags.to_numpy().argmax(axis=1))
    labels = labels.set_axis(flags.index).where(marks == 1)
    if marks.all():
        return labels
    is_zeros = records.layout.flags[flags.columns].eq(0).all(axis=1)
    for implied in load("columns")["zeros"]:
        if set(map(display_name, flags)) == set(implied["columns"]) and is_zeros.any():
            records.notes.append(
                f"{counted(is_zeros.sum(), 'row')} of zeros taken as {implied['label']}, "
                f"as in {implied['origin']}"
            )
            return labels.mask(is_zeros, renamed(implied["label"]))
    records.notes.append(f"no class is marked in {counted((marks == 0).sum(), 'row')}")
    return labels


def _tags(records: Records, renamed: LabelMap) -> pd.Series:
    columns = records.layout.roles["tags"]
    if records.layout.is_flags("tags"):
        tags = _flagged_tags(records.layout.flags[columns], renamed)
    elif len(columns) == 1:
        tags = _listed_tags(records.rows[columns[0]], renamed)
    else:
        odd = next(column for column in columns if column not in records.layout.flags)
        raise UserError(f"{records.name}: the tag column {odd!r} holds more than yes and no.")
    withdrawn = withdrawn_rows(records.rows)
    if withdrawn.any():
        records.notes.append(f"no tags from {counted(withdrawn.sum(), 'row')} marked as not to use")
    return tags.mask(withdrawn)


def _flagged_tags(flags: pd.DataFrame, renamed: LabelMap) -> pd.Series:
    marks = flags.to_numpy()
    rows, columns = np.divmod(np.flatnonzero(marks == 1), marks.shape[1])
    names = pa.array(list(map(renamed, flags))).take(columns)
    ends = np.bincount(rows, minlength=len(marks)).cumsum()
    lists = pa.LargeListArray.from_arrays(np.append(0, ends), names)
    tags = pd.Series(pc.binary_join(lists, TAG_SEPARATOR), dtype="str").set_axis(flags.index)
    # Where no is written out, a row of blanks was never annotated. Elsewhere a blank is a no.
    return tags.mask(np.isnan(marks).all(axis=1)) if (marks == 0).any() else tags


def _listed_tags(lists: pd.Series, renamed: LabelMap) -> pd.Series:
    # Beside semicolons or bars, a comma is part of a name.
    delimiter = "[;|\n]" if lists.str.contains("[;|\n]").any() else ","

    def parse(text: str) -> str:
        if (names := cells.list_items(text)) is None:
            names = re.split(delimiter, text)
        given = (n.strip() for n in names if not is_unknown(n) and name_key(n) != "none")
        return TAG_SEPARATOR.join(map(renamed, given))

    tags = cells.parse_column(lists, parse)[0].mask(lists == "[]", "")
    # As with flags: where "none" is written out, a blank was never annotated.
    return tags if (tags == "").any() else tags.mask(lists.isna(), "")
