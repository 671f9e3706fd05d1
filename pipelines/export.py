"""RESULTS as a flat table, or as a submission to the ISIC challenge."""

import codecs
import io
import os
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from dermray.console import counted, say, warn
from dermray.errors import UserError, require_known
from dermray.pipelines import isic
from dermray.pipelines.masks_export import export_masks
from dermray.pipelines.outputs import check_output_of, require_rows
from dermray.results import Results, open_results, results_schema
from dermray.storage.locations import Location
from dermray.storage.outputs import write_output
from dermray.vocabulary.diagnoses import map_to_classes

# A spreadsheet set to other separators starts a new cell at a semicolon, a tab or a new line.
_FORMULA = r'(^|[;\t\r\n])([ "]*[=+\-@])'


def export(
    results: str | os.PathLike[str] | Results,
    out: str | os.PathLike[str],
    *,
    format: Literal["csv", "isic", "masks", "onnx"] = "csv",
    year: int | None = None,
) -> Location:
    """Write a CSV file with one row for each image, in the order of their paths.

    Args:
        format: `csv` has all but `embedding`, `outline` and `phash`; `isic` is a submission.
            `masks` and `onnx` write a folder, and for `onnx`, `results` names a model.
        year: the challenge, 2018 or 2019. By default 2019 for a model with UNK, or with SCC
            but no akiec.
    """
    require_known("format", format, ("csv", "isic", "masks", "onnx"))
    if year is not None and (format != "isic" or year not in isic.CLASSES):
        raise UserError("--year goes with --format isic, and is 2018 or 2019.")
    if format == "onnx":
        from dermray.pipelines.onnx_export.folder import export_onnx  # which imports torch

        if isinstance(results, Results):
            raise UserError("--format onnx takes a model, not results.")
        return export_onnx(results, out)
    stored = open_results(results)
    require_rows(stored)
    if format == "masks":
        return export_masks(stored, out)
    check_output_of(stored, out, ".csv", ".txt")
    data = _flat(stored) if format == "csv" else _submission(stored, year)
    location = write_output(out, data)
    say(f"Wrote {counted(len(stored), 'row')} to {out}.")
    return location


def _flat(results: Results) -> bytes:
    left_out = ("embedding", "outline", "phash")
    names = [name for name in results_schema(results.spec).names if name not in left_out]
    table = results.read(names).sort_by("path")
    for name in ("tags", "problems"):
        table = table.set_column(names.index(name), name, pc.binary_join(table[name], "|"))
    cells = [_as_text(column) if column.type == pa.string() else column for column in table.columns]
    buffer = io.BytesIO()
    csv.write_csv(pa.table(cells, _as_text(pa.array(names)).to_pylist()), buffer)
    data = buffer.getvalue()
    return data if data.isascii() else codecs.BOM_UTF8 + data  # else Excel misreads the accents


def _as_text(cells: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """An apostrophe keeps a spreadsheet from running a cell as a formula."""
    return pc.replace_substring_regex(cells, _FORMULA, r"\1'\2")


def _submission(results: Results, year: int | None) -> bytes:
    classes = pd.Series(results.spec.classes, dtype="str")
    if year is None:
        signs = [isic.UNKNOWN] if isic.joined_in_2018(classes) else ["SCC", isic.UNKNOWN]
        year = 2019 if map_to_classes(classes, signs).notna().any() else 2018
    columns, destinations = isic.CLASSES[year], _destinations(classes, year)
    names = [f"prob_{name}" for name in classes]
    rows = (
        results.read(["path", "image_id", "status", "novelty", *names]).sort_by("path").to_pandas()
    )
    if (twins := rows["image_id"].duplicated(keep=False)).any():
        first, second = rows["path"][rows["image_id"] == rows["image_id"][twins.idxmax()]][:2]
        raise UserError(
            f"{first} and {second} have one name, and a submission knows images by name alone. "
            "Score a folder that holds just the challenge's images."
        )
    scores = rows[names].to_numpy(np.float32)
    scores = np.column_stack([scores[:, destinations == column].sum(axis=1) for column in columns])
    if isic.UNKNOWN in columns and not (destinations == isic.UNKNOWN).any():
        scores = isic.with_unknown(scores[:, :-1], rows["novelty"].to_numpy())
    errors = rows["status"] != "ok"
    if failed := errors.sum():
        scores[errors] = 1 / len(columns)
        warn(f"{counted(failed, 'image')} with an error got equal probabilities, a wrong answer.")
    ids = pd.Index(_as_text(pa.array(rows["image_id"], pa.string())).to_pandas(), name="image")
    # pandas writes 0 as 0.0, and the official scorer refuses a column of whole numbers.
    return pd.DataFrame(scores.clip(0, 1), ids, columns).to_csv(lineterminator="\n").encode()


def _destinations(classes: pd.Series, year: int) -> np.ndarray:
    """The submission's column for each of the model's classes, or "" where it has none."""
    columns = isic.CLASSES[year]
    destinations = map_to_classes(classes, columns)
    if year == 2019:  # which parts AKIEC into AK and SCC
        destinations = destinations.mask(
            destinations.isna() & map_to_classes(classes, ["AKIEC"]).notna(), "AK"
        )
    if destinations.isna().all():
        raise UserError(
            f"The model has none of the classes of ISIC {year}: {', '.join(columns)}. "
            "Use --format csv, or score with a dermoscopy model."
        )
    if destinations.isna().any():
        outcome = "count as UNK" if year == 2019 else "are left out"
        warn(
            f"Classes that ISIC {year} lacks {outcome}: {', '.join(classes[destinations.isna()])}."
        )
    for name, parts in isic.joined_in_2018(classes).items() if year == 2018 else ():
        others = " and ".join(part for part in parts if part != name)
        warn(f"ISIC 2018 has seven classes, so the model's {others} counts as AKIEC.")
    if empty := [name for name in columns if name not in (*destinations.dropna(), isic.UNKNOWN)]:
        warn(f"The model has no class for {', '.join(empty)}, so that is 0 throughout.")
    return destinations.fillna(isic.UNKNOWN if year == 2019 else "").to_numpy()
