"""What an index must change to agree with a RESULTS and today's tables."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dermray.console import counted, say, warn
from dermray.datasets.cases import Tables, read_cases
from dermray.datasets.folder_labels import read_folders
from dermray.model.spec import ModelSpec
from dermray.results import METADATA, Results
from dermray.results.details import (
    Cells,
    as_mask,
    differs,
    digests,
    first_value,
    is_among,
    updated,
    with_columns,
)
from dermray.results.erasure import Erased
from dermray.results.filters import Filter
from dermray.results.schema import IDS
from dermray.results.selection import matching_cases
from dermray.retrieval.segments import AS_SCORED, FACTS, RECORDS, as_scored, plain
from dermray.tables.label_map import LabelMap
from dermray.vocabulary.diagnoses import is_standard

_SHOWN = ["origin", "path", "image_id", *FACTS.names]
DESCRIPTION = [*_SHOWN, "other_patients", *AS_SCORED]
_SCORED = ["path", "image_id", "sha256", "status", "retry", "split", *METADATA.names]
_OF_DIAGNOSIS = ("malignant", "confirmation")  # these go when it changes


@dataclass(frozen=True)
class Intake:
    new: pa.Table  # DESCRIPTION, `digest`, and the `row` in RESULTS
    revised: pa.Table  # DESCRIPTION
    revised_at: np.ndarray  # their positions in the index
    revisions: int  # how many of those a user would see
    leaving: np.ndarray  # for each position, whether it goes
    erased: Erased  # with the images turned away today, as later tables may not say whose they are


def scored_rows(results: Results) -> pa.Table:
    return results.read(_SCORED).append_column(
        "origin", pa.repeat(results.manifest.id, len(results))
    )


def scored_cases(rows: pa.Table, tables: Tables, classes: Sequence[str]) -> pa.Table:
    """The readable ones of `scored_rows`, with what is recorded about them and never a prediction.

    Each has its `path`, `image_id` and FACTS, its `digest`, and its `row` in `rows`.
    """
    cases = _with_cells(rows, _own_digests(rows), tables, [], merge_ids=True)
    unknown = plain(RECORDS.empty_table().select(DESCRIPTION)).take(pa.nulls(len(cases), pa.int8()))
    return _described(cases, unknown, tables, classes)


def plan_intake(
    results: Results,
    tables: Tables,
    where: Filter,
    stored: pa.Table,
    erased: Erased,
    same_filter: Sequence[str],
) -> Intake:
    """`same_filter` has the ids of the RESULTS whose cases in `stored` were taken by `where`."""
    extra = [column for column in where.table_columns if column not in FACTS.names]
    rows, remembered = scored_rows(results), digests(results.remembered()["sha256"])
    cases = _with_cells(rows, _digests(rows, stored, remembered), tables, extra)
    is_named = as_mask(cases["listed_label"])
    cases = _shared_between_copies(cases, extra)
    positions = pc.index_in(cases["digest"], stored["digest"])
    before = plain(stored.select(DESCRIPTION).take(positions))
    cases = _with_verdicts(_described(cases, before, tables, results.spec.classes), results.spec)

    cases = with_columns(cases, {"other_patients": _other_patients(cases, before)})

    scored = as_scored(cases)
    claims = pa.concat_tables(
        rows.select(["digest", *IDS])
        for rows in (cases, scored.filter(differs(scored, cases, IDS)))
    )
    is_covered = erased.covers(claims)
    is_erased = is_covered[: len(cases)]
    has_passed = is_among(before["origin"], pa.array(same_filter, pa.string()))
    unchanged = {name: has_passed & ~as_mask(cases[f"listed_{name}"]) for name in extra}
    may_be_typo = results.manifest.id not in same_filter
    qualifies = matching_cases(where, cases, results, cases["row"], unchanged, may_be_typo)
    qualified = np.flatnonzero(qualifies & ~is_erased)
    is_indexed = as_mask(pc.equal(cases["path"], before["path"]))
    chosen = _one_copy_each(cases, qualified, is_indexed, is_named)
    for count, reason in [
        (len(results) - len(cases), "that could not be scored"),
        (int(is_erased.sum()), "that were erased"),
        (len(qualified) - len(chosen), "identical to another"),
    ]:
        if count:
            warn(f"Left out {counted(count, 'image')} {reason}.")

    held, digest = stored["digest"], cases["digest"]
    is_ours = is_among(stored["origin"], pa.array([results.manifest.id]))
    # An image that RESULTS only remembers may come back. Its case stays, unless it is ruled out.
    leaving = is_ours & ~is_among(held, remembered)
    leaving |= is_among(held, digest.filter(is_erased | has_passed))
    leaving |= is_ours & is_among(held, digest)
    leaving &= ~is_among(held, digest.take(chosen))

    erased = erased.with_later_photos(claims.filter(is_covered))
    cases, before, positions = cases.take(chosen), before.take(chosen), positions.take(chosen)
    is_revised = as_mask(positions.is_valid()) & differs(cases, before, DESCRIPTION)
    return Intake(
        new=cases.filter(positions.is_null()),
        revised=cases.select(DESCRIPTION).filter(is_revised),
        revised_at=positions.filter(is_revised).to_numpy(),
        revisions=int((is_revised & differs(cases, before, _SHOWN)).sum()),
        leaving=leaving,
        erased=erased,
    )


def _own_digests(rows: pa.Table) -> Cells:
    return digests(pc.if_else(pc.equal(rows["status"], "ok"), rows["sha256"], None))


def _digests(rows: pa.Table, stored: pa.Table, remembered: Cells) -> Cells:
    """Null for an unreadable file, unless it may still be the case that it was."""
    own = _own_digests(rows)
    if not own.null_count:
        return own
    held = plain(stored.select(["origin", "path", "digest"]))
    held = held.filter(pc.equal(held["origin"], rows["origin"][0]))
    earlier = held["digest"].take(pc.index_in(rows["path"], held["path"]))
    may_return = as_mask(rows["retry"]) | is_among(earlier, remembered)
    return pc.coalesce(own, pc.if_else(may_return, earlier, None))


def _with_cells(
    rows: pa.Table, digest: Cells, tables: Tables, extra: Sequence[str], merge_ids: bool = False
) -> pa.Table:
    """The rows that have a digest. Each fact gains `given_*` and `listed_*` from today's tables.

    With `merge_ids`, a table's id is another name for that of RESULTS, and not a correction.
    """
    types = [*plain(FACTS.empty_table()).schema, *(pa.field(name, pa.string()) for name in extra)]
    names = [field.name for field in types]
    read = None
    if tables.has_rows or extra:
        read = read_cases(rows, tables, extra=extra, listed_for=names)
    # An unreadable file may turn out to be another photo, so nothing said of it is recorded.
    is_ok = pc.equal(rows["status"], "ok")
    columns = {name: pc.if_else(is_ok, rows[name], None) for name in METADATA.names}
    for field in types:
        given, listed = pa.nulls(len(rows), field.type), pa.repeat(False, len(rows))
        if read is not None:
            column = f"stated_{field.name}" if field.name in IDS and not merge_ids else field.name
            given = pa.array(read[column], from_pandas=True).cast(field.type)
            listed = pa.array(read[f"listed_{field.name}"])
        if field.name not in extra:
            given, listed = pc.if_else(is_ok, given, None), pc.and_(listed, is_ok)
        columns |= {f"given_{field.name}": given, f"listed_{field.name}": listed}
    columns |= {"digest": digest, "row": pa.array(np.arange(len(rows)))}
    return with_columns(rows, columns).filter(digest.is_valid())


def _shared_between_copies(cases: pa.Table, extra: Sequence[str]) -> pa.Table:
    """A file without a cell takes that of an identical file. Any copy's ids are every copy's."""
    digest = cases["digest"]
    columns: dict[str, Cells] = {}
    for name in (*FACTS.names, *extra) if pc.count_distinct(digest).as_py() < len(cases) else ():
        given, listed = cases[f"given_{name}"], as_mask(cases[f"listed_{name}"])
        if name in IDS:
            of_copy = pc.if_else(cases[name].is_null(), first_value(digest, digest, given), None)
            given = pc.coalesce(given, of_copy)
            columns[name] = pc.coalesce(cases[name], first_value(digest, digest, cases[name]))
            listed = ~is_among(digest, digest.filter(~listed))
        else:
            given = updated(first_value(digest, digest, given), given, pa.array(listed))
            listed = is_among(digest, digest.filter(listed))
        columns |= {f"given_{name}": given, f"listed_{name}": pa.array(listed)}
    return with_columns(cases, columns)


def _described(
    cases: pa.Table, before: pa.Table, tables: Tables, classes: Sequence[str]
) -> pa.Table:
    """Today's cells, over what has changed in RESULTS, over what the index had."""
    stored, columns = {name: before[name] for name in FACTS.names}, {}
    is_foreign = pc.not_equal(cases["origin"], before["origin"]).fill_null(False)
    is_heard = ~as_mask(is_foreign) & as_mask(pc.equal(cases["status"], "ok"))
    for scored, field in AS_SCORED.items():
        now, kept = cases[field.name], stored[field.name]
        is_news = is_heard & differs(pa.table({scored: now}), before, [scored])
        stored[field.name] = pc.if_else(
            is_news, now, pc.if_else(is_foreign, pc.coalesce(kept, now), kept)
        )
        columns[scored] = pc.if_else(is_heard, now, before[scored])
    if cases["given_split"].null_count == len(cases):  # else the tables' split is meant
        stored["split"] = pc.coalesce(stored["split"], cases["split"])
    if not tables.labels:
        # Where folders name the diagnoses, moving a file is how one is corrected.
        is_new_here = pc.and_not(pc.not_equal(cases["path"], before["path"]), is_foreign)
        named = pc.if_else(is_new_here.fill_null(True), _from_folders(cases, classes, tables), None)
        stored["label"] = pc.coalesce(named, stored["label"])

    def today(name: str) -> Cells:
        earlier = stored.get(name, pa.nulls(len(cases), pa.string()))
        return updated(earlier, cases[f"given_{name}"], cases[f"listed_{name}"])

    is_relabelled = differs(pa.table({"label": today("label")}), before, ["label"])
    for name in _OF_DIAGNOSIS:
        stored[name] = pc.if_else(
            is_relabelled & as_mask(before["label"].is_valid()), None, stored[name]
        )
    given = [
        name.removeprefix("given_") for name in cases.column_names if name.startswith("given_")
    ]
    columns |= {name: today(name) for name in given}
    # An image stays with the RESULTS that brought it first.
    for name in ("origin", "path", "image_id"):
        columns[name] = pc.if_else(is_foreign, before[name], cases[name])
    return with_columns(cases, columns)


