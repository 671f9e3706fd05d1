"""The images as queries to an index: do their nearest cases share their diagnosis or a tag?"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dermray.errors import UserError
from dermray.metrics import defined_mean, ratio
from dermray.pipelines.evaluation.figures import Estimate, Task
from dermray.pipelines.evaluation.sample import Sample
from dermray.resampling import Resampler
from dermray.results import Results

if TYPE_CHECKING:
    from dermray.retrieval.index import Index
    from dermray.retrieval.quality import Example

_NEIGHBORS = 5
_MAX_QUERIES = 20_000


@dataclass(frozen=True, kw_only=True)
class Searches(Task):
    """`scores` is each query's precision, and `predicted` its neighbours' vote. See `Quality`."""

    tag_hits: np.ndarray
    chance_precisions: np.ndarray
    chance_tag_hits: np.ndarray
    index: Index
    examples: list[Example]


def search_sample(sample: Sample, results: Results, index: Index) -> Searches | None:
    from dermray.retrieval.quality import measure_quality  # costs FAISS

    if results.manifest.out_of_fold:
        raise UserError(f"{results.folder} comes from several models, so no index fits it.")
    index.require_model(results.spec, str(results.folder))
    cases = sample.cases
    rows = np.flatnonzero(sample.counted & cases[["label", "tags"]].notna().any(axis=1).to_numpy())
    if not len(rows):
        return None
    if not index.choices.keys() & {"label", "tags"}:
        raise UserError(f"{index.folder} records no truth. Build it with --labels or --tags.")
    if len(rows) > _MAX_QUERIES:
        sample.notes.append(f"The index was searched for {_MAX_QUERIES:,} images drawn at random.")
        rows = np.sort(np.random.default_rng(0).choice(rows, _MAX_QUERIES, replace=False))
    queries = cases.take(rows)
    # A kind of truth that the index lacks is not measured, rather than measured as 0.
    queries = queries.drop(columns=list({"label", "tags"} - index.choices.keys()))
    quality = measure_quality(
        index,
        _embeddings(results, rows),
        queries.reset_index(drop=True),
        _NEIGHBORS,
        classes=sample.diagnosis.names if sample.diagnosis else None,
    )
    return Searches(
        rows=rows,
        groups=queries["_group"].to_numpy(),
        weights=queries["_weight"].to_numpy(),
        names=quality.classes,
        truth=quality.truth,
        scores=quality.precisions,
        predicted=quality.votes,
        tag_hits=quality.tag_hits,
        chance_precisions=quality.chance_precisions,
        chance_tag_hits=quality.chance_tag_hits,
        index=index,
        examples=quality.examples,
    )


def search_figures(task: Searches) -> tuple[dict[str, Estimate], None]:
    resampler, cells = Resampler(task.groups, task.weights), task.truth + 1  # 0 is no class
    sizes = resampler.totals(cells, len(task.names) + 1)[:, 1:]

    def class_mean(values: np.ndarray) -> np.ndarray:
        totals = resampler.totals(cells, len(task.names) + 1, np.nan_to_num(values))
        return defined_mean(ratio(totals[:, 1:], sizes))

    precisions, chance = task.scores, task.chance_precisions
    labelled, tagged = (int((~np.isnan(each)).sum()) for each in (precisions, task.tag_hits))
    in_classes = int((task.truth >= 0).sum())
    return {
        "precision_at_5": Estimate(resampler.mean(precisions), resampler.mean(chance)[0], labelled),
        "balanced_precision_at_5": Estimate(
            class_mean(precisions), class_mean(chance)[0], in_classes
        ),
        "vote_bmca": Estimate(
            class_mean(np.asarray(task.predicted) == task.truth),
            1 / max(1, int(np.count_nonzero(sizes[0]))),
            in_classes,
        ),
        "tag_hit_rate": Estimate(
            resampler.mean(task.tag_hits), resampler.mean(task.chance_tag_hits)[0], tagged
        ),
    }, None


def _embeddings(results: Results, rows: np.ndarray) -> np.ndarray:
    found = pa.concat_tables(results.scan_rows(["embedding"], rows))["embedding"]
    return pc.list_flatten(found).to_numpy().reshape(len(rows), -1)
