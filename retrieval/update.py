"""`index build`, `index add` and `index remove`."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import get_args

import pyarrow as pa
import pyarrow.compute as pc

from dermray.console import counted, duration, progress, say
from dermray.errors import UserError, require_known
from dermray.model.folder import Model, ModelSource, open_model
from dermray.results import Results, open_results
from dermray.results.erasure import Names, requests
from dermray.results.filters import Filter, Where
from dermray.results.selection import resolve_filter
from dermray.retrieval.draft import Batch, Draft, drafting, writing
from dermray.retrieval.index import as_stored
from dermray.retrieval.intake import DESCRIPTION, plan_intake
from dermray.retrieval.manifest import IndexManifest, Metric
from dermray.storage.locations import Location
from dermray.storage.store import read_manifest
from dermray.tables.options import Tables

Folder = str | os.PathLike[str] | Location


@dataclass(frozen=True)
class IndexSummary:
    cases: int  # now in the index
    added: int = 0
    revised: int = 0  # cases whose records changed
    removed: int = 0
    recall: float = 1.0  # measured, of the true ten nearest; 1 while search is exact


def build_index(
    results: Folder | Results,
    out: Folder,
    tables: Tables | None = None,
    *,
    where: Where = None,
    metric: Metric = "cosine",
    model: ModelSource | None = None,
    replace: bool = False,
) -> IndexSummary:
    """Index the images of RESULTS, with the diagnoses, tags and metadata that `tables` record.

    Args:
        where: take only the images that match. Any column of the tables will do. An index that
            is built again keeps its conditions, unless this gives others or is "all".
        model: the model that scored RESULTS, if it has moved or been replaced.
        replace: start an index afresh though it holds other RESULTS. What was erased stays so.
    """
    started = time.monotonic()
    require_known("metric", metric, get_args(Metric))
    scored, folder = _indexable(results), Location.of(out)
    opened = _model_of(scored, model, folder)
    with writing(folder) as store:
        before = store.manifest
        if before and not replace and before.sources.keys() != {scored.manifest.id}:
            raise UserError(
                f"{out} is an index of other results. Use `dermray index add` to extend it, "
                "--replace to start it afresh, or another --out."
            )
        wanted = _conditions(where, before.sources.values() if before else (), scored, tables)
        # A user may have given the copy's folder as --model, so a rebuild leaves it where it is.
        kept = before.model_folder if before and before.model == opened.spec else None
        manifest = IndexManifest(
            metric=metric,
            model=opened.spec,
            model_folder=kept or f"_model-{store.new_name()}",
        )
        if before:
            lasting = before.model_dump(include={"erased_file", "checksums", "version"})
            manifest = manifest.model_copy(update=lasting)
        draft = Draft(store, manifest)
        added, _, _ = _take_in(draft, scored, tables, wanted)
        if not added:
            raise UserError(f"{scored.folder} has no image to index{_matching(wanted)}.")
        opened.save(folder / manifest.model_folder)
        return _finish(draft, out, started, added=added)


def add_to_index(
    index: Folder, results: Folder | Results, tables: Tables | None = None, *, where: Where = None
) -> IndexSummary:
    """Bring an index up to date with RESULTS: new images, changed records, and pruned images.

    A case keeps what today's tables do not mention. Without `where`, the conditions last given
    for this RESULTS hold, or for a new one those of the others. "all" lifts them.
    """
    started, scored = time.monotonic(), _indexable(results)
    with drafting(Location.of(index)) as draft:
        draft.manifest.require_model(scored.spec, Location.of(index), f"that of {scored.folder}")
        sources, own = draft.manifest.sources, scored.manifest.id
        earlier = [sources[own]] if own in sources else sources.values()
        wanted = _conditions(where, earlier, scored, tables)
        added, revised, removed = _take_in(draft, scored, tables, wanted)
        return _finish(draft, index, started, added=added, revised=revised, removed=removed)


def remove_from_index(
    index: Folder, *, images: Names = (), lesions: Names = (), patients: Names = ()
) -> IndexSummary:
    """Erase cases with their vectors and thumbnails, so that no later `add` brings them back."""
    started, asked = time.monotonic(), requests(images, lesions, patients)
    with drafting(Location.of(index)) as draft:
        gone = draft.erase(draft.erased.answer(asked, draft.images()))
        return _finish(draft, index, started, removed=len(gone))


def _indexable(source: Folder | Results) -> Results:
    results = open_results(source)
    if results.manifest.out_of_fold:
        raise UserError(
            f"{results.folder} holds the answers of several folds' models, whose embeddings do "
            "not compare. Score the images with one model, and index those results."
        )
    return results


def _conditions(
    where: Where, earlier: Iterable[tuple[str, ...]], results: Results, tables: Tables | None
) -> Filter:
    """Those given, or else the index's own: to forget `consent=yes` would expose patients."""
    if where in ("all", ["all"]):
        return Filter()
    # Only what is given is resolved: a remembered `status=approved` stays a column of the tables.
    if given := resolve_filter(where, results, tables):
        return given
    kept, *others = sorted(set(map(Filter.parse, earlier)), key=str) or [Filter()]
    if others:
        raise UserError(
            f"This index took some images only{_matching(others[-1])}, and others on other "
            "conditions. Say which to take now with --where, or give --where all."
        )
    if kept:
        say(f"Taking only images{_matching(kept)}, as before. --where all takes every image.")
    return kept


