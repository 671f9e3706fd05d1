"""One worker's whole task: train, fit what the validation split decides, and test the result."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from dermray.model.folder import Model
from dermray.model.head import activate, pack_head
from dermray.model.membership import Membership
from dermray.model.novelty import fit_novelty
from dermray.model.predictor import Predictor, Views
from dermray.model.runtimes import Runtime, choose_backend
from dermray.model.spec import Member, ModelSpec, TagThreshold, sha256
from dermray.model.thresholds import fit_frequency_threshold, fit_linear_threshold
from dermray.model.views import FULL_VIEWS, View, standard_views
from dermray.model.weights import pack
from dermray.shards import ShardScorer
from dermray.training.finishing.calibration import calibrate
from dermray.training.finishing.refitting import Embedded, refit_head
from dermray.training.finishing.stopping import fit_stopping
from dermray.training.job import Epoch, Job, Progress, Report
from dermray.training.loop import Loop

_GFLOPS_TO_REPAY_CONVERSION = 5000
_TEST_IMAGES_AT_ONCE = 128


@dataclass(frozen=True)
class Outcome:
    model: Model  # in memory
    history: list[Epoch]
    halfway: bool  # whether the weights are the mean of the best epoch's and the parent's
    test_rows: pa.Table  # the test split as `score` would score it
    precision: str  # of those rows
    views: Views


def fit(job: Job, device: torch.device, report: Report) -> Outcome | None:
    """The outcome on the first worker, and None on the others."""
    loop, recipe = Loop(job, device, report), job.recipe
    report(f"Training {recipe.backbone} on {device.type.upper()} at {loop.precision}.")
    loop.run()
    if loop.rank > 0:
        return None
    backbone, weights = pack(loop.network.backbone, loop.backbone_spec, recipe.compact)
    views = standard_views(recipe.rotation != "none", recipe.flips, recipe.min_scale)
    spec = ModelSpec(members=(Member(backbone=backbone),), views=views)
    bare = Model(spec, held={backbone.weights_file: weights})

    # From here on the stored weights run as they will for users, so what is fitted holds for them.
    plan, threads = loop.finishing, torch.get_num_threads()
    worth_converting = plan.views * backbone.gflops > _GFLOPS_TO_REPAY_CONVERSION
    backend = choose_backend(bare, "auto" if worth_converting else "torch", device=device.type)
    model = _calibrated(bare, backend.start(bare, backbone, threads), loop, report)
    scorer = ShardScorer(Predictor(model, backend, threads), plan.test_views)
    test = job.examples.listing.take(job.examples.rows("test"))
    rows = [scorer(test.slice(0, 0))]
    for start in range(0, len(test), _TEST_IMAGES_AT_ONCE):
        report(Progress("Testing", start / len(test)))
        rows.append(scorer(test.slice(start, _TEST_IMAGES_AT_ONCE)))
    tested = pa.concat_tables(rows)
    return Outcome(
        model, loop.history, loop.kept_halfway, tested, backend.precision, plan.test_views
    )


def _calibrated(bare: Model, runtime: Runtime, loop: Loop, report: Report) -> Model:
    job, plan, network_head = loop.job, loop.finishing, loop.network.head()
    recipe, examples, views = job.recipe, job.examples, bare.spec.views
    random = np.random.default_rng(recipe.seed)
    train = random.permutation(examples.rows("train"))[: plan.train_images]
    rows = random.permutation(examples.rows("validation"))[: plan.validation_images]
    thorough, later_views = rows[: plan.all_view_images], views[1:FULL_VIEWS]
    done, total = 0, len(train) + len(rows) + len(thorough) * len(later_views)

    def infer(rows: np.ndarray, views: Sequence[View]) -> Embedded:
        nonlocal done
        embeddings, metadata = [], []
        for batch in loop.batches.plain(rows, views, 16 * runtime.capacity):
            futures = [runtime.submit(view) for view in batch.views]
            embeddings += [future.result().embedding for future in futures]
            metadata += list(batch.metadata)
            done += len(futures)
            report(Progress("Calibrating", done / total))
        shape = len(rows), len(views), -1
        return Embedded(rows, np.reshape(embeddings, shape), np.reshape(metadata, shape))

    trained, first = infer(train, views[:1]), infer(rows, views[:1])
    if recipe.refit_head:
        network_head = refit_head(network_head, trained, first, examples, recipe)
    # The first view stands in for those that cannot be afforded.
    logits = first.logits(network_head).repeat(FULL_VIEWS, axis=1)
    if len(thorough):
        logits[: len(thorough), 1:] = infer(thorough, later_views).logits(network_head)
    calibration, _ = calibrate(logits, rows, examples, recipe)
    outputs = activate(logits, len(examples.classes), calibration)
    head = pack_head(network_head, fit_novelty(trained.embeddings[:, 0], first.embeddings[:, 0]))
    member = Member(
        backbone=bare.spec.members[0].backbone,
        metadata=loop.encoding,
        calibration=calibration,
        head_sha256=sha256(head),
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
    spec.stopping = fit_stopping(outputs[: len(thorough)], examples.labels[thorough], spec)
    return Model(spec, held={**bare.held, member.head_file: head, spec.split_file: split})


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
