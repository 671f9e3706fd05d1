"""One worker's whole task: train, fit what the validation split decides, and test the result."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from dermray.model.folder import Model, sha256
from dermray.model.head import activate, pack_head
from dermray.model.membership import Membership
from dermray.model.novelty import fit_novelty
from dermray.model.predictor import Predictor
from dermray.model.runtimes import choose_backend
from dermray.model.spec import Member, ModelSpec, TagThreshold
from dermray.model.thresholds import fit_frequency_threshold, fit_linear_threshold
from dermray.model.views import FULL_VIEWS, standard_views
from dermray.model.weights import pack, unpack
from dermray.shards import ShardScorer
from dermray.training.calibration import MAX_FITTING_IMAGES, calibrate, fit_stopping
from dermray.training.job import Epoch, Job, Report
from dermray.training.loop import Loop


@dataclass(frozen=True)
class Outcome:
    model: Model  # in memory
    history: list[Epoch]
    test_rows: pa.Table  # the test split as `score` would score it
    precision: str  # of those rows


def fit(job: Job, device: torch.device, report: Report) -> Outcome | None:
    """The outcome on the first worker, and None on the others."""
    loop = Loop(job, device, report)
    report(f"Training {job.recipe.backbone} on {device.type.upper()} at {loop.precision}.")
    loop.run()
    report("Calibrating on the validation split.")
    model = _finish(loop)
    if loop.rank > 0:
        return None
    backend = choose_backend(model, "torch", device=device.type)
    test = job.examples.listing.take(job.examples.rows("test"))
    rows = ShardScorer(Predictor(model, backend), "auto")(test)
    return Outcome(model, loop.history, rows, backend.precision)


def _finish(loop: Loop) -> Model:
    job, network = loop.job, loop.network
    recipe, examples = job.recipe, job.examples
    backbone, weights = pack(network.backbone, loop.backbone_spec, recipe.compact)
    if recipe.compact:  # fit to the rounded weights, which are the ones that users get
        network.backbone.load_state_dict(unpack(backbone, weights).state_dict())

    random, views = np.random.default_rng(recipe.seed), standard_views()
    train, rows = (
        random.permutation(examples.rows(split))[:MAX_FITTING_IMAGES]
        for split in ("train", "validation")
    )
    logits, embeddings = loop.infer(rows, views[:FULL_VIEWS])
    calibration, _ = calibrate(logits, rows, examples, recipe)
    outputs = activate(logits, len(examples.classes), calibration)
    head = pack_head(network.head(), fit_novelty(loop.infer(train, views[:1])[1], embeddings))
    member = Member(
        backbone=backbone, metadata=loop.encoding, calibration=calibration, head_sha256=sha256(head)
    )
    split = _membership(job).pack()
    spec = ModelSpec(
        members=(member,),
        views=views,
        classes=examples.classes,
        tags=examples.tags,
        tag_threshold=_tag_threshold(outputs.mean(axis=1)[:, len(examples.classes) :], rows, job),
        split_sha256=sha256(split),
        photos=recipe.photos,
    )
    spec.stopping = fit_stopping(outputs, examples.labels[rows], spec)
    files = {backbone.weights_file: weights, member.head_file: head, spec.split_file: split}
    return Model(spec, held=files)


def _tag_threshold(confidences: np.ndarray, rows: np.ndarray, job: Job) -> TagThreshold | None:
    examples = job.examples
    if not examples.tags:
        return None
    tagged = examples.tagged[rows]
    if job.recipe.tag_threshold == "paper" and tagged.any():
        return fit_linear_threshold(confidences[tagged], examples.tag_truth[rows][tagged])
    confidences = confidences[tagged] if tagged.any() else confidences
    return fit_frequency_threshold(confidences, examples.tag_frequencies())


def _membership(job: Job) -> Membership:
    """What the parent model was trained on has been seen by this one too."""
    parts = [job.examples.membership()]
    if job.parent and job.parent.spec.split_sha256:
        parts.append(Membership.unpack(job.parent.read(job.parent.spec.split_file)))
    return Membership.union(parts)
