"""An ISIC id names one photo everywhere, however its file has been resized or recompressed."""

import re

ISIC_ID = r"(?i)^(isic_\d{7})(?:_downsampled)?$"


def isic_id(image_id: str | None) -> str | None:
    match = re.match(ISIC_ID, image_id or "")
    return match[1].upper() if match else None
