import io
from functools import partial

import numpy as np
import pytest
from imagecodecs import jpeg8_encode, jpegls_encode
from pydicom import Dataset, encaps, uid

from dermray.errors import ImageError
from dermray.images import dicom
from dermray.images.decoding import decode
from tests.images.test_decoding import PICTURE, QUARTERS, assert_shows, linear_profile, saved


def dataset(values=PICTURE, colours="RGB", bits=8, **elements):
    made = Dataset()
    made.SOPClassUID = uid.VLPhotographicImageStorage
    made.set_pixel_data(values, colours, bits)
    made.update(elements)
    return made


def encoded(made, syntax=None):
    if syntax:
        made.file_meta.TransferSyntaxUID = syntax
    buffer = io.BytesIO()
    made.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def with_jpeg(jpeg, **elements):
    made = dataset(PhotometricInterpretation="YBR_FULL_422", **elements)
    made.PixelData = encaps.encapsulate([jpeg])
    return encoded(made, uid.JPEGBaseline8Bit)


def quarters(values, dtype):
    return np.array(values, dtype).reshape(2, 2).repeat(32, 0).repeat(48, 1)


def test_a_jpeg_inside_as_in_isic_2020_equals_that_jpeg():
    jpeg = saved(PICTURE, "JPEG")
    photo = decode(with_jpeg(jpeg), 16)
    assert_shows(photo)
    assert photo.size == (96, 64)
    assert np.array_equal(photo.image, decode(jpeg, 16).image)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
def test_uncompressed_colour_is_exact(syntax):
    assert np.array_equal(decode(encoded(dataset(), syntax)).image, PICTURE)


def test_run_length_coding_and_several_frames_give_the_first_frame():
    made = dataset(np.stack([PICTURE, 255 - PICTURE]))
    made.compress(uid.RLELossless)
    assert np.array_equal(decode(encoded(made)).image, PICTURE)


def test_luma_and_chroma_become_rgb():
    red = np.full((64, 96, 3), (76, 85, 255), np.uint8)
    assert_shows(decode(encoded(dataset(red, "YBR_FULL"))), (255, 0, 0), tolerance=1)


@pytest.mark.parametrize(("bits", "scale"), [(16, 257), (8, 1)])
def test_a_palette_is_looked_up(bits, scale):
    made = dataset(quarters(range(4), "u1"), "PALETTE COLOR")
    for name, table in zip(("Red", "Green", "Blue"), QUARTERS.reshape(4, 3).T, strict=True):
        made.add_new(f"{name}PaletteColorLookupTableDescriptor", "US", [4, 0, bits])
        entries = (table.astype("<u2") * scale).tobytes()
        made.add_new(f"{name}PaletteColorLookupTableData", "OW", entries)
    assert_shows(decode(encoded(made)), tolerance=0)


@pytest.mark.parametrize(
    ("colours", "window", "seen"),
    [
        ("MONOCHROME2", {}, [0, 85, 170, 255]),
        ("MONOCHROME1", {}, [255, 170, 85, 0]),
        ("MONOCHROME2", {"WindowCenter": [1500, 9], "WindowWidth": [1000, 9]}, [0, 0, 255, 255]),
    ],
)
def test_grey_follows_its_window_and_polarity(colours, window, seen):
    made = dataset(quarters([0, 1000, 2000, 3000], "u2"), colours, 12, **window)
    assert_shows(decode(encoded(made)), np.reshape(seen, (2, 2, 1)), tolerance=0)


def test_its_colour_profile_is_applied():
    grey, profile = np.full((64, 96, 3), 128, np.uint8), {"ICCProfile": linear_profile()}
    for data in (encoded(dataset(grey, **profile)), with_jpeg(saved(grey, "JPEG"), **profile)):
        assert_shows(decode(data), 188, tolerance=1)


@pytest.mark.filterwarnings("ignore")
def test_a_truncated_or_oversized_file_is_an_error(monkeypatch):
    for data in (encoded(dataset()), with_jpeg(saved(PICTURE, "JPEG"))):
        with pytest.raises(ImageError, match="truncated"):
            decode(data[:-300])
    with pytest.raises(ImageError, match="210 megapixels"):
        decode(encoded(dataset(Rows=20_000, Columns=20_000)))
    monkeypatch.setattr(dicom, "MAX_BYTES", 10_000)
    with pytest.raises(ImageError, match="unpacks to over the limit"):
        decode(encoded(dataset(), uid.DeflatedExplicitVRLittleEndian))


def with_frame(values, frame, syntax, colours="MONOCHROME2", bits=12, **elements):
    made = dataset(values, "RGB" if values.ndim == 3 else colours, bits, **elements)
    made.PhotometricInterpretation = colours
    made.PixelData = encaps.encapsulate([bytes(frame)])
    return encoded(made, syntax)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEGExtended12Bit, partial(jpeg8_encode, level=98, bitspersample=12)),
        (uid.JPEGLosslessSV1, partial(jpeg8_encode, lossless=True, bitspersample=12)),
        (uid.JPEGLSLossless, jpegls_encode),
    ],
)
def test_12_bit_and_lossless_jpeg_are_read(syntax, encode):
    grey = quarters([0, 1000, 2000, 3000], "u2")
    seen = np.reshape([0, 85, 170, 255], (2, 2, 1))
    assert_shows(decode(with_frame(grey, encode(grey), syntax)), seen, tolerance=1)
    signed = encode((grey - 1500) % 4096)
    if syntax != uid.JPEGExtended12Bit:
        assert_shows(
            decode(with_frame(grey.astype("i2") - 1500, signed, syntax)), seen, tolerance=0
        )

    colour = (PICTURE * (4095 / 255)).round().astype("u2")
    coding = "YBR_FULL_422" if syntax == uid.JPEGExtended12Bit else "RGB"
    assert_shows(decode(with_frame(colour, encode(colour), syntax, coding)))
    for frame in (encode(grey)[:-20], encode(np.tile(grey, (3, 3)))):
        with pytest.raises(ImageError, match="damaged"):
            decode(with_frame(grey, frame, syntax))
