"""What is kept of a photo while it is decoded: a small picture, and perceptual hashes."""

import io

import numpy as np
from PIL import Image

THUMBNAIL_SIDE = 200
FINE_HASH_WORDS = 4
_HASH_SIDE = 32
# Cosine frequencies 1 to 16. Frequency 0 is much the same in all photos of a centred lesion.
_COSINES = np.cos(np.outer(np.arange(1, 17), np.arange(_HASH_SIDE) + 0.5) * np.pi / _HASH_SIDE)


def shrink(photo: Image.Image) -> Image.Image:
    zoom = min(1, THUMBNAIL_SIDE / max(photo.size))
    size = max(1, round(photo.width * zoom)), max(1, round(photo.height * zoom))
    return photo.resize(size, Image.Resampling.BILINEAR, reducing_gap=1.0)


def as_jpeg(picture: Image.Image, quality: int = 80) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def perceptual_hash(thumbnail: Image.Image) -> str:
    """The signs of an 8 x 8 block of cosine coefficients, row by row, as 16 hex digits."""
    return np.packbits(_coefficients(thumbnail)[:8, :8] > 1e-6).tobytes().hex()


def fine_hashes(thumbnail: bytes) -> np.ndarray:
    """(8, FINE_HASH_WORDS) uint64: a 256-bit hash of the photo, and of each flip and turn of it.

    The bits are the signs of 16 x 16 cosine coefficients, and the first word has the lowest 8 x 8.
    """
    upright = _coefficients(Image.open(io.BytesIO(thumbnail), formats=["JPEG"]))
    mirror = np.resize([-1, 1], 16)  # mirroring negates the odd frequencies
    flips = np.stack([upright * x * y for x in (1, mirror) for y in (1, mirror[:, None])])
    blocks = np.concatenate([flips, flips.swapaxes(1, 2)]).reshape(8, 2, 8, 2, 8).swapaxes(2, 3)
    return np.packbits(blocks > 1e-6).view("<u8").reshape(8, FINE_HASH_WORDS)


def _coefficients(thumbnail: Image.Image) -> np.ndarray:
    gray = thumbnail.convert("L").resize((_HASH_SIDE, _HASH_SIDE), Image.Resampling.BILINEAR)
    return _COSINES @ np.asarray(gray) @ _COSINES.T
