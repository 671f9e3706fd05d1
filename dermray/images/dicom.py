"""The picture in a DICOM file: its first frame, as a viewer would show it."""

import io
import zlib

import numpy as np
import pydicom
from PIL import Image
from pydicom import encaps, pixels, uid

from dermray.errors import ImageError, OversizeImageError
from dermray.images.limits import MAX_BYTES, check_pixels

_META_START = 144  # after the preamble, "DICM", and the element that gives the header's length
_LOSSLESS_JPEG = (uid.JPEGLossless, uid.JPEGLosslessSV1)
_JPEG_LS = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
_YBR_TO_RGB = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)


class Dicom:
    def __init__(self, data: bytes) -> None:
        _refuse_deflate_bomb(data)
        self._dataset = dataset = pydicom.dcmread(io.BytesIO(data))
        if "PixelData" not in dataset:
            raise ImageError("the DICOM file holds no picture, or is truncated")
        self.size: tuple[int, int] = (dataset.Columns, dataset.Rows)
        self.profile: bytes | None = dataset.get("ICCProfile")
        self._syntax = dataset.file_meta.TransferSyntaxUID
        self._colours = dataset.PhotometricInterpretation

    def plain_jpeg(self) -> bytes | None:
        """The frame, if it is an ordinary colour JPEG as in ISIC 2020, which decodes faster."""
        if self._syntax == uid.JPEGBaseline8Bit and self._colours.startswith("YBR_FULL"):
            return self._first_frame()
        return None

    def picture(self) -> Image.Image:
        dataset = self._dataset
        values = self._values()
        low, high = 0.0, 2.0**dataset.BitsStored - 1
        if self._colours == "PALETTE COLOR":
            values = pixels.apply_color_lut(values, dataset)[..., :3]
            # A palette's 8-bit entries may each be stored in 16.
            bits = min(dataset.RedPaletteColorLookupTableDescriptor[2], 8 * values.itemsize)
            high = 2.0**bits - 1
        elif self._colours.startswith("MONOCHROME"):
            if dataset.get("WindowWidth"):
                values = pixels.apply_modality_lut(values, dataset)
                centre, width = (
                    float(np.ravel(dataset[key].value)[0])
                    for key in ("WindowCenter", "WindowWidth")
                )
                low, high = centre - width / 2, centre + width / 2 - 1
            elif dataset.BitsStored > 8:
                low, high = float(values.min()), float(values.max())
        if values.dtype != np.uint8 or (low, high) != (0, 255):
            scaled = (values.astype(np.float32) - low) * (255 / max(high - low, 1e-6))
            values = scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)
        image = Image.fromarray(255 - values if self._colours == "MONOCHROME1" else values)
        image.info["icc_profile"] = self.profile
        return image

    def _first_frame(self) -> bytes:
        frames = int(self._dataset.get("NumberOfFrames") or 1)
        return encaps.get_frame(self._dataset.PixelData, 0, number_of_frames=frames)

    def _values(self) -> np.ndarray:
        is_deep_jpeg = self._syntax == uid.JPEGExtended12Bit and self._dataset.BitsAllocated > 8
        if is_deep_jpeg or self._syntax in _LOSSLESS_JPEG or self._syntax in _JPEG_LS:
            return self._rare_jpeg()
        if self._syntax.is_compressed:
            self._check_compression()
        return pixels.pixel_array(self._dataset, index=0)

    def _rare_jpeg(self) -> np.ndarray:
        """The kinds that Pillow lacks. pydicom's own plugin for them is under the GPL."""
        import imagecodecs

        dataset, frame = self._dataset, self._first_frame()
        if not frame.rstrip(b"\0\xff").endswith(b"\xff\xd9"):  # libjpeg would fill in grey
            raise ImageError("the image is damaged or truncated (its last rows are missing)")
        is_colour = dataset.SamplesPerPixel == 3
        # A frame whose own header claims another size is refused, as it does not fit.
        shape = (dataset.Rows, dataset.Columns, *[3] * is_colour)
        values = np.empty(shape, np.uint16 if dataset.BitsStored > 8 else np.uint8)
        if self._syntax in _JPEG_LS:
            values = imagecodecs.jpegls_decode(frame, out=values)
        else:  # the file says how the colours are coded, where libjpeg would guess
            coding = "RGB" if is_colour else None
            values = imagecodecs.jpeg8_decode(
                frame, colorspace=coding, outcolorspace=coding, out=values
            )
        if self._colours.startswith("YBR_FULL"):
            middle = 2 ** (dataset.BitsStored - 1)
            return (values - np.array([0, middle, middle], np.float32)) @ _YBR_TO_RGB
        if dataset.PixelRepresentation:  # signed
            unused = 8 * values.itemsize - dataset.BitsStored
            return (values << unused).view(f"i{values.itemsize}") >> unused
        return values

    def _check_compression(self) -> None:
        plugins = pixels.get_decoder(self._syntax).available_plugins
        if not plugins:
            raise ImageError(f"DICOM's {self._syntax.name} is not supported")
        if "pillow" in plugins:  # the frame's own header may claim more than the file's does
            frame = Image.open(io.BytesIO(self._first_frame()), formats=("JPEG", "JPEG2000"))
            check_pixels(*frame.size)


def _refuse_deflate_bomb(data: bytes) -> None:
    """pydicom inflates a deflated file whole, with no bound."""
    body = _META_START + int.from_bytes(data[_META_START - 4 : _META_START], "little")
    if uid.DeflatedExplicitVRLittleEndian.encode() in data[:body]:
        inflated = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data[body:], MAX_BYTES + 1)
        if len(inflated) > MAX_BYTES:
            raise OversizeImageError(
                f"the file unpacks to over the limit of {MAX_BYTES // 10**6} MB"
            )
