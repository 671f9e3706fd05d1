"""Which cells of one column meet its conditions: as names, ids, numbers, dates or yes and no."""

import operator
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dermray.errors import UserError, suggestion
from dermray.results.details import as_mask, is_among
from dermray.vocabulary import is_unknown
from dermray.vocabulary.diagnoses import is_standard, lineage, plain_name
from dermray.vocabulary.ids import id_key, id_keys
from dermray.vocabulary.patient import parse_sex, parse_site, site_lineage

BLANK = "blank"  # asks for the cells that are not recorded
_NONE = "none"  # asks for the lists that are empty

_NUMBER = r"\s*(-?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?)\s*"
BOUND = re.compile(rf"(>=|<=|>|<){_NUMBER}")
_RANGE = re.compile(rf"{_NUMBER}(?:(?:-|\u2013|\.\.|to){_NUMBER}|(\+))?")
_DECIMAL_COMMA = r"^(-?\d+),(\d{1,2}|\d{4,})$"  # 1,250 could be either, and so is no number
_DATE = r"\d{4}-\d\d-\d\d"
_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_TRUTH = dict.fromkeys(["true", "yes", "y", "1"], True)
_TRUTH |= dict.fromkeys(["false", "no", "n", "0"], False)
_IDS = ("lesion_id", "patient_id")
_NAMES = ("label", "site", "sex", "tags", *_IDS)  # never numbers, even where they are digits


def distinct_values(cells: pa.ChunkedArray) -> list[str]:
    flat = pc.list_flatten(cells) if pa.types.is_list(cells.type) else cells
    return sorted(flat.unique().drop_null().to_pylist())


