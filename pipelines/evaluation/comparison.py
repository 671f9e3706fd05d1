"""Two RESULTS on the same cases: paired differences, and the answers that changed."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dermray import metrics
from dermray.errors import UserError
from dermray.pipelines.evaluation.cases import seen_in
from dermray.pipelines.evaluation.figures import answers
from dermray.pipelines.evaluation.record import Change, Changes, Comparison, Difference
from dermray.pipelines.evaluation.sample import Sample, make_sample
from dermray.pipelines.evaluation.tasks import estimates_of, tasks_of
from dermray.pipelines.lesions import Per
from dermray.resampling import interval
from dermray.results import Results

_MOST_NAMED = 1000  # photos or changes in each list


def compare(
    results: Results, other: Results, photos: pd.DataFrame, per: Per, threshold: float | None
) -> Comparison:
    """`photos` is the account of the rows of `results` that `read_photos` gave."""
    theirs = other.read(["path", "sha256", "status", "split", "lesion_id", "patient_id"])
    partners = _partners(photos, theirs)
    chosen = photos["_chosen"].to_numpy()
    if not (shared := chosen & (partners >= 0)).any():
        raise UserError(f"{other.folder} has none of these photos. Score the same ones with both.")
    unshared = int((chosen & ~shared).sum()), len(other) - len(np.unique(partners[partners >= 0]))
    rows = theirs.drop_columns(["path", "sha256"]).take(pa.array(partners, mask=partners < 0))
    del theirs
    rows = rows.to_pandas()
    seen_here = shared & photos["_seen"].to_numpy()
    seen_there = shared & seen_in(other, photos, rows, photos["_group"].to_numpy())
    new = shared & ~seen_here & ~seen_there
    paired = new & photos["_scored"].to_numpy() & (rows["status"] == "ok").to_numpy()

    ours = make_sample(results, photos.assign(_chosen=paired), per, [], threshold, other.spec)
    aligned = photos.assign(_chosen=paired, _row=np.maximum(partners, 0))
    rivals = make_sample(other, aligned, per, [], threshold, results.spec)
    here, there = tasks_of(**vars(ours)), tasks_of(**vars(rivals))
    for kind in list(here | there):
        both = np.zeros(len(ours.cases), bool)
        # Macro means over different tags would not compare.
        if kind in here and kind in there and (kind != "tags" or _same_tags(results, other)):
            both[np.intersect1d(here[kind].rows, there[kind].rows, assume_unique=True)] = True
        for tasks in (here, there):
            if both.any():
                tasks[kind] = tasks[kind].within(both)
            else:
                tasks.pop(kind, None)
    if not here:
        raise UserError(
            f"Nothing is left to compare. Of the {shared.sum():,} photos that both results have, "
            f"{(seen_here | seen_there).sum():,} were seen in training or validation, and the rest "
            "have no truth that both models can answer. Give the truth with --labels or --tags."
        )
    main = next(iter(here.values()))
    ours.diagnosis, rivals.diagnosis = here.get("diagnosis"), there.get("diagnosis")
    # The same groups are drawn for both, so each resample's difference is a paired one.
    first, second = estimates_of(here)[0], estimates_of(there)[0]
    has_same_name = other.folder.name == results.folder.name
    return Comparison(
        results=str(other.folder) if has_same_name else other.folder.name,
        model=other.spec.fingerprint,
        n=len(main.rows),
        groups=len(pd.unique(main.groups)),
        only_here=unshared[0],
        only_there=unshared[1],
        seen_here=seen_here.sum(),
        seen_there=seen_there.sum(),
        seen_by_both=(seen_here & seen_there).sum(),
        seen_paths={
            side: photos["path"][seen].sort_values().head(_MOST_NAMED).tolist()
            for side, seen in [("here", seen_here), ("there", seen_there)]
        },
        errors=(new & ~paired).sum(),
        unanswerable=len(np.setdiff1d(np.flatnonzero(ours.counted), main.rows)),
        notes=list(dict.fromkeys([*ours.joined, *rivals.joined])),
        differences={
            key: Difference(
                here=each.values[0],
                there=second[key].values[0],
                difference=each.values[0] - second[key].values[0],
                interval=interval(each.values - second[key].values),
                n=each.n,
            )
            for key, each in first.items()
            if key in second
        },
        changes=_changes(ours, rivals),
    )


def _same_tags(results: Results, other: Results) -> bool:
    return set(results.spec.tags) == set(other.spec.tags)


def _partners(photos: pd.DataFrame, theirs: pa.Table) -> np.ndarray:
    """Each photo's row in the other results, or -1. It is known by its bytes, or else its path."""
    hashes, paths = (pa.array(photos[name]) for name in ("sha256", "path"))
    their_hashes = theirs["sha256"].cast(hashes.type)
    by_path = pc.index_in(paths, theirs["path"].cast(paths.type))
    is_replaced = pc.not_equal(their_hashes.take(by_path), hashes).fill_null(False)
    partners = pc.if_else(is_replaced, None, by_path)
    if partners.null_count:
        partners = pc.coalesce(partners, pc.index_in(hashes, their_hashes, skip_nulls=True))
    return np.asarray(partners.fill_null(-1), np.int64)


def _changes(ours: Sample, rivals: Sample) -> Changes | None:
    """The greatest changes in the true class's probability come first."""
    here, there = ours.diagnosis, rivals.diagnosis
    if here is None or there is None:
        return None
    right, was_right = (metrics.true_ranks(t.truth, t.scores) == 1 for t in (here, there))
    now, before = (t.scores[np.arange(len(t.truth)), t.truth] for t in (here, there))
    called, was_called = answers(here), answers(there)

    def cases(changed: np.ndarray) -> list[Change]:
        shown = np.flatnonzero(changed)
        shown = shown[np.argsort(-np.abs(now - before)[shown], stable=True)[:_MOST_NAMED]]
        about = ours.cases.take(here.rows[shown])
        return [
            Change(
                path=path,
                lesion_id=None if pd.isna(lesion) else lesion,
                truth=here.names[here.truth[n]],
                here=here.names[called[n]],
                there=there.names[was_called[n]],
                row=row,
            )
            for n, path, lesion, row in zip(
                shown, about["path"], about["lesion_id"], about["_row"], strict=True
            )
        ]

    gained, lost = right & ~was_right, was_right & ~right
    return Changes(
        gained=gained.sum(), lost=lost.sum(), gained_cases=cases(gained), lost_cases=cases(lost)
    )
