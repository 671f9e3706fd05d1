"""What an index must change to agree with a RESULTS and today's tables."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dermray.console import counted, say
from dermray.datasets.cases import Tables, read_cases
from dermray.datasets.folder_labels import read_folders
from dermray.results import METADATA, Results
from dermray.retrieval.erasure import Erased
from dermray.retrieval.filters import Filter
from dermray.retrieval.segments import FACTS, RECORDS, digests, plain
from dermray.tables.label_map import LabelMap
from dermray.vocabulary.diagnoses import is_malignant, is_standard

DESCRIPTION = ["origin", "path", "image_id", *FACTS.names]
_SCORED = ["path", "image_id", "sha256", "status", "retry", "split", *METADATA.names]


@dataclass(frozen=True)
class Intake:
    new: pa.Table  # as from `scored_cases`
    revised: pa.Table  # DESCRIPTION
    revised_at: np.ndarray  # their positions in the index
    leaving: np.ndarray  # for each position, whether it goes
    erased: Erased  # with the images turned away today, as later tables may not say whose they are


def scored_rows(results: Results) -> pa.Table:
    return results.read(_SCORED).append_column(
        "origin", pa.repeat(results.manifest.id, len(results))
    )


def scored_cases(
    rows: pa.Table,
    tables: Tables,
    classes: Sequence[str],
    extra: Sequence[str] = (),
    stored: pa.Table | None = None,
) -> pa.Table:
    """The readable ones of `scored_rows`, with what is recorded about them and never a prediction.

    Each has DESCRIPTION, `extra`, its `digest`, its `row` in `rows` and its `home` in `stored`,
    whose records fill the gaps that today's tables leave.
    """
    facts = _told(rows, tables, extra)
    stored = RECORDS.empty_table() if stored is None else stored
    digest = _digests(rows, stored)
    readable = np.flatnonzero(digest.is_valid())
    rows, facts, digest = rows.take(readable), facts.take(readable), digest.take(readable)
    homes = pc.index_in(digest, stored["digest"])
    known = plain(stored.select(DESCRIPTION).take(homes))

    columns = {name: facts[name] for name in facts.column_names}
    for name in METADATA.names:
        columns[name] = pc.coalesce(facts[name], rows[name])
    is_foreign = pc.not_equal(rows["origin"], known["origin"]).fill_null(False)
    if not tables.labels:
        # Where folders name the diagnoses, moving a file is how one is corrected.
        is_moved = pc.and_not(pc.not_equal(rows["path"], known["path"]), is_foreign)
        is_open = pc.or_kleene(known["label"].is_null(), is_moved)
        for name, values in _from_folders(rows, classes, tables).items():
            columns[name] = pc.coalesce(columns[name], pc.if_else(is_open, values, None))
    is_relabelled = pc.not_equal(columns["label"], known["label"]).fill_null(False)
    for name in FACTS.names:
        is_stale = is_relabelled if name in ("malignant", "confirmation") else False
        columns[name] = pc.coalesce(columns[name], pc.if_else(is_stale, None, known[name]))
    if facts["split"].null_count == len(facts):  # else the tables' split is meant, not the model's
        columns["split"] = pc.coalesce(columns["split"], rows["split"])

    # An image stays with the RESULTS that brought it first.
    for name in ("origin", "path", "image_id"):
        columns[name] = pc.if_else(is_foreign, known[name], rows[name])
    return pa.table(columns | {"digest": digest, "row": readable, "home": homes})


def plan_intake(
    results: Results,
    tables: Tables,
    where: Filter,
    stored: pa.Table,
    erased: Erased,
    is_same_filter: bool,
) -> Intake:
    extra = [column for column in where.columns if column not in FACTS.names]
    cases = scored_cases(scored_rows(results), tables, results.spec.classes, extra, stored)
    digest, held = cases["digest"].to_numpy(), stored["digest"].to_numpy()
    is_erased = np.isin(digest, digest[erased.covers(cases)])  # one copy's patient is every copy's
    before = plain(stored.select(DESCRIPTION).take(cases["home"]))
    is_held = pc.equal(cases["path"], before["path"]).fill_null(False).to_numpy()
    qualified = np.flatnonzero(
        ~is_erased & where.matches(cases, is_held if is_same_filter else None)
    )
    chosen = _one_copy_each(cases, is_held, qualified)
    for count, reason in [
        (len(results) - len(cases), "that could not be scored"),
        (int(is_erased.sum()), "erased with `index remove`"),
        (len(qualified) - len(chosen), "identical to another"),
    ]:
        if count:
            say(f"Left out {counted(count, 'image')} {reason}.")

    erased = erased.with_images(cases.select(["digest"]).filter(is_erased))
    cases, before = cases.take(chosen), before.take(chosen)
    is_ours = pc.is_in(stored["origin"], pa.array([results.manifest.id])).to_numpy().astype(bool)
    revised = cases.filter(pc.and_(cases["home"].is_valid(), _differs(cases, before)))
    return Intake(
        new=cases.filter(cases["home"].is_null()),
        revised=revised.select(DESCRIPTION),
        revised_at=revised["home"].to_numpy(),
        leaving=(is_ours & ~_among(held, digest[chosen])) | _among(held, digest[is_erased]),
        erased=erased,
    )


def _digests(rows: pa.Table, stored: pa.Table) -> pa.ChunkedArray:
    """Null for an unreadable file. One that is out of reach for now stays the case that it was."""
    found = pa.array(digests(rows["sha256"].fill_null("0" * 64).to_pylist()))
    found = pc.if_else(pc.equal(rows["status"], "ok"), found, None)
    if not pc.any(rows["retry"]).as_py():
        return found
    held = plain(stored.select(["origin", "path", "digest"]))
    held = held.filter(pc.equal(held["origin"], rows["origin"][0]))
    earlier = held["digest"].take(pc.index_in(rows["path"], held["path"]))
    return pc.if_else(rows["retry"].fill_null(False), earlier, found)


def _told(rows: pa.Table, tables: Tables, extra: Sequence[str]) -> pa.Table:
    types = [*plain(FACTS.empty_table()).schema, *(pa.field(name, pa.string()) for name in extra)]
    if not tables.has_rows and not extra:
        return pa.table({field.name: pa.nulls(len(rows), field.type) for field in types})
    told = read_cases(rows, tables, extra=extra)
    return pa.table({f.name: pa.array(told[f.name], from_pandas=True).cast(f.type) for f in types})


def _from_folders(rows: pa.Table, classes: Sequence[str], tables: Tables) -> dict[str, pa.Array]:
    """A folder's name is a diagnosis only if it is standard, the model's or the label map's."""
    if not pc.any(pc.match_substring(rows["path"], "/")).as_py():
        return {}
    names = read_folders(rows.select(["path"]).to_pandas().assign(source=None))["label"]
    renamed = LabelMap.read(tables.label_map)
    names = names.map({n: renamed(n) for n in names.dropna().unique()})
    known = {*classes, *renamed.targets}
    diagnoses = [name for name in names.dropna().unique() if name in known or is_standard(name)]
    if not diagnoses:
        return {}
    say(f"Diagnoses from the names of {counted(len(diagnoses), 'folder')}.")
    picks = pc.index_in(pa.array(names, pa.string(), from_pandas=True), pa.array(diagnoses))
    verdicts = pa.array(map(is_malignant, diagnoses), pa.bool_())
    return {"label": pa.array(diagnoses).take(picks), "malignant": verdicts.take(picks)}


def _among(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    return pc.is_in(pa.array(values), pa.array(others)).to_numpy(zero_copy_only=False)


def _one_copy_each(cases: pa.Table, is_held: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Of identical files, the one about which most is known; then the one that is indexed."""
    gaps = sum(cases[name].is_null().to_numpy().astype(np.int8) for name in FACTS.names)
    ranked = rows[np.argsort((2 * gaps + ~is_held)[rows], kind="stable")]
    return np.sort(ranked[np.unique(cases["digest"].to_numpy()[ranked], return_index=True)[1]])


def _differs(cases: pa.Table, before: pa.Table) -> pa.ChunkedArray:
    differs = pa.chunked_array([np.zeros(len(cases), bool)])
    for name in DESCRIPTION:
        now, then = (
            pc.binary_join(table[name], "\n") if name == "tags" else table[name]
            for table in (cases, before)
        )
        one_missing = pc.xor(now.is_null(), then.is_null())
        differs = pc.or_(differs, pc.coalesce(pc.not_equal(now, then), one_missing))
    return differs
