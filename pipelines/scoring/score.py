"""`score`: bring a RESULTS folder up to date with an archive."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Literal, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dermray.cluster import has_cluster, ray_session, require_visible, resources
from dermray.console import progress, say
from dermray.datasets.cases import Tables
from dermray.errors import UserError, require_known
from dermray.feeders import Scorer
from dermray.images.sources import image_files, open_sources
from dermray.model.folder import Model, ModelSource, model_name, open_model
from dermray.model.heatmaps import require_head
from dermray.model.predictor import Predictor, Views, parse_views
from dermray.model.runtimes import Backend, Precision, RuntimeName, choose_backend, usable_cores
from dermray.model.spec import ModelSpec
from dermray.pipelines.scoring.changes import Changes, with_metadata
from dermray.pipelines.scoring.provenance import find_absent, place_source, unreachable
from dermray.pipelines.scoring.run_summary import (
    SUMMARY_FILE,
    ScoreSummary,
    Stopwatch,
    count_unused,
    describe,
    report,
    versions,
)
from dermray.pipelines.scoring.stamps import recognised, with_stamps
from dermray.results import ResultsManifest, ResultsWriter, write_results
from dermray.results.details import is_among
from dermray.storage.locations import Location
from dermray.storage.outputs import check_output, write_output
from dermray.storage.store import Writer, read_manifest

Engine = Literal["auto", "ray", "local"]
Pathlike = str | os.PathLike[str]

_SHARD_SECONDS = 10
_COMMIT_SECONDS = 10
_WORTH_RAY_SECONDS = 60
_ROWS_AT_ONCE = 20_000  # as Python objects
# Rough rates of one core, which only size shards and choose the engine.
_GFLOPS_A_SECOND = 120
_BYTES_A_SECOND = 30e6
_SECONDS_AN_IMAGE = 0.004
_SECONDS_A_VIEW = 0.001
_CORES_A_GPU = 50


def score(
    source: Pathlike,
    model: ModelSource,
    out: Pathlike,
    *,
    metadata: Pathlike | Sequence[Pathlike] = (),
    columns: Mapping[str, str] | None = None,
    views: Views = "auto",
    heatmaps: bool = False,
    prune: bool = False,
    engine: Engine = "auto",
    runtime: RuntimeName = "auto",
    precision: Precision = "auto",
    prometheus: Pathlike | None = None,
) -> ScoreSummary:
    """Score the images of `source` that `out` lacks, or holds in an outdated form.

    The summary is also left in `out` as JSON, and written to the file `prometheus` as gauges.
    """
    watch = Stopwatch("listing")
    require_known("engine", engine, get_args(Engine))
    views, folder, opened = parse_views(views), Location.of(out), open_model(model)
    if heatmaps:
        require_head(opened.spec)
    if prometheus:
        check_output(prometheus)
    with ExitStack() as stack:
        images = stack.enter_context(open_sources([source], columns=columns or {}))
        if not len(images):
            raise UserError(f"{source} holds no images. Nothing was changed.")
        tables = Tables(metadata=metadata, columns=columns or {})
        images = with_stamps(with_metadata(images, tables))

        watch.turn_to("starting")
        backend, earlier = None, read_manifest(folder, ResultsManifest)
        choose = partial(_backend, opened, runtime, precision, engine, stack)
        # Choosing takes seconds, so results that may be up to date put it off.
        if earlier and earlier.parts:
            chosen = earlier.precision if precision == "auto" else precision
        else:
            Writer(folder, ResultsManifest).refuse_foreign_folder()
            backend = choose(None)
            chosen = backend.precision
        settings = ResultsManifest(
            model=opened.spec,
            model_name=model_name(model),
            views=views if opened.spec.predicts else 1,
            precision=chosen,
            heatmaps=heatmaps,
        )
        watch.turn_to("comparing")
        writer = stack.enter_context(write_results(folder, settings))
        faults, is_kept = set(unreachable(images)), ~writer.erased.covers_files(images)
        images = images.filter(is_kept)
        numbers = _claim_rows(Location.of(source), images, writer)

        def scored(due: pa.Table) -> Iterator[pa.Table]:
            nonlocal backend
            watch.turn_to("starting")
            backend = backend or choose(chosen)
            return _scored(due, opened, backend, settings, engine, stack)

        changes = Changes(images, writer.results, writer.without_heatmap)
        _carry_out(changes, scored, numbers[0], writer, watch)
        due = changes.to_score["path"].chunks
        if len(changes.to_score) and tables.has_rows:
            # Only now is it known which files are copies of those that the tables name.
            copies = Changes(images.filter(_has_row(images, writer)), writer.results, retry=False)
            _carry_out(copies, scored, numbers[0], writer, watch)
            due += copies.to_score["path"].chunks

        watch.turn_to("summing up")
        absent = find_absent(Location.of(source), numbers, images, faults, writer.results)
        if prune and len(absent.gone):  # last, as a moved file takes its details from its old row
            writer.remove(absent.gone)
        paths = images["path"].filter(_has_row(images, writer))
        failed = describe(writer.results, paths)
        summary = ScoreSummary(
            images=len(paths),
            scored=is_among(paths, pa.chunked_array(due, paths.type)).sum(),
            errors=len(failed),
            first_tries=is_among(changes.first_tries, paths).sum(),
            new_errors=is_among(failed, changes.first_tries).sum(),
            vanished=len(absent.gone),
            out_of_reach=len(absent.out_of_reach),
            erased=len(is_kept) - len(paths),
            unused=count_unused(writer.results, paths),
            stage_seconds=watch.read(),
            finished=time.time(),
            model=opened.spec.fingerprint,
            backend=str(backend or "none"),
            versions=versions(),
        )
        (folder / SUMMARY_FILE).write_bytes(summary.model_dump_json(indent=1).encode())

    if prometheus:
        write_output(prometheus, summary.for_prometheus())
    report(summary, absent, prune, out)
    return summary


def _claim_rows(source: Location, images: pa.Table, writer: ResultsWriter) -> list[int]:
    """Record the source, and the unchanged files in it. Returns its numbers in the manifest."""
    sources = place_source(source, images, writer.results)
    numbers = [number for number, url in enumerate(sources) if url == source.url]
    if len(images):
        writer.save(sources=sources)
        writer.amend(recognised(images, writer.results, numbers))
    return numbers


def _has_row(images: pa.Table, writer: ResultsWriter) -> np.ndarray:
    """After scoring, all do but those that turned out to be erased."""
    return is_among(images["path"], writer.results.read(["path"])["path"])


def _backend(
    model: Model,
    runtime: RuntimeName,
    precision: Precision,
    engine: Engine,
    stack: ExitStack,
    stored: str | None,
) -> Backend:
    """`stored` is the precision of the rows so far. A machine that lacks it takes fp32, the
    reference that each faster one is held to, so that two approximations never mix."""
    device = None
    if engine != "local" and has_cluster():
        stack.enter_context(ray_session())
        device = "cuda" if resources().gpus else "cpu"
    backend = choose_backend(model, runtime, precision, device, preferred=stored)
    return backend if stored in (None, backend.precision) else replace(backend, precision="fp32")


def _scored(
    images: pa.Table,
    model: Model,
    backend: Backend,
    settings: ResultsManifest,
    engine: Engine,
    stack: ExitStack,
) -> Iterator[pa.Table]:
    """Result rows, shard by shard, from whichever engine suits the size of the job."""
    views, heatmaps = settings.views, settings.heatmaps
    cost = _core_seconds(images, model.spec, views, backend)
    is_long = cost / usable_cores() > _WORTH_RAY_SECONDS
    if engine == "ray" or (engine == "auto" and (is_long or has_cluster())):
        from dermray.pipelines.scoring.ray_scoring import plan_pool, score_on_ray

        stack.enter_context(ray_session())
        pool = plan_pool(backend)
        require_visible(_files_to_read(images))
        shards = _shards(images, cost, pool.cpus)
        # Closed before Ray stops: left to the garbage collector, Ray Data would start Ray again.
        return stack.enter_context(
            closing(score_on_ray(shards, model, backend, pool, views, heatmaps))
        )
    say(f"Running {backend}.")
    scorer = stack.enter_context(closing(Scorer(Predictor(model, backend), views, heatmaps)))
    return scorer.map(_shards(images, cost, usable_cores()))


def _files_to_read(images: pa.Table) -> Iterator[Location]:
    for batch in images.to_batches(_ROWS_AT_ONCE):
        yield from (file.location for file in image_files(batch) if file.version and not file.fault)


def _core_seconds(images: pa.Table, spec: ModelSpec, views: Views, backend: Backend) -> float:
    views = spec.typical_views if views == "auto" else views
    network = views * sum(member.backbone.gflops for member in spec.members) / _GFLOPS_A_SECOND
    if backend.device != "cpu":
        network /= _CORES_A_GPU
    decoding = pc.sum(images["size"], min_count=0).as_py() / _BYTES_A_SECOND
    return len(images) * (network + views * _SECONDS_A_VIEW + _SECONDS_AN_IMAGE) + decoding


def _shards(images: pa.Table, core_seconds: float, cores: int) -> list[pa.Table]:
    """Pieces of a few seconds each, so that a fault loses little."""
    rows = max(cores, int(_SHARD_SECONDS * cores * len(images) / core_seconds))
    return [images.slice(start, rows) for start in range(0, len(images), rows)]


def _carry_out(
    changes: Changes,
    scored: Callable[[pa.Table], Iterator[pa.Table]],
    source_number: int,
    writer: ResultsWriter,
    watch: Stopwatch,
) -> None:
    """Score what is due, and then once more the files that turn out to have other details."""
    again: list[pa.Table] = []

    def commit(rows: pa.Table) -> None:
        with watch.aside("writing"):
            confirmed, others = changes.confirm(rows)
            again.append(others)
            writer.add(confirmed, source_number)

    writer.expect_changes(changes.replaced)
    due = changes.to_score
    while len(due):
        batches = scored(due)
        watch.turn_to("scoring")
        _commit_as_they_come(batches, len(due), commit)
        due = pa.concat_tables(again)
        again.clear()


def _commit_as_they_come(
    batches: Iterator[pa.Table], total: int, commit: Callable[[pa.Table], None]
) -> None:
    waiting: list[pa.Table] = []
    last_commit = time.monotonic()
    with progress("Scoring", total) as advance:
        try:
            for batch in batches:
                waiting.append(batch)
                advance(len(batch))
                if time.monotonic() - last_commit > _COMMIT_SECONDS:
                    rows, waiting = pa.concat_tables(waiting), []
                    commit(rows)
                    last_commit = time.monotonic()
        finally:
            if waiting:
                commit(pa.concat_tables(waiting))
