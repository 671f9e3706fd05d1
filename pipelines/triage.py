"""Which lesions to see first: a ranking by malignancy, and the photos that a person must judge."""

import os
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dermray.console import counted, listed
from dermray.errors import UserError
from dermray.pipelines.lesion_answers import LesionAnswers
from dermray.pipelines.lesions import class_verdicts
from dermray.pipelines.outputs import check_output_of, check_threshold, require_rows
from dermray.pipelines.pages import model_title, render_page, thumbnails
from dermray.results import Results, open_results
from dermray.results.details import as_mask
from dermray.results.filters import Where
from dermray.storage.outputs import write_output
from dermray.tables.options import Tables
from dermray.vocabulary.diagnoses import display_name

_PICTURED = 200  # lesions in each list of the page
_PHOTOS_PICTURED = 4  # of each


@dataclass(frozen=True)
class Triage:
    """Both lists have a row for each lesion. `doubts` says what is wrong with each of `paths`."""

    ranked: pd.DataFrame  # lesions with a usable photo, the highest malignancy first
    unjudged: pd.DataFrame  # lesions with a photo that is not usable, whatever their malignancy
    lesions: int  # all that matched
    not_listed: int  # below the cut, and with only usable photos
    top: int | None
    threshold: float | None
    model: str

    def summary(self) -> str:
        total = counted(self.lesions, "lesion")
        cut = "ranked by malignancy"
        if self.threshold is not None:
            cut = f"with a malignancy of at least {self.threshold:g}"
        return (
            f"Of {total}: {len(self.ranked):,} {cut}, {len(self.unjudged):,} with a photo that "
            f"could not be judged, and {self.not_listed:,} in neither list."
        )


def triage(
    results: str | os.PathLike[str] | Results,
    tables: Tables | None = None,
    *,
    top: int | None = None,
    threshold: float | None = None,
    where: Where = None,
    report: str | os.PathLike[str] | None = None,
) -> Triage:
    """Rank lesions by the malignancy of their combined answer.

    Args:
        results: the folder that `score` wrote.
        tables: lesion and patient ids that RESULTS lacks, and columns for `where`.
        top: rank only this many. Like `threshold`, it never shortens `unjudged`.
        threshold: rank only the lesions whose malignancy is at least this.
        where: take only the photos that match.
        report: an HTML file to write, with photos.
    """
    check_threshold(threshold)
    if top is not None and threshold is not None:
        raise UserError("Give --top or --threshold, not both.")
    if top is not None and top < 1:
        raise UserError(f"--top must be 1 or more, not {top}.")
    stored = open_results(results)
    require_rows(stored)
    _require_malignancy(stored)
    if report is not None:
        check_output_of(stored, report, ".html", ".htm")
    answers = LesionAnswers.read(stored, tables, where)
    answers.warn_of_lone_photos()

    doubts, chosen = _doubts(stored), answers.photos["_chosen"].to_numpy()
    usable, doubtful = (
        answers.lesions.count(chosen & as_mask(photos))[answers.kept] > 0
        for photos in (doubts.is_null(), doubts.is_valid())
    )
    table = answers.table().append_column("doubts", answers.of_photos(doubts))
    risk = table["malignancy"].fill_null(np.inf).to_numpy()
    by_risk = np.argsort(-risk, stable=True)
    ranked = by_risk[(usable & (risk >= (threshold or 0)))[by_risk]][:top]
    unjudged = np.r_[by_risk[~usable[by_risk]], by_risk[(usable & doubtful)[by_risk]]]
    # What the model says of unusable photos alone could only reassure falsely.
    for name in ("label", "confidence", "malignancy"):
        place = table.column_names.index(name)
        table = table.set_column(place, name, pc.if_else(usable, table[name], None))
    found = Triage(
        ranked=_frame(table.take(ranked)),
        unjudged=_frame(table.take(unjudged)),
        lesions=len(table),
        not_listed=len(table) - len(np.union1d(ranked, unjudged)),
        top=top,
        threshold=threshold,
        model=stored.spec.fingerprint,
    )
    if report is not None:
        table = table.append_column("rows", answers.of_photos(pa.array(answers.photos["_row"])))
        shown = [table.take(rows[: max(top or 0, _PICTURED)]) for rows in (ranked, unjudged)]
        write_output(report, _page(found, stored, *(part.to_pylist() for part in shown)))
    return found


def _require_malignancy(results: Results) -> None:
    verdicts = class_verdicts(results.spec)
    if unknown := [name for name, verdict in verdicts.items() if verdict is None]:
        raise UserError(
            f"The model does not record whether these classes are malignant: {listed(unknown, 8)}. "
            "Train it with a table that has a column `malignant`."
        )
    if not any(verdicts.values()):
        raise UserError(f"The model of {results.folder} has no malignant class to rank lesions by.")


def _doubts(results: Results) -> pa.ChunkedArray:
    """Why each photo cannot be judged, or null if it can."""
    stored = results.read(["status", "error", "problems", "unfamiliar"])
    problems = pc.binary_join(stored["problems"], ", ")
    problems = pc.if_else(pc.equal(problems, ""), None, problems)
    both = pc.binary_join_element_wise(problems, "unfamiliar", ", ").fill_null("unfamiliar")
    spoiled = pc.if_else(stored["unfamiliar"].fill_null(False), both, problems)
    error = pc.binary_join_element_wise("not scored", stored["error"], ": ").fill_null("not scored")
    return pc.if_else(pc.equal(stored["status"], "ok"), spoiled, error)


def _frame(table: pa.Table) -> pd.DataFrame:
    """Lists stay in Arrow, as a million Python lists would take much memory."""
    return table.to_pandas(types_mapper=lambda t: pd.ArrowDtype(t) if pa.types.is_list(t) else None)


def _page(found: Triage, results: Results, ranked: list[dict], unjudged: list[dict]) -> bytes:
    rows = []
    for lesion in [*ranked, *unjudged]:
        photos = list(zip(lesion["rows"], lesion["paths"], lesion["doubts"], strict=True))
        # The leading photo, and then those that a person must look at.
        photos[1:] = sorted(photos[1:], key=lambda photo: photo[2] is None)
        lesion["photos"] = photos[:_PHOTOS_PICTURED]
        rows += [row for row, _, _ in lesion["photos"]]
    return render_page(
        "triage.html",
        triage=found,
        results=results.folder.name,
        model=model_title(results),
        ranked=ranked,
        unjudged=unjudged,
        thumbnails=thumbnails(results, rows),
        display_name=display_name,
    )
