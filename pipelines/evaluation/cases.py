"""The rows of RESULTS beside the truth, and which of them the model has seen."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from dermray.console import counted
from dermray.datasets.cases import CASE_COLUMNS, join_tables
from dermray.datasets.groups import group_ids
from dermray.errors import UserError
from dermray.model.folder import Model, split_folder
from dermray.model.membership import Membership
from dermray.pipelines import isic
from dermray.pipelines.lesions import number_lesions
from dermray.results import Results
from dermray.tables.options import Tables

SEEN = ("train", "validation")

_IDS = ["lesion_id", "patient_id"]
_KEYS = ["path", "image_id", "sha256", *_IDS]
_DESCRIBED = ["age", "sex", "site"]
_YES_NO = {True: "yes", False: "no"}


def cases_with_truth(
    results: Results, tables: Tables, asked: Sequence[str], notes: list[str]
) -> pd.DataFrame:
    """The tables' account of each row, and where they have no cell, that of RESULTS.

    Beside the columns of `read_cases` and those `asked` for, it has `_split` (the model's),
    `_seen`, `_scored`, `_weight`, `_group`, `_lesion` and `_row`. Caveats are added to `notes`.
    """
    stored = results.read([*_KEYS, *_DESCRIBED, "split", "status", "unfamiliar"])
    extra = [name for name in asked if name != "unfamiliar"]
    cases, unscored = join_tables(
        stored.select(_KEYS),
        tables,
        folder_labels=True,
        extra=extra,
        optional=[isic.WEIGHT_COLUMN],
        listed_for=_DESCRIBED,
    )
    notes += _caveats(results, cases, unscored)
    rows = stored.to_pandas()
    for name in set(extra) - set(CASE_COLUMNS):  # a column of numbers with blanks saves 2 as 2.0
        cases[name] = cases[name].str.replace(r"^(\d+)[.,]0+$", r"\1", regex=True)
    for name in _DESCRIBED:
        cases[name] = cases[name].where(cases.pop(f"listed_{name}"), rows[name])
    if cases["split"].isna().all():
        cases["split"] = rows["split"]
    verdicts = cases["malignant"].map({True: "malignant", False: "benign"}).astype("str")

    # Numbered in the order of their paths, so that intervals do not depend on the order of rows.
    by_path = pc.sort_indices(stored["path"]).to_numpy()
    groups = group_ids(cases[_IDS].assign(sha256=rows["sha256"], image_id=rows["image_id"]))
    groups[by_path] = pd.factorize(groups[by_path])[0]
    scored = (rows["status"] == "ok").to_numpy()
    return cases.assign(
        path=rows["path"],
        label=cases["label"].fillna(verdicts),
        unfamiliar=rows["unfamiliar"].map(_YES_NO).astype("str"),
        listed=cases["listed"].map(_YES_NO).astype("str"),
        sha256=rows["sha256"],
        _split=rows["split"],
        _seen=seen_in(results, cases, rows, groups),
        _scored=scored,
        _weight=_weights(cases.get(isic.WEIGHT_COLUMN), rows),
        _group=groups,
        _lesion=number_lesions(cases[_IDS].join(rows[["path", "sha256"]]), scored),
        _row=np.arange(len(rows)),
    )


def seen_in(
    results: Results, cases: pd.DataFrame, rows: pd.DataFrame, groups: np.ndarray
) -> np.ndarray:
    """Whether the model has seen each case's group. `rows` is what `results` stores of each."""
    seen = rows["split"].isin(SEEN).to_numpy() | _seen_by_id(results, cases, rows)
    return np.isin(groups, groups[seen])


def _seen_by_id(results: Results, cases: pd.DataFrame, rows: pd.DataFrame) -> np.ndarray:
    """Ask the model about the lesions and patients that `score` was not told of."""
    spec, seen = results.spec, np.zeros(len(cases), bool)
    is_new = (cases[_IDS].notna() & cases[_IDS].ne(rows[_IDS])).any(axis=1).to_numpy()
    if not spec.split_sha256 or results.manifest.out_of_fold or not is_new.any():
        return seen
    name = results.manifest.model_name
    try:
        model = Model(spec, split_folder(name, spec))
        membership = Membership.unpack(model.read(spec.split_file))
    except UserError as error:
        raise UserError(
            f"The model that scored {results.folder} ({name or 'held in memory'}) has moved or "
            "been replaced, so the lesions that it was trained on cannot be left out. Run the "
            "same `score` command with --model at its new place, which scores nothing again. If "
            "it is lost, give a table without lesion and patient ids; the figures may then flatter."
        ) from error
    lesions, patients = (cases[name].where(is_new) for name in _IDS)
    kinds = {
        "patient": patients,
        "lesion": lesions,
        "patients_lesion": lesions.where(patients.isna()),
    }
    for kind, ids in kinds.items():
        codes, distinct = ids.factorize()
        seen |= np.append(membership.holds_ids(SEEN, kind, distinct.tolist()), False)[codes]
    return seen


def _caveats(results: Results, cases: pd.DataFrame, unscored: int) -> Iterator[str]:
    if results.manifest.out_of_fold:
        yield "Out of fold: each image was scored by the model of its fold, not by the ensemble."
    if unscored:
        yield (
            f"The truth names at least {counted(unscored, 'image')} that the results lack. "
            "If `score` was cut short, run it again."
        )
    if cases[_IDS].isna().all(axis=None):
        yield (
            "No lesion or patient is known, so every photo counts as independent and new. If some "
            "share a lesion, the figures or their intervals flatter: give the ids with --metadata."
        )


def _weights(written: pd.Series | None, rows: pd.DataFrame) -> np.ndarray:
    weights = np.ones(len(rows))
    if written is not None:
        numbers = pd.to_numeric(written.fillna("1").str.replace(",", "."), errors="coerce")
        if (bad := ~numbers.between(0, np.inf, inclusive="left")).any():
            raise UserError(
                f"The {isic.WEIGHT_COLUMN} of {rows['path'][bad.idxmax()]} is "
                f"{written[bad.idxmax()]!r}. Give a number, 0 or more."
            )
        weights = numbers.to_numpy(float)
    return np.where(rows["image_id"] == isic.UNSCORED_IMAGE, 0, weights)