def _other_patients(cases: pa.Table, before: pa.Table) -> pa.Array:
    """One photo may be filed under two patients, and must go when either is erased."""
    digest = cases["digest"]
    earlier = pc.if_else(cases["listed_patient_id"], None, before["other_patients"])
    claims = pa.table({"digest": digest, "patient": cases["patient_id"]})
    kept = [digest.take(pc.list_parent_indices(earlier)), pc.list_flatten(earlier)]
    claims = pa.concat_tables([claims, pa.table(kept, claims.schema)]).drop_null()
    patients = claims.group_by("digest").aggregate([("patient", "distinct")])
    patients = patients.filter(pc.greater(pc.list_value_length(patients["patient_distinct"]), 1))
    places = pc.index_in(digest, patients["digest"])
    others: list[list[str] | None] = [None] * len(cases)
    for row in np.flatnonzero(as_mask(places.is_valid())).tolist():
        named = patients["patient_distinct"][places[row].as_py()].as_py()
        others[row] = sorted(set(named) - {cases["patient_id"][row].as_py()})
    return pa.array(others, pa.list_(pa.string()))


def _with_verdicts(cases: pa.Table, spec: ModelSpec) -> pa.Table:
    """Where no table says whether a diagnosis is malignant, the model may, or it is unknown."""
    labels = cases["label"].unique().drop_null()
    verdicts = pa.array(map(spec.is_malignant, labels.to_pylist()), pa.bool_())
    by_model = verdicts.take(pc.index_in(cases["label"], labels))
    return with_columns(cases, {"malignant": pc.coalesce(cases["malignant"], by_model)})


