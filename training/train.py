"""`train`: from images and tables to a MODEL folder."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
import torch

from dermray.cluster import has_cluster, ray_session, resources
from dermray.console import counted, duration, say, warn
from dermray.datasets import SPLITS
from dermray.datasets.cases import Tables
from dermray.errors import UserError, require_known
from dermray.images.sources import open_sources
from dermray.model.backbone import ALEXNET, fetch_weights, pretrained_config
from dermray.model.folder import CARD_FILE, Model, open_model
from dermray.model.runtimes import local_device
from dermray.model.spec import fingerprint
from dermray.results import ResultsManifest, write_results
from dermray.results.filters import Filter, Where
from dermray.storage.locations import Location
from dermray.training.data.cases import usable_cases
from dermray.training.data.examples import Examples
from dermray.training.data.metadata import fit_encoding, telling_blanks
from dermray.training.data.photos import PhotoCache
from dermray.training.data.splitting import choose_splits, seen_by
from dermray.training.display import shown_events
from dermray.training.ensemble import join
from dermray.training.finishing.card import (
    CURVES_FILE,
    CURVES_LINK,
    curves,
    model_card,
    split_caveat,
)
from dermray.training.finishing.figures import figures_line, held_out_figures
from dermray.training.history import HISTORY_FILE, TensorBoardLog, history_csv
from dermray.training.in_process import fit_in_process
from dermray.training.job import Epoch, Event, Job, Outcome
from dermray.training.recipe import Recipe, resolve_recipe
from dermray.training.run_folder import RunFolder

Pathlike = str | os.PathLike[str]
Engine = Literal["auto", "ray", "local"]


def train(
    sources: Pathlike | Sequence[Pathlike],
    out: Pathlike,
    tables: Tables | None = None,
    *,
    recipe: Pathlike = "fast",
    settings: Mapping[str, Any] | None = None,
    where: Where = None,
    workers: int | None = None,
    engine: Engine = "auto",
) -> Model:
    """Train a model on labelled images. The same call resumes a run that was cut short.

    Without tables, each image's folder is its class. `settings` change the recipe's.
    `where` takes only the images that match, such as `"consent=yes"`. The `engine` "local" is this
    process, and "auto" takes Ray only on a cluster, or for several workers or GPUs.
    """
    started = time.time()
    require_known("engine", engine, get_args(Engine))
    sources = [sources] if isinstance(sources, str | os.PathLike) else sources
    tables, folder = tables or Tables(), RunFolder(Location.of(out))
    wanted, device = Filter.parse(where), _device_here(engine, workers)
    with ExitStack() as stack:
        if device is None and has_cluster():
            stack.enter_context(ray_session())
            has_gpu = resources().gpus > 0
        else:
            has_gpu = (device or local_device()) == "cuda"
        chosen = resolve_recipe(recipe, settings or {}, has_gpu)
        _check_backbone(chosen)
        folder.check_settings(chosen)
        images = stack.enter_context(open_sources(sources, columns=tables.columns))
        if not len(images):
            raise UserError(f"There are no images in {', '.join(map(str, sources))}.")
        if chosen.pretrained and not chosen.init:
            fetch_weights(chosen.backbone)  # so that a failed download is told before the long part
        parent = _in_memory(open_model(chosen.init)) if chosen.init else None
        teacher = _in_memory(open_model(chosen.teacher)) if chosen.teacher else None

        confirm_lock = stack.enter_context(folder.locked())
        folder.check_settings(chosen)  # again, as another run may have ended meanwhile
        cache = PhotoCache(str(folder.location), chosen.image_size, chosen.color_constancy)
        stack.callback(cache.clear)
        cases = usable_cases(images, tables, chosen, cache, wanted)
        splits = choose_splits(cases, chosen, seen_by(parent, teacher))
        folds = [
            Examples.of(images, cases.loc[split.index], split, chosen.collection)
            for split in splits
        ]
        data = fingerprint([fold.fingerprint() for fold in folds])
        if teacher:
            _check_teacher(teacher, folds[0], chosen)
        earlier = [model.spec.fingerprint for model in (parent, teacher) if model]
        folder.claim(chosen, fingerprint(data, *earlier))
        if folder.is_finished:
            say(f"{out} holds this model already.")
            return open_model(folder.location)
        cache.add_masks(folds[0].masks, folds[0].photos)
        if caveat := split_caveat(folds[0]):
            say(caveat)
        if device is None:
            stack.enter_context(ray_session())
        run = _Run(chosen, parent, teacher, folder, cache, device, workers, started)
        model = run.cross_validate(folds) if chosen.folds else run.fit(folds[0])[0]
        confirm_lock()
        model.save(folder.location)
    say(f"Trained in {duration(time.time() - started)}: {out}")
    return open_model(folder.location)


def _device_here(engine: Engine, workers: int | None) -> str | None:
    """The device on which this process will train, or None if Ray's workers will."""
    is_several = (workers or 1) > 1
    if engine == "local":
        if is_several:
            warn(f"--engine local trains with one worker, not {workers}.")
        return local_device()
    if engine == "ray" or is_several or has_cluster():
        return None
    if local_device() != "cuda":
        return "cpu"  # as a Ray worker would, also on a Mac
    return "cuda" if workers or torch.cuda.device_count() == 1 else None


def _check_backbone(recipe: Recipe) -> None:
    """Refuse now what would otherwise fail in a worker, or only after the last epoch."""
    name, config = recipe.backbone, pretrained_config(recipe.backbone)
    if recipe.compact and not config.get("hf_hub_id"):
        raise UserError(f"{name} is not on the model hub, so set compact=false.")
    is_published = name == ALEXNET or config.get("hf_hub_id") or config.get("url")
    if recipe.pretrained and not recipe.init and not is_published:
        raise UserError(f"timm has no published weights for {name}, so set pretrained=false.")


