"""From a file's bytes to the picture that a person sees: upright, 8-bit sRGB, nothing attached."""

import io
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from PIL import ExifTags, Image, UnidentifiedImageError

from dermray.errors import ImageError, NotAnImageError, OversizeImageError
from dermray.images.limits import MAX_PIXELS, check_bytes, check_pixels

# Pillow's own limit is lower than ours, and a phone's 200-megapixel photo would trip it.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# glibc gives blocks over 32 MB back when they are freed. Pillow's usual 16 MB blocks stay with
# their thread, so that each thread would go on holding the largest image it had ever decoded.
Image.core.set_block_size(64 * 2**20)

# Named, so that no file reaches Pillow's rarer readers, one of which runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "JPEG2000", "AVIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Photo:
    image: Image.Image  # RGB, and perhaps smaller than the original
    size: tuple[int, int]  # width and height of the upright original


class _PixelBudget:
    """Makes threads wait, in order of arrival, while too many pixels are being decoded."""

    def __init__(self, pixels: int) -> None:
        self._free = pixels
        self._queue = threading.Lock()
        self._freed = threading.Condition()

    @contextmanager
    def holding(self, pixels: int) -> Iterator[None]:
        with self._queue, self._freed:
            self._freed.wait_for(lambda: self._free >= pixels)
            self._free -= pixels
        try:
            yield
        finally:
            with self._freed:
                self._free += pixels
                self._freed.notify()


pixel_budget = _PixelBudget(MAX_PIXELS)
Holding = Callable[[int], AbstractContextManager[None]]


def decode(
    data: bytes, short_side: int | None = None, holding: Holding = pixel_budget.holding
) -> Photo:
    """Decode an image file, whatever its name. Raises ImageError with the cause.

    With `short_side`, the picture may be shrunk by a whole factor, to no less than that.
    """
    check_bytes(len(data))
    if not data:
        raise ImageError("the file is empty")
    with _image_faults():
        if data[128:132] == b"DICM":
            return _decode_dicom(data, short_side, holding)
        return _load(_open(data), data, short_side, holding)


def from_image(image: Image.Image, short_side: int | None = None) -> Photo:
    """Like `decode`, for a picture in memory, which is left as it is."""
    check_pixels(*image.size)
    with _image_faults(), pixel_budget.holding(image.width * image.height):
        image.load()
        photo = _as_seen(image, image.size, short_side)
    return _without_file(photo.image.copy() if photo.image is image else photo.image, photo.size)


def _open(data: bytes) -> Image.Image:
    if data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS and b"avif" not in data[12:32]:
        from pillow_heif import HeifImageFile

        return HeifImageFile(io.BytesIO(data))
    return Image.open(io.BytesIO(data), formats=_FORMATS)


def _load(image: Image.Image, data: bytes, short_side: int | None, holding: Holding) -> Photo:
    size = image.size
    check_pixels(*size)
    is_jpeg = image.format in ("JPEG", "MPO")  # a phone's JPEG with a second picture is an MPO
    # The draft of a HEIC file would be its embedded thumbnail, which is not the photo.
    is_drafted = bool(is_jpeg and short_side and image.draft(None, (short_side, short_side)))
    # A progressive JPEG holds all its coefficients in memory, however small the draft.
    width, height = size if image.info.get("progressive") else image.size
    with holding(width * height):
        image.load()
        if is_jpeg and _ends_early(image, data, short_side):
            raise ImageError("the image is damaged or truncated (its last rows are missing)")
        photo = _as_seen(image, size if is_drafted else image.size, short_side)
    return _without_file(photo.image, photo.size)


def _ends_early(jpeg: Image.Image, data: bytes, short_side: int | None) -> bool:
    """If a cut JPEG still has its end marker, libjpeg fills in mid-grey and raises nothing.

    Grey may be real. But only a decoder that wanted more data takes notice of being given some.
    """
    if jpeg.getpixel((-1, -1)) not in (128, (128, 128, 128)):
        return False
    body, end, _ = data.rpartition(b"\xff\xd9")
    padded = _open(body + bytes(range(255)) + end)
    if short_side:
        padded.draft(None, (short_side, short_side))
    return padded.tobytes() != jpeg.tobytes()


