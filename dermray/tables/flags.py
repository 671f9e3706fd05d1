"""Columns of yes and no: which of them are one-hot classes, and which are lesion tags."""

import re
import shlex

import pandas as pd

from dermray.console import listed
from dermray.errors import UserError
from dermray.tables.cells import parse_column, parse_flag
from dermray.vocabulary import is_unknown, load, words
from dermray.vocabulary.diagnoses import is_standard

_WORDS = load("columns")["flags"]
_MOST_SPELLINGS_OF_FLAGS = 20


def may_be_finding(column: str) -> bool:
    excluded = (*_WORDS["not_findings"], *_WORDS["withdrawn"])
    return not re.search(rf"\b({'|'.join(excluded)})\b", " ".join(words(column)))


def _is_finding(column: str) -> bool:
    parts = [word for word in words(column) if word not in _WORDS["modifiers"]]
    if parts and re.fullmatch(r"tag\d*", parts[0]):
        return True
    return bool(parts) and all(re.match("|".join(_WORDS["findings"]), w) for w in parts)


def tag_columns(marks: pd.DataFrame, name: str) -> list[str]:
    """The yes/no columns that name findings, if any is marked. One with another name is a doubt."""
    highest = marks.max().dropna()
    columns = [column for column, mark in highest.items() if mark or _is_finding(column)]
    if doubts := [column for column in columns if not _is_finding(column)]:
        raise UserError(
            f"{name}: not every yes/no column is a lesion tag, and the name does not tell for "
            f"{listed(doubts, 8)}. Give this, less the columns that are no tags: "
            f"--column {shlex.quote('tags=' + ','.join(columns))}"
        )
    return columns if highest.any() else []


class Flags:
    """A table's yes/no columns, and those that would be but for a few cells."""

    def __init__(self, table: pd.DataFrame) -> None:
        clean = {}
        self.strays: dict[str, pd.Series] = {}
        for column in table:
            cells = table[column]
            if cells.head(1000).nunique() > _MOST_SPELLINGS_OF_FLAGS:
                continue
            values, refused = parse_column(cells, parse_flag, "float32")
            if not refused:
                clean[column] = values
            elif len(strays := cells[cells.isin(refused)]) < values.count():
                self.strays[column] = strays
        self.clean = pd.DataFrame(clean, index=table.index, copy=False)

    def check_clean(self, name: str, role: str) -> None:
        """Leaving such a column out would lose a class or a tag in silence."""
        for column, strays in self.strays.items():
            raise UserError(
                f"{name}, row {strays.index[0]}: {column} is {strays.iloc[0]!r}, where most rows "
                f"have yes or no. Mend it, or name the right columns with --column {role}=A,B."
            )


def one_hot_columns(flags: Flags, name: str) -> list[str]:
    """The columns that give each row one class, if the table has such a set."""
    marks = flags.clean
    standard = [column for column in marks if is_standard(column)]
    for columns in (standard, list(marks)):
        if len(columns) > 1 and marks[columns].dropna(how="all").sum(axis=1).eq(1).all():
            return columns if marks[columns].any(axis=None) else []
    flags.check_clean(name, "label")
    # Standard names leave no doubt, even if some rows have no class or (an error) two.
    others = [column for column in marks if column not in standard and not is_unknown(column)]
    return list(marks) if len(standard) > 1 and not marks[others].any(axis=None) else []
