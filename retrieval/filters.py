"""`--where COLUMN=VALUE`: which cases a search or a build takes."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dermray.errors import UserError, suggestion
from dermray.vocabulary import name_key
from dermray.vocabulary.diagnoses import is_standard, lineage, plain_name
from dermray.vocabulary.ids import id_key, id_keys
from dermray.vocabulary.patient import parse_sex, parse_site, site_lineage

# "site=face", or several such, or {"site": "face", "label": ["mel", "bcc"], "age": "40-60"}
Where = str | Iterable[str] | Mapping[str, object] | None

_COLUMN_NAMES = {
    **dict.fromkeys(["label", "diagnosis", "dx"], "label"),
    **dict.fromkeys(["tag", "tags"], "tags"),
    **dict.fromkeys(["lesion", "lesionid"], "lesion_id"),
    **dict.fromkeys(["patient", "patientid"], "patient_id"),
    **{name: name for name in ("malignant", "confirmation", "age", "sex", "site", "split")},
    "source": "source",
}
_CONDITION = re.compile(r"\s*([^<>=!]+?)\s*(>=|<=|>|<|==?)\s*(\S.*?)\s*", re.DOTALL)
_NUMBER = r"\s*(\d+(?:\.\d+)?)\s*"
_RANGE = re.compile(rf"{_NUMBER}(?:(?:-|\u2013|\.\.|to){_NUMBER})?")
_BOUND = re.compile(rf"(>=|<=|>|<){_NUMBER}")
_COMPARISONS = {">=": np.greater_equal, "<=": np.less_equal, ">": np.greater, "<": np.less}
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class Filter:
    """A case must match every column. Several values for one column are alternatives."""

    conditions: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, where: Where) -> Filter:
        if isinstance(where, Mapping):
            where = [
                f"{column}={value}"
                for column, values in where.items()
                for value in (values if isinstance(values, list | set) else [values])
            ]
        conditions = []
        for text in [where] if isinstance(where, str) else where or ():
            if not (found := _CONDITION.fullmatch(text)):
                raise UserError(f"--where takes COLUMN=VALUE, such as site=face, not {text!r}.")
            column = _COLUMN_NAMES.get(name_key(found[1]), found[1])
            sign = found[2].lstrip("=")
            if sign and column != "age":
                raise UserError(f"Only age can be compared with {sign}. Give {column}=VALUE.")
            conditions.append((column, sign + found[3]))
        return cls(tuple(sorted(set(conditions))))

    def __bool__(self) -> bool:
        return bool(self.conditions)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for column, _ in self.conditions))

    @property
    def texts(self) -> tuple[str, ...]:
        """What `parse` makes this filter from."""
        return tuple(f"{column}={value}" for column, value in self.conditions)

    def matches(
        self,
        cases: pa.Table,
        unchanged: Mapping[str, np.ndarray] = MappingProxyType({}),
        may_be_typo: bool = True,
    ) -> np.ndarray:
        """Whether each case passes. One whose value is not recorded never does.

        Args:
            unchanged: by column, the cases that passed before and have no cell today.
            may_be_typo: refuse a value that is unknown, and that no case has.
        """
        passes, known = np.ones(len(cases), bool), sorted(set(_COLUMN_NAMES.values()))
        for column in self.columns:
            if column not in cases.column_names:
                raise UserError(f"Cannot filter on {column!r}. {suggestion(column, known)}")
            values = [value for name, value in self.conditions if name == column]
            fits = _column_matches(column, cases[column], values, may_be_typo)
            passes &= fits | unchanged.get(column, False)
        return passes


def distinct_values(cells: pa.ChunkedArray) -> list[str]:
    flat = pc.list_flatten(cells) if pa.types.is_list(cells.type) else cells
    return sorted(flat.unique().drop_null().to_pylist())


def _column_matches(
    column: str, cells: pa.ChunkedArray, values: list[str], may_be_typo: bool
) -> np.ndarray:
    if column == "age":
        return _age_matches(cells.to_numpy(), values)
    if column == "malignant":
        if unknown := [value for value in values if value.lower() not in _TRUTH]:
            raise UserError(f"malignant is yes or no, not {unknown[0]!r}.")
        return _is_in(cells, pa.array([_TRUTH[value.lower()] for value in values]))
    if column in ("lesion_id", "patient_id"):
        ids = [*values, *(piece for value in values for piece in _pieces(value))]
        return id_keys(cells.to_pandas()).isin(list(map(id_key, ids))).to_numpy()
    present = distinct_values(cells)
    accepted = [name for value in values for name in _accepted(column, value, present, may_be_typo)]
    wanted = pa.array(accepted, pa.string())
    if column != "tags":
        return _is_in(cells, wanted)
    passes = np.zeros(len(cells), bool)
    passes[pc.list_parent_indices(cells).to_numpy()[_is_in(pc.list_flatten(cells), wanted)]] = True
    return passes


def _is_in(cells: pa.ChunkedArray, wanted: pa.Array) -> np.ndarray:
    return pc.is_in(cells, wanted).to_numpy().astype(bool, copy=False)


def _pieces(value: str) -> list[str]:
    return [piece for piece in map(str.strip, value.split(",")) if piece]


def _accepted(column: str, value: str, present: list[str], may_be_typo: bool) -> list[str]:
    """The recorded values that a typed one covers: the face has a nose, and `mel` is melanoma."""
    is_known = plain_name(value) in map(plain_name, present)
    is_known |= column == "label" and is_standard(value)
    if "," in value and not is_known:
        pieces = _pieces(value)
        return [name for piece in pieces for name in _accepted(column, piece, present, may_be_typo)]
    term = _terms(column, value)[0]
    accepted = [name for name in present if term in _terms(column, name)]
    is_valid = accepted or is_known or column == "sex" or (column == "site" and parse_site(value))
    if may_be_typo and not is_valid:
        hint = suggestion(value, present) if present else f"No case has a recorded {column}."
        raise UserError(f"No case has {column} {value!r}. {hint}")
    return accepted


def _terms(column: str, value: str) -> tuple[str | None, ...]:
    """What all spellings of a value share, then each broader term."""
    match column:
        case "label":
            return lineage(value)
        case "site":
            return site_lineage(value)
        case "sex":
            return (parse_sex(value),)
    return (plain_name(value),)


def _age_matches(ages: np.ndarray, values: list[str]) -> np.ndarray:
    """Ranges are alternatives, but bounds narrow each other: `age>=40` and `age<60`."""
    ranges, bounds = [], []
    for value in (piece.strip() for text in values for piece in text.split(",")):
        if found := _BOUND.fullmatch(value):
            bounds.append(_COMPARISONS[found[1]](ages, float(found[2])))
        elif found := re.fullmatch(rf"{_NUMBER}\+", value):
            ranges.append(ages >= float(found[1]))
        elif (found := _RANGE.fullmatch(value)) and float(found[1]) <= float(found[2] or "inf"):
            low, high = float(found[1]), float(found[2] or found[1])
            # Someone of 29.5 is still 29, so 0-29 and 30-49 leave no gap.
            reached = np.floor(ages) if high.is_integer() else ages
            ranges.append((ages >= low) & (reached <= high))
        else:
            raise UserError(f"{value!r} is not an age or a range. Give 45, 40-60 or 60+.")
    return np.all([*bounds, np.any(ranges, axis=0)] if ranges else bounds, axis=0)