def _decode_dicom(data: bytes, short_side: int | None, holding: Holding) -> Photo:
    from dermray.images.dicom import Dicom

    dicom = Dicom(data)
    check_pixels(*dicom.size)
    if jpeg := dicom.plain_jpeg():
        image = _open(jpeg)
        image.info = {"progressive": image.info.get("progressive"), "icc_profile": dicom.profile}
        image.getexif().clear()
        return _load(image, jpeg, short_side, holding)
    with holding(dicom.size[0] * dicom.size[1]):
        photo = _as_seen(dicom.picture(), dicom.size, short_side)
    return _without_file(photo.image, photo.size)


def _as_seen(image: Image.Image, size: tuple[int, int], short_side: int | None) -> Photo:
    """Shrinks as early as it can, so that colour and rotation cost little."""
    turn, info = _UPRIGHT.get(_orientation(image)), image.info
    image = _opaque_8_bit(image)
    if short_side and (factor := min(image.size) // short_side) >= 2:
        image = image.reduce(factor)
    if info.get("icc_profile") or info.get("nclx_profile"):
        from dermray.images.colours import in_srgb  # it needs numpy, which is slow to import

        image = in_srgb(image, info)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if turn is not None:
        image = image.transpose(turn)
    is_sideways = turn in (_UPRIGHT[5], _UPRIGHT[6], _UPRIGHT[7], _UPRIGHT[8])
    return Photo(image, (size[1], size[0]) if is_sideways else size)


def _without_file(image: Image.Image, size: tuple[int, int]) -> Photo:
    """The same pixels without the file, and all it says about the patient, behind them."""
    pixels = image._new(image.im)  # `copy` would do, at the price of copying them
    pixels.info = {}
    return Photo(pixels, size)


def _orientation(image: Image.Image) -> int:
    if not image.info.keys() & {"exif", "xmp", "Raw profile type exif"}:
        return 1
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a photo whose EXIF is damaged as it is stored
        return 1


def _opaque_8_bit(image: Image.Image) -> Image.Image:
    """RGB, L or CMYK, with whatever was transparent shown on white."""
    if image.mode.startswith(("I", "F")):
        import numpy as np  # seldom needed, and most of a decoder process's start-up

        values = np.array(image, np.float32)
        if image.mode == "F":
            np.nan_to_num(values, copy=False)
        # Only 12- and 16-bit files say where white is. Others get the first range that fits.
        top = float(values.max())
        bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
        ranges = (2**bits - 1,) if image.mode.startswith("I;16") else (1, 255, 65535, top)
        values *= 255 / next(white for white in ranges if top <= white)
        return Image.fromarray(values.clip(0, 255, out=values).round(out=values).astype(np.uint8))
    if image.has_transparency_data:
        mode = "L" if image.mode in ("L", "LA") else "RGB"
        layer = image if image.mode == f"{mode}A" else image.convert(f"{mode}A")
        page = Image.new(mode, image.size, "white")
        page.paste(layer, mask=layer)
        return page
    return image if image.mode in ("RGB", "L", "CMYK") else image.convert("RGB")


@contextmanager
def _image_faults() -> Iterator[None]:
    try:
        yield
    except (ImageError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise NotAnImageError(
            "the file is not a JPEG, PNG, WebP, TIFF, BMP, HEIC or DICOM image, "
            "or its header is damaged"
        ) from None
    except Image.DecompressionBombError:
        raise OversizeImageError(
            f"the image is over the limit of {MAX_PIXELS // 10**6} megapixels"
        ) from None
    except Exception as error:  # decoders raise nearly anything at a damaged file
        cause = " ".join(str(error).split()) or type(error).__name__
        raise ImageError(f"the image is damaged or truncated ({cause})") from error
