import io
import struct
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageFile

from dermray.errors import ImageError
from dermray.images import decoding
from dermray.images.decoding import decode, from_image

RED, GREEN, BLUE, SKIN = (200, 30, 30), (30, 200, 30), (30, 30, 200), (220, 170, 140)
QUARTERS = np.array([[RED, GREEN], [BLUE, SKIN]], np.uint8)
PICTURE = QUARTERS.repeat(32, 0).repeat(48, 1)  # 96 x 64
FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "HEIF"]
# How a camera stores the picture for each EXIF orientation, from the standard's row/column table.
STORED = {
    1: PICTURE,
    2: PICTURE[:, ::-1],
    3: PICTURE[::-1, ::-1],
    4: PICTURE[::-1],
    5: PICTURE.swapaxes(0, 1),
    6: PICTURE.swapaxes(0, 1)[::-1],
    7: PICTURE.swapaxes(0, 1)[::-1, ::-1],
    8: PICTURE.swapaxes(0, 1)[:, ::-1],
}


def saved(picture, format="PNG", **options):
    if format == "HEIF":
        import pillow_heif

        pillow_heif.register_heif_opener()
    image = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
    buffer = io.BytesIO()
    lossy = {"quality": 95} if format in ("JPEG", "WEBP", "HEIF", "MPO") else {}
    image.save(buffer, format, **lossy, **options)
    return buffer.getvalue()


def assert_shows(photo, expected=QUARTERS, tolerance=4):
    """Compares the middle of each quarter."""
    width, height = photo.image.size
    seen = np.asarray(photo.image, int)[height // 4 :: height // 2, width // 4 :: width // 2]
    assert photo.image.mode == "RGB"
    assert np.abs(seen[:2, :2] - np.array(expected, int)).max() <= tolerance, seen.tolist()


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112], tags[0x010E] = orientation, "patient's name"
    return tags.tobytes()


