"""From the colours that a file describes, by an ICC profile or by HEIC's `nclx` codes, to sRGB."""

import io
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageFilter

# The codes and constants are those of ITU-T H.273. Red, green and blue as x, y; white is D65.
_SRGB_PRIMARIES = (0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
_PRIMARIES = {
    5: (0.64, 0.33, 0.29, 0.60, 0.15, 0.06),  # BT.601, 625 lines
    6: (0.63, 0.34, 0.31, 0.595, 0.155, 0.07),  # BT.601, 525 lines
    9: (0.708, 0.292, 0.170, 0.797, 0.131, 0.046),  # BT.2020
    12: (0.680, 0.320, 0.265, 0.690, 0.150, 0.060),  # Display P3
}
_D65 = (0.3127, 0.3290)
_WHITE_NITS = 203  # what ITU-R BT.2408 takes for white paper in an HDR picture
_TABLE_SIDE = 52  # a point at every fifth level


def in_srgb(image: Image.Image, info: Mapping[Any, Any]) -> Image.Image:
    """`info` is that of the file which Pillow opened. A profile wins over codes."""
    if profile := info.get("icc_profile"):
        transform = _profile_transform(profile, image.mode)
        return transform.point(image) if transform else image
    codes = info["nclx_profile"]
    table = _codes_table(codes["color_primaries"], codes["transfer_characteristics"])
    return image.convert("RGB").filter(table) if table else image


@lru_cache(maxsize=16)
def _profile_transform(profile: bytes, mode: str) -> Image.ImagePointHandler | None:
    """None if the profile is sRGB already, or unusable."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
    if mode == "RGB":
        # sRGB goes by many names, so ask what the profile does to a grid of colours.
        grid = (np.indices((16, 16, 16)).reshape(3, 64, 64).transpose(1, 2, 0) * 17).astype("u1")
        moved = np.asarray(transform.apply(Image.fromarray(grid)), int) - grid
        if np.abs(moved).mean() < 0.25:
            return None
    return transform


@lru_cache(maxsize=4)
def _codes_table(primaries: int, transfer: int) -> ImageFilter.Color3DLUT | None:
    """None for sRGB. Viewers show the curves of ordinary video as sRGB's, and so does this."""
    if primaries not in _PRIMARIES and transfer not in _TO_LIGHT:
        return None
    grid = np.indices([_TABLE_SIDE] * 3)[::-1].reshape(3, -1) / (_TABLE_SIDE - 1)  # red is fastest
    own = _to_xyz(_PRIMARIES.get(primaries, _SRGB_PRIMARIES))
    light = np.linalg.solve(_to_xyz(_SRGB_PRIMARIES), own) @ _TO_LIGHT.get(transfer, _srgb)(grid)
    light = light.clip(0, 1)
    coded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_TABLE_SIDE, coded.T.astype(np.float32).ravel())


def _to_xyz(primaries: tuple[float, ...]) -> np.ndarray:
    x, y = np.reshape([*primaries, *_D65], (4, 2)).T
    xyz = np.stack([x / y, y / y, (1 - x - y) / y])
    return xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3])


def _srgb(coded: np.ndarray) -> np.ndarray:
    return np.where(coded <= 0.04045, coded / 12.92, ((coded + 0.055) / 1.055) ** 2.4)


def _perceptual_quantizer(coded: np.ndarray) -> np.ndarray:
    power = coded ** (32 / 2523)
    share = (power - 107 / 128).clip(0) / (2413 / 128 - 299 / 16 * power)
    return share ** (8192 / 1305) * 10_000 / _WHITE_NITS


def _hybrid_log_gamma(coded: np.ndarray) -> np.ndarray:
    """As a display of 1,000 nits shows it."""
    high = (np.exp((coded - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(coded <= 0.5, coded**2 / 3, high)
    return scene * ([0.2627, 0.6780, 0.0593] @ scene) ** 0.2 * 1000 / _WHITE_NITS


_TO_LIGHT: dict[int, Callable[[np.ndarray], np.ndarray]] = {
    4: lambda coded: coded**2.2,
    5: lambda coded: coded**2.8,
    8: lambda coded: coded,
    16: _perceptual_quantizer,
    18: _hybrid_log_gamma,
}
