"""The language of `--where`, which docs/filters.md describes."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dermray.errors import UserError, suggestion
from dermray.results.comparisons import BLANK, BOUND, Column
from dermray.vocabulary import name_key

# "site=face", or several such, or {"site": "face", "label": ["mel", "bcc"], "age": "40-60"}
Where = str | Iterable[str] | Mapping[str, object] | None

OF_RESULTS = "results."  # before a name, it asks for the column of RESULTS and not a table's

_COLUMN_NAMES = {
    **dict.fromkeys(["label", "diagnosis", "dx"], "label"),
    **dict.fromkeys(["tag", "tags"], "tags"),
    **dict.fromkeys(["lesion", "lesionid"], "lesion_id"),
    **dict.fromkeys(["patient", "patientid"], "patient_id"),
    **{name: name for name in ("malignant", "confirmation", "age", "sex", "site", "split")},
    "source": "source",
}
_CONDITION = re.compile(r"\s*([^<>=!]+?)\s*(>=|<=|>|<|!=|==?)\s*(\S.*?)\s*", re.DOTALL)


class Condition(NamedTuple):
    column: str
    sign: str
    value: str

    @classmethod
    def parse(cls, text: str) -> "Condition":
        if not isinstance(text, str) or not (found := _CONDITION.fullmatch(text)):
            raise UserError(f"--where takes COLUMN=VALUE, such as site=face, not {text!r}.")
        column, sign, value = found.groups()
        column, sign = _COLUMN_NAMES.get(name_key(column), column), sign.replace("==", "=")
        if (column, sign) == ("age", "=") and (bound := BOUND.fullmatch(value)):
            sign, value = bound.groups()  # older indexes store `age>=40` as `age=>=40`
        return cls(column, sign, value)


@dataclass(frozen=True)
class Filter:
    """A case must match every column. Several values for one column are alternatives."""

    conditions: tuple[Condition, ...] = ()

    @classmethod
    def parse(cls, where: "Where | Filter") -> "Filter":
        if isinstance(where, Filter):
            return where
        if isinstance(where, Mapping):
            where = [
                f"{column}={BLANK if value is None else value}"
                for column, values in where.items()
                for value in _alternatives(column, values)
            ]
        return cls._of(map(Condition.parse, [where] if isinstance(where, str) else where or ()))

    @classmethod
    def _of(cls, conditions: Iterable[Condition]) -> "Filter":
        return cls(tuple(sorted(set(conditions))))

    def __bool__(self) -> bool:
        return bool(self.conditions)

    def __str__(self) -> str:
        return " and ".join(self.texts)

    @property
    def texts(self) -> tuple[str, ...]:
        """What `parse` makes this filter from."""
        return tuple("".join(condition) for condition in self.conditions)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(condition.column for condition in self.conditions))

    @property
    def table_columns(self) -> list[str]:
        return [name for name in self.columns if not name.startswith(OF_RESULTS)]

    def renamed(self, names: Mapping[str, str]) -> "Filter":
        return self._of(c._replace(column=names.get(c.column, c.column)) for c in self.conditions)

    def matches(
        self,
        cases: pa.Table,
        unchanged: Mapping[str, np.ndarray] = MappingProxyType({}),
        may_be_typo: bool = True,
        known: Mapping[str, Collection[str]] = MappingProxyType({}),
    ) -> np.ndarray:
        """Whether each case passes.

        Args:
            unchanged: by column, the cases that passed before and have no cell today.
            may_be_typo: refuse a value that is unknown, and that no case has.
            known: by column, values that are no typos even if no case has them.
        """
        passes = np.ones(len(cases), bool)
        for name in self.columns:
            if name not in cases.column_names:
                hint = suggestion(name, sorted(cases.column_names))
                raise UserError(f"Cannot filter on {name!r}, as these cases do not keep it. {hint}")
            bare = name.removeprefix(OF_RESULTS)
            column = Column(bare, cases[name], known.get(name, ()), may_be_typo)
            fits = column.matches([(c.sign, c.value) for c in self.conditions if c.column == name])
            passes &= fits | unchanged.get(name, False)
        return passes


def _alternatives(column: str, values: object) -> Collection[object]:
    if not isinstance(values, list | set):
        return [values]
    if not values:  # to drop the condition would let every case through
        raise UserError(f"`where` has an empty list for {column!r}. Give one value or more.")
    return values