def _model_of(results: Results, given: ModelSource | None, index: Location) -> Model:
    """The model that scored RESULTS: as given, where it was, or as this index has kept it."""
    name, wanted = results.manifest.model_name, results.spec.embedding_fingerprint
    if given:
        if (model := open_model(given)).spec.embedding_fingerprint != wanted:
            raise UserError(
                f"{model.folder or 'That'} is not the model that scored {results.folder}. Give "
                "the one that did, or score the images with this one into a new --out."
            )
        return model
    with suppress(UserError):
        if (model := open_model(name)).spec.embedding_fingerprint == wanted:
            return model
    before = read_manifest(index, IndexManifest)
    if before and before.model.embedding_fingerprint == wanted:
        return before.own_model(index)
    raise UserError(
        f"The model that scored {results.folder} ({name or 'held in memory'}) has since moved or "
        "been replaced. Score the images again into a new --out, or give that model with --model: "
        "any index that was built with it has a copy, in INDEX/_model-*."
    )


def _take_in(
    draft: Draft, results: Results, tables: Tables | None, where: Filter
) -> tuple[int, int, int]:
    """Returns how many cases were added, revised and removed."""
    erased_there = results.erased()
    removed = 0 if erased_there.hashes <= draft.erased.hashes else len(draft.erase(erased_there))
    sources = draft.manifest.sources
    same = [origin for origin, texts in sources.items() if Filter.parse(texts) == where]
    intake = plan_intake(results, tables or Tables(), where, draft.records, draft.erased, same)
    draft.erased = intake.erased
    draft.manifest.sources = draft.manifest.sources | {results.manifest.id: where.texts}
    draft.revise(intake.revised_at, intake.revised)
    draft.drop(intake.leaving)
    if len(intake.new):
        draft.append(_batches(results, intake.new, draft.manifest))
    return len(intake.new), intake.revisions, removed + int(intake.leaving.sum())


def _batches(results: Results, new: pa.Table, manifest: IndexManifest) -> Iterator[Batch]:
    described, done = new.select([*DESCRIPTION, "digest"]), 0
    with progress("Indexing", len(new), "cases") as advance:
        for found in results.scan_rows(["embedding", "thumbnail"], new["row"].to_numpy()):
            embeddings = pc.list_flatten(found["embedding"]).to_numpy().reshape(len(found), -1)
            yield (
                described.slice(done, len(found)),
                as_stored(embeddings, manifest),
                found["thumbnail"].fill_null(b"").to_pylist(),
            )
            done += len(found)
            advance(len(found))


def _matching(where: Filter) -> str:
    return f" with {where}" if where else ""


def _finish(draft: Draft, index: Folder, started: float, **changes: int) -> IndexSummary:
    manifest, labels = draft.commit(), draft.records["label"]
    recall = manifest.compression.tuning.recall if manifest.compression else 1.0
    done = ", ".join(f"{verb} {count:,}" for verb, count in changes.items() if count)
    search = (
        f"compressed, with a measured recall of {recall:.3f}" if manifest.compression else "exact"
    )
    say(
        f"{done.capitalize() or 'Nothing changed'} in {duration(time.monotonic() - started)}. "
        f"{index} holds {counted(manifest.rows, 'case')}, {len(labels) - labels.null_count:,} "
        f"with a recorded diagnosis. Search is {search}."
    )
    return IndexSummary(manifest.rows, recall=recall, **changes)