@dataclass(frozen=True)
class Column:
    name: str
    cells: pa.ChunkedArray
    known: Collection[str]  # values that are no typos, even if no cell has them
    may_be_typo: bool

    def matches(self, conditions: Sequence[tuple[str, str]]) -> np.ndarray:
        """Values after `=` are alternatives. Those after `!=`, and all bounds, narrow them."""
        wanted: list[np.ndarray] = []
        required: list[np.ndarray] = []
        takes_blanks = False
        for sign, text in conditions:
            if sign in _COMPARISONS:
                required.append(self._compared(sign, text))
                continue
            for value in self._values(text):
                if value.lower() == BLANK and not self._has(value):
                    takes_blanks |= sign == "="
                    required += [~self._is_blank] if sign == "!=" else []
                elif sign == "!=":
                    required.append(~self._equal(value) & ~self._is_blank)
                else:
                    is_bound = BOUND.fullmatch(value) and self._holds_numbers
                    (required if is_bound else wanted).append(self._equal(value))
        required += [np.any(wanted, axis=0)] if wanted else []
        passes = np.all(required, axis=0) if required else np.zeros(len(self.cells), bool)
        return passes | self._is_blank if takes_blanks else passes

    def _values(self, text: str) -> list[str]:
        """Commas part alternatives, unless they are part of one name."""
        pieces = [piece for piece in map(str.strip, text.split(",")) if piece]
        if self.name in _IDS:
            return list(dict.fromkeys([text, *pieces]))
        if len(pieces) > 1 and (self._has(text) or (self.name == "label" and is_standard(text))):
            return [text]
        return pieces or [text]

    def _equal(self, value: str) -> np.ndarray:
        if self.name in _IDS:
            return as_mask(pc.equal(self._id_keys, id_key(value)))
        if pa.types.is_boolean(self.cells.type):
            if value.lower() not in _TRUTH:
                raise UserError(f"{self.name} is yes or no, not {value!r}.")
            return as_mask(pc.equal(self.cells, _TRUTH[value.lower()]))
        # In a table, one number is compared as it is written, since it may be a code.
        is_range = not re.fullmatch(_NUMBER, value) and self._holds_numbers
        if self._is_numeric or (is_range and not self._has(value)):
            return self._within(value)
        if not pa.types.is_list(self.cells.type):
            return is_among(self.cells, self._accepted(value))
        if value.lower() == _NONE and not self._has(value):
            return as_mask(pc.equal(pc.list_value_length(self.cells), 0))
        is_accepted = is_among(pc.list_flatten(self.cells), self._accepted(value))
        passes = np.zeros(len(self.cells), bool)
        passes[pc.list_parent_indices(self.cells).to_numpy()[is_accepted]] = True
        return passes

    def _accepted(self, value: str) -> pa.Array:
        """The names that a typed one covers: the face has a nose, and `mel` is melanoma."""
        names = self._covered.get(self._terms(value)[0], [])
        if value.lower() in _TRUTH and self._holds_flags:
            names = [n for n in self._recorded if _TRUTH[_plain(n)] == _TRUTH[value.lower()]]
        elif self.may_be_typo and not names and not self._is_valid(value):
            choices = list(dict.fromkeys([*self._present, *self.known]))
            hint = suggestion(value, choices) if choices else f"No case has a recorded {self.name}."
            if is_unknown(value):
                hint = f"For the cases without one, give {self.name}={BLANK}."
            raise UserError(f"No case has {self.name} {value!r}. {hint}")
        return pa.array(names, pa.string())

    def _is_valid(self, value: str) -> bool:
        return (
            self._has(value)
            or self.name == "sex"
            or (self.name == "label" and is_standard(value))
            or (self.name == "site" and bool(parse_site(value)))
            or _plain(value) in map(_plain, self.known)
        )

    def _terms(self, value: str) -> tuple[str | None, ...]:
        """What all spellings of a value share, then each broader term."""
        match self.name:
            case "label":
                return lineage(value)
            case "site":
                return site_lineage(value)
            case "sex":
                return (parse_sex(value),)
        return (_plain(value),)

    def _within(self, value: str) -> np.ndarray:
        if bound := BOUND.fullmatch(value):
            return self._compared(*bound.groups())
        if found := _RANGE.fullmatch(value):
            low, high = float(found[1]), float("inf" if found[3] else found[2] or found[1])
            if low <= high:
                # Someone of 29.5 is still 29, so 0-29 and 30-49 leave no gap.
                is_in_years = self.name == "age" and high.is_integer()
                reached = np.floor(self._numbers) if is_in_years else self._numbers
                return (self._numbers >= low) & (reached <= high)
        if self.name == "age":
            raise UserError(f"{value!r} is not an age or a range. Give 45, 40-60 or 60+.")
        raise UserError(f"{self.name} takes a number or a range such as 0.5-1, not {value!r}.")

    def _compared(self, sign: str, value: str) -> np.ndarray:
        if re.fullmatch(_DATE, value) and self._is_text:
            self._require(sign, "dates such as 2025-12-31", self._unlike(rf"{_DATE}([ T].*)?"))
            days = np.array([text[:10] for text in self._recorded], str)
            fitting = pa.array(self._recorded, pa.string()).filter(_COMPARISONS[sign](days, value))
            return is_among(self.cells, fitting)
        if not self._is_numeric:
            if not self._is_text or self.name in _NAMES:
                raise UserError(f"Only numbers and dates can be compared. Give {self.name}=VALUE.")
            self._require(sign, "numbers", self._not_numbers)
        if not re.fullmatch(_NUMBER, value):
            raise UserError(f"{self.name}{sign} takes a number, such as 40 or 0.5, not {value!r}.")
        # A Python float takes the array's precision, so a float32 of 0.9 is not below 0.9.
        return _COMPARISONS[sign](self._numbers, float(value))

    def _require(self, sign: str, kind: str, others: Sequence[str]) -> None:
        if others:
            raise UserError(f"{self.name}{sign} needs {kind}, but the column has {others[0]!r}.")

    def _unlike(self, pattern: str) -> list[str]:
        return [text for text in self._recorded if not re.fullmatch(pattern, text)]

    def _has(self, value: str) -> bool:
        return _plain(value) in self._plain_names

    @property
    def _is_numeric(self) -> bool:
        return bool(pa.types.is_floating(self.cells.type) or pa.types.is_integer(self.cells.type))

    @property
    def _is_text(self) -> bool:
        kind = self.cells.type
        return not (self._is_numeric or pa.types.is_boolean(kind) or pa.types.is_list(kind))

    @cached_property
    def _present(self) -> list[str]:
        has_names = self._is_text or pa.types.is_list(self.cells.type)
        return distinct_values(self.cells) if has_names else []

    @cached_property
    def _recorded(self) -> list[str]:
        return [text for text in self._present if not is_unknown(text)]

    @cached_property
    def _plain_names(self) -> set[str]:
        return set(map(_plain, self._present))

    @cached_property
    def _covered(self) -> dict[str | None, list[str]]:
        names = defaultdict(list)
        for name in self._present:
            for term in self._terms(name):
                names[term].append(name)
        return names

    @cached_property
    def _id_keys(self) -> pa.Array:
        return pa.array(id_keys(self.cells.to_pandas()))

    @cached_property
    def _is_blank(self) -> np.ndarray:
        is_null = as_mask(self.cells.is_null(nan_is_null=self._is_numeric))
        if not self._is_text or self.name in _NAMES:
            return is_null
        return ~is_among(self.cells, pa.array(self._recorded, pa.string()))

    @property
    def _is_free_text(self) -> bool:
        return self._is_text and self.name not in _NAMES and bool(self._recorded)

    @cached_property
    def _holds_flags(self) -> bool:
        return self._is_free_text and all(_plain(text) in _TRUTH for text in self._recorded)

    @cached_property
    def _holds_numbers(self) -> bool:
        return self._is_numeric or (self._is_free_text and not self._not_numbers)

    @cached_property
    def _not_numbers(self) -> list[str]:
        return self._unlike(f"{_NUMBER}|{_DECIMAL_COMMA}")

    @cached_property
    def _numbers(self) -> np.ndarray:
        """NaN where none is recorded."""
        if self._is_numeric:
            return self.cells.to_numpy()
        numbers = pa.array([float(text.replace(",", ".")) for text in self._recorded], pa.float64())
        places = pc.index_in(self.cells, pa.array(self._recorded, pa.string()))
        return numbers.take(places).to_numpy()


def _plain(text: str) -> str:
    """A column of whole numbers with blanks saves 2 as 2.0."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", plain_name(text))