def linear_profile():
    """sRGB's primaries without its curve, so a stored 128 is seen as 188."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    start = profile.index(b"para")
    profile[start : start + 16] = b"curv" + struct.pack(">4xIH2x", 1, 256)
    return bytes(profile)


def png_claiming(width, height):
    data = bytearray(saved(PICTURE))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("orientation", STORED)
def test_each_format_comes_out_upright(format, orientation):
    options = {} if format == "BMP" else {"exif": exif(orientation)}
    data = saved(STORED[orientation] if options else PICTURE, format, **options)
    for short_side, size in [(None, (96, 64)), (30, (48, 32))]:
        photo = decode(data, short_side)
        assert (photo.size, photo.image.size) == ((96, 64), size)
        assert_shows(photo)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_nothing_of_the_files_metadata_is_kept(format):
    image = decode(saved(PICTURE, format, exif=exif(1))).image
    assert (image.info, dict(image.getexif())) == ({}, {})
    assert b"patient" not in saved(image, format)


def test_damaged_exif_does_not_cost_the_photo():
    assert_shows(decode(saved(PICTURE, "JPEG", exif=b"Exif\0\0not a TIFF header")))


def test_a_phones_jpeg_with_a_second_picture_gives_the_first():
    second = Image.new("RGB", (16, 16))
    assert_shows(decode(saved(PICTURE, "MPO", save_all=True, append_images=[second]), 16))


def test_a_heic_files_thumbnail_does_not_stand_in_for_the_photo():
    large = PICTURE.repeat(2, 0).repeat(2, 1)
    photo = decode(saved(large, "HEIF", thumbnails=[96]), 40)
    assert np.array_equal(photo.image, decode(saved(large, "HEIF"), 40).image)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF"])
def test_a_colour_profile_is_applied(format):
    grey = np.full((64, 96, 3), 128, np.uint8)
    assert_shows(decode(saved(grey, format, icc_profile=linear_profile())), 188, tolerance=2)


@pytest.mark.parametrize("kind", ["sRGB", "junk"])
def test_an_srgb_or_unusable_profile_changes_nothing(kind):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    photo = decode(saved(PICTURE, icc_profile=srgb if kind == "sRGB" else b"junk"))
    assert np.array_equal(photo.image, PICTURE)


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_is_not_inverted(format):
    inks = np.dstack([255 - PICTURE, np.zeros((64, 96), np.uint8)])
    assert_shows(decode(saved(Image.frombytes("CMYK", (96, 64), inks.tobytes()), format), 16))


@pytest.mark.parametrize(
    ("value", "dtype", "format", "seen"),
    [
        (100, "u1", "JPEG", 100),
        (100 * 257, "<u2", "PNG", 100),
        (100 * 257, "<u2", "TIFF", 100),
        (100 * 257, ">u2", "TIFF", 100),
        (100 * 257, "i4", "TIFF", 100),
        (0.4, "f4", "TIFF", 102),
        (True, "?", "PNG", 255),
    ],
)
def test_grey_of_any_depth_keeps_its_brightness(value, dtype, format, seen):
    assert_shows(decode(saved(np.full((64, 96), value, dtype), format), 16), seen, tolerance=0)


def test_a_12_bit_tiff_keeps_its_brightness():
    packed = np.frombuffer(bytes.fromhex("666666") * 64 * 64, "<u2").reshape(64, 96)
    bits_per_sample = struct.Struct("<HHIH").pack
    data = saved(packed, "TIFF").replace(*(bits_per_sample(258, 3, 1, n) for n in (16, 12)))
    assert_shows(decode(data), 102, tolerance=0)  # 0x666 of 0xfff


def test_16_bit_colour_keeps_its_colours():
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    rows = b"".join(b"\0" + (row.astype(int) * 257).astype(">u2").tobytes() for row in PICTURE)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 96, 64, 16, 2, 0, 0, 0))
    data = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    assert_shows(decode(data), tolerance=0)


def test_a_palette_gives_its_colours_and_its_transparent_entry_white():
    image = Image.fromarray(np.arange(4, dtype="u1").reshape(2, 2).repeat(32, 0).repeat(48, 1))
    image.putpalette(QUARTERS.tobytes())
    assert_shows(decode(saved(image), 16), tolerance=0)
    assert_shows(decode(saved(image, transparency=3)), [[RED, GREEN], [BLUE, [255] * 3]], 0)


@pytest.mark.parametrize("channels", [2, 4])
def test_what_is_transparent_is_shown_on_white(channels):
    picture = np.full((64, 96, channels), 55, np.uint8)
    picture[..., -1] = np.array([[0, 255], [128, 255]]).repeat(32, 0).repeat(48, 1)
    assert_shows(decode(saved(picture), 16), [[[255], [55]], [[155], [55]]], tolerance=1)


@pytest.mark.parametrize(
    ("format", "size", "shrunk"),
    [
        ("JPEG", (600, 450), (300, 225)),
        ("JPEG", (600, 447), (600, 447)),
        ("JPEG", (4800, 3600), (300, 225)),
        ("PNG", (900, 700), (300, 234)),
        ("PNG", (100, 80), (100, 80)),
    ],
)
def test_a_picture_shrinks_by_whole_factors_and_never_below_the_short_side(format, size, shrunk):
    photo = decode(saved(Image.new("L", size), format), 224)
    assert (photo.size, photo.image.size) == (size, shrunk)


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_a_picture_in_memory_is_turned_once_and_left_unchanged(format):
    image = Image.open(io.BytesIO(saved(STORED[6], format, exif=exif(6))))
    assert_shows(from_image(image))
    assert_shows(from_image(image, 16))
    plain = Image.fromarray(PICTURE)
    from_image(plain).image.paste("black", (0, 0, 96, 64))
    assert np.array_equal(plain, PICTURE)


@pytest.mark.parametrize("format", FORMATS)
def test_a_truncated_file_is_an_error(format):
    noise = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    data = saved(noise, format)
    with pytest.raises(ImageError, match="damaged"):
        decode(data[: len(data) * 2 // 3], 16)


@pytest.mark.parametrize("format", ["JPEG", "MPO"])
@pytest.mark.parametrize("short_side", [None, 16])
def test_a_cut_jpeg_that_kept_its_end_marker_is_an_error_but_real_grey_is_not(format, short_side):
    picture = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    picture[32:] = 128
    second = {"save_all": True, "append_images": [Image.new("RGB", (8, 8))]}
    data = saved(picture, format, **(second if format == "MPO" else {}))
    assert decode(data, short_side).image.getpixel((-1, -1)) == (128, 128, 128)
    with pytest.raises(ImageError, match="last rows are missing"):
        decode(data[: len(data) // 2] + b"\xff\xd9", short_side)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not a JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not a JPEG"),
        (png_claiming(15_000, 14_001), "15,000 x 14,001, over the limit of 210 megapixels"),
        (png_claiming(60_000, 60_000), "210 megapixels"),
    ],
    ids=["empty", "web page", "postscript", "just too large", "far too large"],
)
def test_what_is_no_usable_image_is_refused_before_decoding(data, cause, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(ImageError, match=cause):
        decode(data)


def test_a_file_past_200_mb_is_refused():
    with pytest.raises(ImageError, match="limit of 200 MB"):
        decode(bytes(200_000_001))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.sampled_from(FORMATS[:-1]), st.integers(0, 400), st.integers(0, 255))
def test_a_changed_byte_gives_a_picture_or_an_image_error(format, position, value):
    data = bytearray(saved(PICTURE, format, exif=exif(6)))
    data[position % len(data)] = value
    try:
        photo = decode(bytes(data), 16)
    except ImageError:
        return
    assert photo.image.mode == "RGB"


def test_threads_wait_while_too_many_pixels_are_being_decoded(monkeypatch):
    develop, at_work, crowds = decoding._as_seen, set(), []

    def slowly(*arguments):
        at_work.add(threading.get_ident())
        time.sleep(0.05)
        crowds.append(len(at_work))
        at_work.remove(threading.get_ident())
        return develop(*arguments)

    budget = decoding._PixelBudget(2 * 96 * 64)
    monkeypatch.setattr(decoding, "_as_seen", slowly)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda data: decode(data, None, budget.holding), [saved(PICTURE)] * 6))
    assert max(crowds) == 2


@pytest.mark.parametrize(
    ("primaries", "transfer", "stored", "seen"),
    [
        (1, 13, (200, 120, 90), (200, 120, 90)),
        (12, 13, (234, 51, 35), (255, 0, 0)),  # sRGB's red in Display P3, from CSS Color 4
        (1, 8, (128, 128, 128), (188, 188, 188)),
        (9, 16, (97, 97, 97), (100, 100, 100)),  # ITU-R BT.2408's grey card: 38%, 26 nits
        (9, 18, (97, 97, 97), (100, 100, 100)),
    ],
)
def test_a_heics_colour_codes_are_applied(primaries, transfer, stored, seen):
    codes = {"color_primaries": primaries, "transfer_characteristics": transfer}
    data = saved(np.full((64, 96, 3), stored, np.uint8), "HEIF", **codes)
    assert_shows(decode(data), seen, tolerance=4)


@pytest.mark.parametrize("size", [(1, 65_536), (65_536, 1)])
def test_a_side_past_the_limit_is_refused(size):
    with pytest.raises(ImageError, match="65,535 pixels a side"):
        decode(saved(np.zeros(size, np.uint8), "PNG"))
    assert decode(saved(np.zeros((1, 65_535), np.uint8), "PNG")).size == (65_535, 1)
