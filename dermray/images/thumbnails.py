"""What is kept of a photo while it is decoded: a small picture, and a perceptual hash."""

import io

import numpy as np
from PIL import Image

THUMBNAIL_SIDE = 200
_HASH_SIDE = 32
# Cosine frequencies 1 to 8. Frequency 0 is much the same in all photos of a centred lesion.
_COSINES = np.cos(np.outer(np.arange(1, 9), np.arange(_HASH_SIDE) + 0.5) * np.pi / _HASH_SIDE)


def shrink(photo: Image.Image) -> Image.Image:
    zoom = min(1, THUMBNAIL_SIDE / max(photo.size))
    size = max(1, round(photo.width * zoom)), max(1, round(photo.height * zoom))
    return photo.resize(size, Image.Resampling.BILINEAR, reducing_gap=1.0)


def as_jpeg(picture: Image.Image, quality: int = 80) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def perceptual_hash(thumbnail: Image.Image) -> str:
    """The signs of an 8 x 8 block of cosine coefficients, row by row, as 16 hex digits.

    Mirroring a photo inverts the bits of the odd frequencies, so flipped copies can be found too.
    """
    gray = thumbnail.convert("L").resize((_HASH_SIDE, _HASH_SIDE), Image.Resampling.BILINEAR)
    return np.packbits(_COSINES @ np.asarray(gray) @ _COSINES.T > 1e-6).tobytes().hex()
