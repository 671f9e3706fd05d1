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
        if self._syntax.is_compressed:
            self._check_compression()
        values = pixels.pixel_array(dataset, index=0)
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

    def _check_compression(self) -> None:
        plugins = pixels.get_decoder(self._syntax).available_plugins
        if not plugins:
            raise ImageError(
                f"no decoder for DICOM's {self._syntax.name} is installed. "
                "Run `pip install python-gdcm`"
            )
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
