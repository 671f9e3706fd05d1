"""How large an image may be. Each check comes before the work that it guards."""

from dermray.errors import ImageError, OversizeImageError

MAX_BYTES = 200 * 10**6
MAX_PIXELS = 210 * 10**6
MAX_SIDE = 65_535
# Photos hardly compress, so only an archive of something else comes near this.
MAX_UNPACKED_TIMES, UNPACKED_ALLOWANCE = 20, 250 * 10**6


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise OversizeImageError(
            f"the file is {size / 10**6:,.1f} MB, over the limit of {MAX_BYTES // 10**6} MB"
        )


def check_unpacked(size: int, packed_size: int) -> None:
    if size > UNPACKED_ALLOWANCE + MAX_UNPACKED_TIMES * packed_size:
        raise OversizeImageError(
            f"it unpacks to over {MAX_UNPACKED_TIMES} times its size, and could fill the disk. "
            "If you trust it, unpack it yourself"
        )


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise OversizeImageError(
            f"the image is {width:,} x {height:,}, "
            f"over the limit of {MAX_PIXELS // 10**6} megapixels"
        )
    if max(width, height) > MAX_SIDE:
        raise OversizeImageError(
            f"the image is {width:,} x {height:,}, over the limit of {MAX_SIDE:,} pixels a side"
        )
    if width * height <= 0:
        raise ImageError("the image has no pixels")
