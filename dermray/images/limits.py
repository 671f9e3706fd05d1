"""How large an image may be. Both checks come before the work that they guard."""

from dermray.errors import ImageError, OversizeImageError

MAX_BYTES = 200 * 10**6
MAX_PIXELS = 210 * 10**6


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise OversizeImageError(
            f"the file is {size / 10**6:,.1f} MB, over the limit of {MAX_BYTES // 10**6} MB"
        )


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise OversizeImageError(
            f"the image is {width:,} x {height:,}, "
            f"over the limit of {MAX_PIXELS // 10**6} megapixels"
        )
    if width * height <= 0:
        raise ImageError("the image has no pixels")
