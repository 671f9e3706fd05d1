"""What the cells of a column mean. Each distinct value is parsed once, however long the table."""

import ast
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import pandas as pd

from dermray.errors import UserError
from dermray.vocabulary import folded, is_unknown, name_key

_YES_NO = {
    **dict.fromkeys(["1", "true", "yes", "y", "x", "present", "wahr", "vrai"], True),
    **dict.fromkeys(["0", "false", "no", "n", "absent", "falsch", "faux"], False),
}
_MALIGNANT = {"malignant": True, "benign": False, "nonneoplastic": False, **_YES_NO}
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "holdout"], "test"),
}
_LIST = r'\[(.*)\]|\{"choices": ?\[(.*)\]\}'  # the second is Label Studio's
_NO_LITERAL = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)
_SCIENTIFIC = r"[0-9]([.,][0-9]+)?[eE]\+[0-9]{1,2}"
_NO_IDS = ["unknown", "unk", "none", "null", "nan", "na", "n/a", "missing", "-", "--", "?", "-1"]


def parse_column(
    cells: pd.Series, parse: Callable[[str], Any], dtype: str = "str"
) -> tuple[pd.Series, list[str]]:
    """The parsed column, and the values that `parse` refused, which are missing in it."""
    codes, distinct = cells.factorize()
    parsed, refused = [], []
    for text in distinct.tolist():
        try:
            parsed.append(None if is_unknown(text) else parse(text))
        except UserError:
            parsed.append(None)
            refused.append(text)
    values = pd.Series([*parsed, None], dtype=dtype)  # a blank's code is -1: the last
    return pd.Series(values.array.take(codes), cells.index, dtype, copy=False), refused


def whole_number(text: str) -> str:
    """`1.0`, `1,00` and `1e+00` are `1`. Other text stays as it is."""
    if re.fullmatch(r"\d{1,15}([.,]0+|([.,]\d+)?[eE][+-]\d\d?)", text):
        number = float(text.replace(",", "."))
        return str(int(number)) if number.is_integer() else text
    return text


def list_items(text: str) -> list[str] | None:
    """The items of a list as Python or JSON writes it, or None if the text is no list."""
    if not (found := re.fullmatch(_LIST, text, re.DOTALL)):
        return None
    inside = found[1] or found[2] or ""
    try:
        items = ast.literal_eval(f"[{inside}]")
    except _NO_LITERAL:  # written without quotes
        items = inside.split(",")
    if "' '" in inside:  # NumPy writes no commas, and Python would join its items
        items = re.findall(r"'([^']*)'", inside)
    return [name for item in items if (name := str(item).strip())]


def one_value(text: str) -> str | None:
    """What a cell says: itself, a list's only item, or the heaviest of `{'a': 0.7, 'b': 0.3}`."""
    items = list_items(text)
    if items is None and text.startswith("{"):
        try:
            fields = ast.literal_eval(text)
            if len(fields) == 1 and isinstance(only := next(iter(fields.values())), str):
                return None if is_unknown(only) else only  # VIA's `{"diagnosis": "nevus"}`
            weights = {str(name): float(w) for name, w in fields.items()}
        except (*_NO_LITERAL, AttributeError):
            return text
        items = [name for name, weight in weights.items() if weight == max(weights.values())]
    if items is None:
        return text
    if len(set(items)) > 1:
        raise UserError(f"{text!r} holds several values.")
    return items[0] if items and not is_unknown(items[0]) else None


def _look_up(meanings: dict[str, Any], text: str) -> Any:
    if (key := whole_number(folded(text))) in meanings:
        return meanings[key]
    if not re.search(r"\d", text) and name_key(text) in meanings:
        return meanings[name_key(text)]
    raise UserError(f"{text!r} is not understood.")


def parse_flag(text: str) -> bool:
    return _look_up(_YES_NO, text)


def parse_malignant(text: str) -> bool | None:
    return None if name_key(text).startswith("indeterminate") else _look_up(_MALIGNANT, text)


def parse_split(text: str) -> str:
    return _look_up(_SPLITS, text)


def split_named(folder: str) -> str | None:
    """The split of a folder such as `val`, `test_set` or `Training images`."""
    return _SPLITS.get(re.sub(r"(set|data|split|images|imgs)$", "", name_key(folder)))


def parse_confirmation(text: str) -> str | None:
    """HAM10000's codes in the Archive's words. PAD-UFES-20 only says if there was a biopsy."""
    biopsy = _YES_NO.get(whole_number(text).casefold())
    if biopsy is not None:
        return "histopathology" if biopsy else None
    return {
        "histo": "histopathology",
        "followup": "serial imaging showing no change",
        "consensus": "single image expert consensus",
        "confocal": "confocal microscopy with consensus dermoscopy",
    }.get(name_key(text), text.lower())


def without_exponents(ids: pd.Series, table: str) -> pd.Series:
    """Ids that were saved in scientific notation, as digits. Rounded ones are an error."""
    if not ids.str.contains("+", regex=False).any():
        return ids
    is_scientific = ids.str.fullmatch(_SCIENTIFIC)
    digits = {}
    for row, text in ids[is_scientific].drop_duplicates().items():
        number = Decimal(text.replace(",", "."))
        if len(number.as_tuple().digits) <= number.adjusted():
            raise UserError(
                f"{table}, row {row}: the {ids.name} {text!r} has lost digits, because a "
                "spreadsheet took it for a number. Different ids may now look the same. Export "
                "the table again from its origin, with that column formatted as text."
            )
        digits[text] = str(int(number)) if number == int(number) else text
    return ids.mask(is_scientific, ids.map(digits))


def parse_ids(cells: pd.Series, table: str) -> pd.Series:
    """Ids keep their zeros. `12.0` is how 12 is saved from a numeric column with blanks."""
    ids = without_exponents(cells.mask(cells.str.lower().isin(_NO_IDS)), table)
    if ids.str.endswith((".0", ",0")).any():
        ids = ids.str.replace(r"^(\d+)[.,]0$", r"\1", regex=True)
    return ids
