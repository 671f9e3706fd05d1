"""RESULTS as a flat table, or as a submission to one of ISIC's challenges."""

import codecs
import io
import os
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from dermray.console import counted, listed, say, warn
from dermray.errors import UserError, require_known
from dermray.pipelines import isic
from dermray.pipelines.lesion_answers import LesionAnswers, chosen_rows, read_details
from dermray.pipelines.lesions import Per, is_spoiled, malignancies, read_matrix
from dermray.pipelines.masks_export import export_masks
from dermray.pipelines.outputs import check_output_of, require_rows
from dermray.results import METADATA, Results, open_results, results_schema
from dermray.results.details import with_columns
from dermray.results.filters import Where
from dermray.storage.locations import Location
from dermray.storage.outputs import write_output
from dermray.tables.options import KINDS, Tables
from dermray.vocabulary.diagnoses import lineage, map_to_classes

# What a row of each format can be.
_ROWS = {
    "csv": ("image", "lesion"),
    "isic": ("image",),
    "milk10k": ("lesion",),
    "masks": ("image",),
    "onnx": (),
}
# A spreadsheet set to other separators starts a new cell at a semicolon, a tab or a new line.
_FORMULA = r'(^|[;\t\r\n])([ "]*[=+\-@])'


def export(
    results: str | os.PathLike[str] | Results,
    out: str | os.PathLike[str],
    *,
    format: Literal["csv", "isic", "milk10k", "masks", "onnx"] = "csv",
    year: int | None = None,
    per: Per | None = None,
    tables: Tables | None = None,
    where: Where = None,
) -> Location:
    """Write a CSV file with one row for each image or lesion, in the order of their paths.

    Args:
        format: `csv` has all but `embedding`, `outline` and `phash`; `isic` and `milk10k` are
            submissions. `masks` and `onnx` write a folder, and for `onnx`, `results` names a model.
        year: the challenge, 2018 or 2019. By default 2019 for a model with UNK, or with SCC
            but no akiec.
        per: a row for each `image` or `lesion`. Only `csv` has the choice.
        tables: lesion and patient details that RESULTS lacks, and columns for `where`.
        where: take only the photos that match.
    """
    require_known("format", format, _ROWS)
    if per is not None and per not in _ROWS[format]:
        raise UserError(f"--format {format} cannot be written with --per {per}.")
    if year is not None and (format != "isic" or year not in isic.CLASSES):
        raise UserError("--year goes with --format isic, and is 2018 or 2019.")
    if format == "onnx":
        from dermray.pipelines.onnx_export.folder import export_onnx  # which imports torch

        if isinstance(results, Results):
            raise UserError("--format onnx takes a model, not results.")
        if where or (tables and any(tables.paths(kind) for kind in KINDS)):
            raise UserError("--format onnx writes a model, so it takes no --where and no tables.")
        return export_onnx(results, out)
    stored = open_results(results)
    require_rows(stored)
    if format == "masks":
        return export_masks(stored, out, chosen_rows(stored, where, tables))
    check_output_of(stored, out, ".csv", ".txt")
    if format == "milk10k":
        _check_milk10k_classes(stored)
    if format == "milk10k" or per == "lesion":
        answers = LesionAnswers.read(stored, tables, where)
        count = len(answers.kept)
        data = _milk10k(answers) if format == "milk10k" else _as_csv(_by_lesion(answers))
    else:
        chosen = chosen_rows(stored, where, tables)
        count = int(chosen.sum())
        if format == "csv":
            data = _as_csv(_by_image(stored, tables).filter(chosen).sort_by("path"))
        else:
            data = _submission(stored, chosen, year)
    location = write_output(out, data)
    say(f"Wrote {counted(count, 'row')} to {out}.")
    return location


def _by_image(results: Results, tables: Tables | None) -> pa.Table:
    left_out = ("embedding", "outline", "phash")
    table = results.read([n for n in results_schema(results.spec).names if n not in left_out])
    details = pa.Table.from_pandas(read_details(results, tables), METADATA, preserve_index=False)
    if table["malignancy"].null_count:  # as in every row that 0.3.0 stored
        columns = [f"prob_{name}" for name in results.spec.classes]
        if (summed := malignancies(results.spec, read_matrix(results, columns))) is not None:
            filled = pc.coalesce(
                table["malignancy"], pa.array(summed, pa.float32(), from_pandas=True)
            )
            table = with_columns(table, {"malignancy": filled})
    return with_columns(table, details)


