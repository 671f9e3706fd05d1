"""When two ids of a patient, a lesion or an image are one id."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

_NUMBER = r"^0*([0-9]+)(?:[.,]0+)?$"


def id_key(text: str) -> str:
    """What the spellings of one id share. Compare ids by it, but show and store them as written.

    Case does not count, and nor do the zeros that a spreadsheet takes from a number or adds to it:
    `00482`, `482` and `482.0` are one id. `P007` is not `P7`, as no spreadsheet changes those.
    """
    return re.sub(_NUMBER, r"\1", text.strip().lower())


def id_keys(ids: "pd.Series") -> "pd.Series":
    """`id_key` of a whole column. A missing id stays missing."""
    ids = ids.astype("str")
    keys = ids.str.strip().str.lower()
    if (keys.str.startswith("0") | keys.str.endswith((".0", ",0", "00"))).any():
        keys = keys.str.replace(_NUMBER, r"\1", regex=True)
    # Arrow and Python give a few letters different lower cases, such as the Turkish dotted I.
    accented = (ids.notna() & ~ids.str.isascii()).to_numpy()
    if accented.any():
        keys[accented] = list(map(id_key, ids[accented]))
    return keys