def _check_teacher(teacher: Model, examples: Examples, recipe: Recipe) -> None:
    first, *others = teacher.spec.members
    if others or first.backbone.color_constancy != recipe.color_constancy:
        raise UserError("The teacher must be one network, with this run's color_constancy.")
    if teacher.spec.classes != examples.classes or not examples.classes:
        raise UserError(
            f"The teacher's classes ({', '.join(teacher.spec.classes)}) are not this run's "
            f"({', '.join(examples.classes)}). Train it on the same tables first."
        )


def _in_memory(model: Model) -> Model:
    return Model(model.spec, held={name: model.read(name) for name in model.spec.files()})


def _with_unique_paths(scored: pa.Table, sources: Sequence[str]) -> pa.Table:
    """A path is the key of RESULTS, and two sources may each have a `melanoma/1.jpg`."""
    paths = scored["path"].to_pylist()
    if len(set(paths)) == len(paths):
        return scored
    prefixed = pa.array(f"{source}/{path}" for source, path in zip(sources, paths, strict=True))
    return scored.set_column(scored.column_names.index("path"), "path", prefixed)


def _records(*folds: Outcome) -> dict[str, bytes]:
    histories = [outcome.history for outcome in folds]
    return {CURVES_FILE: curves(*histories), HISTORY_FILE: history_csv(*histories)}


@dataclass(frozen=True)
class _Run:
    recipe: Recipe
    parent: Model | None
    teacher: Model | None
    folder: RunFolder
    cache: PhotoCache
    device: str | None  # None on Ray
    workers: int | None
    started: float

    def fit(self, examples: Examples, fold: int = 1) -> tuple[Model, Outcome]:
        """One model with its card, within this fold's share of the time budget."""
        recipe = self.recipe
        say("Split: " + ", ".join(f"{len(examples.rows(name)):,} {name}" for name in SPLITS) + ".")
        for field in telling_blanks(examples, fit_encoding(examples, recipe)):
            say(
                f"The {field} is missing more often for some diagnoses. dermray fills the blanks "
                "at random, so that the model cannot rely on them."
            )
        if unknown := [name for name in examples.classes if name not in examples.class_malignancy]:
            warn(
                f"It is not known whether these classes are malignant: {', '.join(unknown[:20])}. "
                "The model will give no `malignancy` unless a `malignant` column says yes or no."
            )
        out, checkpoint = self.folder.location, self.folder.checkpoint(fold)
        deadline = self._deadline(fold)
        job = Job(
            recipe, examples, self.cache, self.parent, out, checkpoint, deadline, self.teacher
        )
        outcome = self._execute(job, fold)

        figures = held_out_figures(outcome.test_rows, examples.rows("test"), examples, recipe)
        if figures:
            unseen = outcome.test_rows["split"].to_pylist().count("test")
            views_note = " at one view" if outcome.views == 1 else ""
            say(f"Test, {counted(unseen, 'image')}{views_note}: {figures_line(figures)}")
        card = model_card(outcome, recipe, examples, figures)
        documents = {CARD_FILE: card.encode(), **_records(outcome)}
        return replace(outcome.model, held={**outcome.model.held, **documents}), outcome

    def cross_validate(self, folds: Sequence[Examples]) -> Model:
        """The folds' models as an ensemble. Their test rows become RESULTS beside its folder."""
        results = self.folder.out_of_fold
        models, outcomes = [], []
        for number, fold in enumerate(folds, 1):
            say(f"Fold {number} of {len(folds)}")
            model, outcome = self.fit(fold, number)
            models.append(model)
            outcomes.append(outcome)
        scored = pa.concat_tables(outcome.test_rows for outcome in outcomes)
        rows = np.concatenate([fold.rows("test") for fold in folds])
        scored = _with_unique_paths(scored, folds[0].listing["source"].take(rows).to_pylist())
        figures = held_out_figures(scored, rows, folds[0], self.recipe)
        line = f"Out of fold, {len(rows):,} images: {figures_line(figures)}"
        model = join(models, f"{line}.\n\n{CURVES_LINK}")
        settings = ResultsManifest(
            model=model.spec,
            model_name=str(self.folder.location),
            views=outcomes[0].views,
            precision=outcomes[0].precision,
            out_of_fold=True,
        )
        with write_results(results, settings) as writer:
            writer.add(scored)
        say(f"{line}. Their predictions are in {results}")
        return replace(model, held={**model.held, **_records(*outcomes)})

    def _deadline(self, fold: int) -> float | None:
        """A fold has half of its share at least, however long reading took, and all at most."""
        if not self.recipe.minutes:
            return None
        seconds = 60 * self.recipe.minutes / (self.recipe.folds or 1)
        now = time.time()
        return float(np.clip(self.started + fold * seconds, now + seconds / 2, now + seconds))

    def _execute(self, job: Job, fold: int) -> Outcome:
        log = TensorBoardLog(self.folder.tensorboard(fold))
        with shown_events() as show:

            def report(event: Event) -> None:
                show(event)
                if isinstance(event, Epoch):
                    log.add(event)

            if self.device:
                outcome = fit_in_process(job, self.device, report)
            else:
                from dermray.training.ray_training import fit_on_ray

                outcome = fit_on_ray(job, self.workers, report)
        log.finish(outcome.history)
        return outcome