def _from_folders(rows: pa.Table, classes: Sequence[str], tables: Tables) -> pa.Array:
    """A folder's name is a diagnosis only if it is standard, the model's or the label map's."""
    if not pc.any(pc.match_substring(rows["path"], "/")).as_py():
        return pa.nulls(len(rows), pa.string())
    names = read_folders(rows.select(["path"]).to_pandas().assign(source=None))["label"]
    renamed = LabelMap.read(tables.label_map)
    names = names.map({n: renamed(n) for n in names.dropna().unique()})
    known = {*classes, *renamed.targets}
    diagnoses = [name for name in names.dropna().unique() if name in known or is_standard(name)]
    if diagnoses:
        say(f"Diagnoses from the names of {counted(len(diagnoses), 'folder')}.")
    return pa.array(names.where(names.isin(diagnoses)).astype("str")).cast(pa.string())


def _one_copy_each(
    cases: pa.Table, rows: np.ndarray, is_indexed: np.ndarray, is_named: np.ndarray
) -> np.ndarray:
    """Of identical files, the best described; then the indexed one; then one that a table names."""
    gaps = sum(as_mask(cases[name].is_null()).astype(np.int8) for name in FACTS.names)
    ranked = rows[np.argsort((4 * gaps + 2 * ~is_indexed + ~is_named)[rows], kind="stable")]
    return np.sort(ranked[np.unique(cases["digest"].to_numpy()[ranked], return_index=True)[1]])
