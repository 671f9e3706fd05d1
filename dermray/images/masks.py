"""Tells masks and superpixel maps from photos by their names, and pairs each mask with its photo.

Only names are used, so that listing an archive reads none of its images.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dermray.console import counted, warn
from dermray.images.files import SCHEMA

_MASK_WORD = r"(?:segmentation|(?:(?:lesion|binary|gt|seg)[-_ ]?)?mask|seg|segm|gt|contour)"
_MAP_WORD = r"(?:superpixels?|attribute_[a-z_]+|r\d+_label\d+)"  # ISIC's, and PH2's regions
_NAMED_AFTER_PHOTO = [
    re.compile(rf"(?P<photo>.*?)[-_. ](?:(?P<map>{_MAP_WORD})|{_MASK_WORD})"),
    re.compile(r"(?P<photo>.*?)(?:mask|segmentation)"),
    re.compile(rf"{_MASK_WORD}[-_. ](?P<photo>.+)"),
    re.compile(r"(?P<photo>imd\d+)_lesion"),  # PH2. Elsewhere, `back_lesion` is a photo.
]
_NEVER_A_PHOTO = re.compile(rf".*[-_. ](?:segmentation|{_MAP_WORD})")
_FOLDER_WORD = r"(?:masks?|segmentations?|segs?|gt|ground[-_ ]?truths?|annotations?|labels?)"
_MASK_FOLDER = re.compile(rf"(?:.*[-_ ])?{_FOLDER_WORD}|{_FOLDER_WORD}[-_ ].*|segmentationclass")
_PHOTO_FOLDER = re.compile(r"(?:.*[-_ ])?(?:images?|imgs?|photos?|jpegimages)(?:[-_ ].*)?")
_PHOTO_WORD = re.compile(r"(?:^|[-_. ])(?:orig|original|image|img|photo)$|^(?:image|img)[-_. ]")
_MAY_BE_MASK = r"mask|seg|superpixel|attribute_|contour|label|annotation|truth|_lesion|(\b|_)gt"
_PLACE = ("source", "path")
_LOSSLESS = (".png", ".bmp", ".tif", ".tiff", ".gif")


class _Mask(NamedTuple):
    photo_name: str
    outlines_lesion: bool  # unlike a map of superpixels or of dermoscopic features
    needs_photo: bool  # whether the name could also be a photo's


def set_masks_aside(listing: pa.Table, named: Collection[str]) -> pa.Table:
    """The listing without masks. If any belongs to a photo, a `mask` column holds its row.

    The sources in `named` are files and tables of paths. What the user named is always a photo.
    """
    hinted = pc.or_(
        *(
            pc.match_substring_regex(listing[name], _MAY_BE_MASK, ignore_case=True)
            for name in _PLACE
        )
    )
    searched = pc.invert(pc.is_in(listing["source"], pa.array(named, pa.large_string())))
    suspects = pc.indices_nonzero(pc.and_(hinted, searched).combine_chunks()).to_pylist()
    if not suspects:
        return listing
    sources, paths, names = (pc.utf8_lower(listing[n]).to_pylist() for n in (*_PLACE, "image_id"))
    folders = [f"{s}/{path.rpartition('/')[0]}" for s, path in zip(sources, paths, strict=True)]
    masks = {
        row: mask
        for row in suspects
        if (mask := _as_mask(names[row], folders[row], paths[row].endswith(_LOSSLESS)))
    }
    if not masks:
        return listing

    photos: dict[Hashable, list[int]] = defaultdict(list)
    doubtful: dict[Hashable, list[int]] = defaultdict(list)  # masks by their folder's name alone
    for row, (name, folder) in enumerate(zip(names, folders, strict=True)):
        if row not in masks:
            for key in _keys(name, folder):
                photos[key].append(row)
        elif masks[row].photo_name == name:
            doubtful[folder, name].append(row)
    mask_rows: list[int | None] = [None] * len(listing)
    is_photo = [True] * len(listing)
    for row, mask in masks.items():
        keys = _keys(mask.photo_name, folders[row], anywhere=paths[row].endswith(_LOSSLESS))
        found = next(filter(None, map(photos.get, keys)), [])
        if not found and mask.photo_name != names[row]:
            found = doubtful[folders[row], mask.photo_name]
        is_photo[row] = mask.needs_photo and not found
        if len(found) == 1 and mask.outlines_lesion and mask_rows[found[0]] is None:
            mask_rows[found[0]] = row
    if all(is_photo):
        return listing

    warn(
        f"Set aside {counted(is_photo.count(False), 'mask or map', 'masks and maps')}, "
        f"such as {listing['path'][is_photo.index(False)]}."
    )
    column = listing.select(SCHEMA.names).to_struct_array().take(pa.array(mask_rows, pa.int64()))
    return listing.append_column("mask", column).filter(is_photo)


def _as_mask(name: str, folder: str, is_lossless: bool) -> _Mask | None:
    in_mask_folder = _holds_masks(folder)
    is_certain = bool(_NEVER_A_PHOTO.fullmatch(name))
    # A JPEG needs more than a word, as `face_mask.jpg` may well lie beside `face.jpg`.
    if is_lossless or in_mask_folder or is_certain:
        for pattern in _NAMED_AFTER_PHOTO:
            if match := pattern.fullmatch(name):
                is_map = bool(match.groupdict().get("map"))
                return _Mask(match["photo"], not is_map, not (is_certain and is_lossless))
    return _Mask(name, True, True) if in_mask_folder else None


def _keys(name: str, folder: str, anywhere: bool = True) -> list[Hashable]:
    """What a mask and its photo share, from the best evidence to the least."""
    bare, place = _PHOTO_WORD.sub("", name), _shared_folders(folder)
    return [(place, name), (place, bare, "bare"), *([name] if name and anywhere else [])]


@lru_cache(4096)
def _holds_masks(folder: str) -> bool:
    """The deepest folder that says decides, as in `segmentation/images/a.jpg`."""
    for part in reversed(_parts(folder)):
        if _MASK_FOLDER.fullmatch(part):
            return not re.search(r"input|(images?|imgs?|photos?)$", part)
        if _PHOTO_FOLDER.fullmatch(part):
            return False
    return False


@lru_cache(4096)
def _shared_folders(folder: str) -> tuple[str, ...]:
    """`train/images/mel` and `train/masks/mel` are one place."""
    return tuple(
        part
        for part in _parts(folder)
        if not (_MASK_FOLDER.fullmatch(part) or _PHOTO_FOLDER.fullmatch(part))
    )


def _parts(folder: str) -> list[str]:
    return [part.partition(".")[0] for part in folder.split("/") if part]
