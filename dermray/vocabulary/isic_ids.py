"""An ISIC id names one photo everywhere, however its file has been resized or recompressed."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

_ISIC_ID = r"(?i)^(isic_\d{7})(?:_downsampled)?$"
# Roboflow exports each augmented copy of `a.jpg` as `a_jpg.rf.<hash>.jpg`.
AUGMENTED_SUFFIX = r"(?i)(?:_[a-z]{3,4})?\.rf\.[0-9a-z]{20,32}$"


def isic_id(image_id: str | None) -> str | None:
    match = re.match(_ISIC_ID, image_id or "")
    return match[1].upper() if match else None


def isic_ids(image_ids: "pd.Series") -> "pd.Series":
    """`isic_id` of a whole column, without a loop in Python."""
    names = image_ids.astype("str")
    names = names.where(names.str.match(_ISIC_ID))
    return names.str.replace(_ISIC_ID, r"\1", regex=True).str.upper()
