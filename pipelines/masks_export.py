"""The outlines of RESULTS as the PNG masks of ISIC's segmentation task."""

import io
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from dermray.console import counted, listed, progress, say, warn
from dermray.errors import UserError
from dermray.pipelines.outputs import output_folder
from dermray.results import Results
from dermray.results.details import as_mask
from dermray.storage.locations import Location
from dermray.storage.outputs import check_output, write_output
from dermray.vocabulary import folded

_SUFFIX = "_segmentation.png"
_MISSING_FILE = "without_masks.txt"
_LONGEST_ID = 200  # bytes; a file's name may have 255, and its temporary name is longer
_MASKS_AT_ONCE = 4


def export_masks(
    results: Results, out: str | os.PathLike[str], chosen: np.ndarray | None = None
) -> Location:
    """Write `<image_id>_segmentation.png` for each row, or for those where `chosen` is true."""
    folder = output_folder(out, results.folder)
    rows = results.read(["path", "image_id", "error"]).to_pandas()
    corners = [pc.list_value_length(part["outline"]) for part in results.scan(["outline"])]
    rows["corners"] = np.concatenate([counts.to_numpy() for counts in corners])
    rows = rows if chosen is None else rows[chosen]
    outlined, missing = rows[rows["corners"].notna()], rows[rows["corners"].isna()]
    if outlined.empty:
        raise UserError(
            f"None of these {counted(len(rows), 'row')} of {results.folder} has an outline. "
            "Score the images with a model that was trained with masks."
        )
    _check_ids(outlined)
    names = set(outlined["image_id"] + _SUFFIX)
    present = {entry.path for entry in folder.walk()}
    for name in sorted(present & {*names, _MISSING_FILE}):
        check_output(folder / name)

    def write(row: dict) -> None:
        mask, buffer = filled(np.array(row["outline"]), row["width"], row["height"]), io.BytesIO()
        Image.fromarray(mask).save(buffer, "PNG")
        write_output(folder / f"{row['image_id']}{_SUFFIX}", buffer.getvalue())

    columns = ["image_id", "outline", "width", "height"]
    with ThreadPoolExecutor(_MASKS_AT_ONCE) as pool, progress("Drawing", len(names)) as advance:
        for part in results.scan_rows(columns, outlined.index.to_numpy()):
            for batch in part.to_batches(256):
                advance(len(list(pool.map(write, batch.to_pylist()))))
    say(f"Wrote {counted(len(names), 'mask')} to {out}.")
    if len(empty := outlined["path"][outlined["corners"] == 0]):
        warn(
            f"The model found no lesion in {counted(len(empty), 'image')}, whose masks are black: "
            f"{listed(empty, 10)}"
        )
    _name_missing(missing, folder / _MISSING_FILE)
    if others := sorted(name for name in present - names if name.endswith(_SUFFIX)):
        warn(f"{out} also holds {counted(len(others), 'earlier mask')}: {listed(others, 10)}")
    return folder


def filled(corners: np.ndarray, width: int, height: int) -> np.ndarray:
    """255 where a pixel's centre is inside the polygon, whose corners are shares of the sides.

    Pillow's polygons take in every pixel that they touch, which enlarges a small lesion.
    """
    turns = np.zeros((height, width + 1), np.uint8)  # where each row enters or leaves the polygon
    points = corners.reshape(-1, 2) * (width, height) - 0.5
    for (x, y), (next_x, next_y) in zip(points, np.roll(points, -1, axis=0), strict=True):
        rows = np.arange(*np.ceil(sorted([y, next_y])).clip(0, height).astype(int))
        crossings = x + (rows - y) / (next_y - y) * (next_x - x)
        turns[rows, np.ceil(crossings).clip(0, width).astype(int)] ^= 255
    return np.bitwise_xor.accumulate(turns[:, :width], axis=1)


def _check_ids(rows: pd.DataFrame) -> None:
    """Each must make a file name of its own, also on a disk that ignores case."""
    ids = rows["image_id"]
    is_long = as_mask(pc.greater(pc.binary_length(pa.array(ids)), _LONGEST_ID))
    if (unfit := ids.str.contains(r"[/\\\x00-\x1f]") | is_long).any():
        path, image_id = rows.loc[unfit.idxmax(), ["path", "image_id"]]
        raise UserError(
            f"The id of {path} is {image_id!r}, which cannot name a mask: it has a slash or a "
            f"control character, or is over {_LONGEST_ID} bytes. Rename that image."
        )
    keys = ids.map(folded)
    if (twins := keys.duplicated()).any():
        first, second = rows["path"][keys == keys[twins.idxmax()]][:2]
        raise UserError(
            f"{first} and {second} have one name, so their masks would have one too. "
            "Rename one, or score and export their folders apart."
        )


def _name_missing(rows: pd.DataFrame, file: Location) -> None:
    if rows.empty:
        file.delete()  # an earlier export's
        return
    reasons = rows["error"].fillna("it was stored without an outline")
    write_output(file, "".join(sorted(rows["path"] + ": " + reasons + "\n")).encode())
    warn(
        f"There is no mask for {counted(len(rows), 'image')} without an outline: "
        f"{listed(rows['path'], 10)}. {file} names each, with the reason."
    )