def _by_lesion(answers: LesionAnswers) -> pa.Table:
    answers.warn_of_lone_photos()
    photos, stored = answers.photos, answers.results.read(["problems", "unfamiliar"])
    masks = {
        "photos": photos["_chosen"],
        "errors": photos["_chosen"] & ~photos["_scored"],
        "spoiled": photos["_chosen"] & is_spoiled(stored),
    }
    counts = {name: answers.lesions.count(mask)[answers.kept] for name, mask in masks.items()}
    model = pa.repeat(answers.results.spec.fingerprint, len(answers.kept))
    return with_columns(answers.table(), counts | answers.numbers() | {"model": model})


def _as_csv(table: pa.Table) -> bytes:
    cells = [pc.binary_join(c, "|") if pa.types.is_list(c.type) else c for c in table.columns]
    cells = [_as_text(column) if column.type == pa.string() else column for column in cells]
    buffer = io.BytesIO()
    csv.write_csv(pa.table(cells, _as_text(pa.array(table.column_names)).to_pylist()), buffer)
    data = buffer.getvalue()
    return data if data.isascii() else codecs.BOM_UTF8 + data  # else Excel misreads the accents


def _as_text(cells: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """An apostrophe keeps a spreadsheet from running a cell as a formula."""
    return pc.replace_substring_regex(cells, _FORMULA, r"\1'\2")


def _submission(results: Results, chosen: np.ndarray, year: int | None) -> bytes:
    classes = pd.Series(results.spec.classes, dtype="str")
    if year is None:
        signs = [isic.UNKNOWN] if isic.joined_in_2018(classes) else ["SCC", isic.UNKNOWN]
        year = 2019 if map_to_classes(classes, signs).notna().any() else 2018
    columns, destinations = isic.CLASSES[year], _destinations(classes, year)
    names = [f"prob_{name}" for name in classes]
    stored = results.read(["path", "image_id", "status", "novelty", *names])
    rows = stored.filter(chosen).sort_by("path").to_pandas()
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
    return _as_submission(scores, rows["image_id"], "image", columns)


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


def _check_milk10k_classes(results: Results) -> None:
    classes = pd.Series(results.spec.classes, dtype="str")
    columns = isic.milk10k_columns(results.spec.classes)
    if classes.empty or columns.isna().any():
        raise UserError(
            f"Each of the model's classes must fit one of MILK10k's: {', '.join(isic.MILK10K)}. "
            f"It has {listed(classes[columns.isna()], 8) or 'no classes'}. Use --per lesion with "
            "--format csv, or score with another model."
        )
    for column, parts in classes.groupby(columns):
        if len(parts) > 1 or lineage(parts.iloc[0])[0] != lineage(column)[0]:
            warn(f"{column} is the model's {' + '.join(parts)}.")
    if empty := [name for name in isic.MILK10K if name not in set(columns)]:
        warn(f"The model has no class for {', '.join(empty)}, so that is 0 throughout.")


def _milk10k(answers: LesionAnswers) -> bytes:
    leading = answers.photos.take(answers.lesions.leading()[answers.kept])
    ids = leading["lesion_id"]
    if ids.isna().any():
        raise UserError(
            f"{leading['path'][ids.isna()].iloc[0]} has no lesion id, and the submission has a "
            "row for each lesion. Give the challenge's table with --metadata."
        )
    if ids.duplicated().any():
        raise UserError(
            f"Several patients have a lesion {ids[ids.duplicated()].iloc[0]!r}, and a submission "
            "knows lesions by id alone. Score a folder that holds just the challenge's images."
        )
    if failed := (~leading["_scored"]).sum():
        warn(f"{counted(failed, 'lesion')} with no readable photo got equal probabilities.")
    scores = isic.milk10k_scores(answers.probabilities, answers.results.spec.classes)
    return _as_submission(scores, ids, "lesion_id", isic.MILK10K)


def _as_submission(scores: np.ndarray, ids: pd.Series, key: str, columns: Sequence[str]) -> bytes:
    index = pd.Index(_as_text(pa.array(ids, pa.string())).to_pandas(), name=key)
    # pandas writes 0 as 0.0, and the official scorer refuses a column of whole numbers.
    return pd.DataFrame(scores.clip(0, 1), index, columns).to_csv(lineterminator="\n").encode()
