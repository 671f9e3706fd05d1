"""One worker's whole task: train, fit what the validation split decides, and test the result."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch

from dermray.model.folder import Model
from dermray.model.predictor import Predictor
from dermray.model.runtimes import Runtime, choose_backend
from dermray.model.spec import Member, ModelSpec
from dermray.model.views import FULL_VIEWS, View, standard_views
from dermray.model.weights import pack
from dermray.shards import ShardScorer
from dermray.training.finishing.refitting import Embedded
from dermray.training.finishing.rules import Embeddings, fit_rules
from dermray.training.job import Job, Outcome, Progress, Report
from dermray.training.loop import Loop

_GFLOPS_TO_REPAY_CONVERSION = 5000
_TEST_IMAGES_AT_ONCE = 256


def fit(job: Job, device: torch.device, report: Report) -> Outcome | None:
    """The outcome on the first worker, and None on the others."""
    loop, recipe = Loop(job, device, report), job.recipe
    report(f"Training {recipe.backbone} on {device.type.upper()} at {loop.precision}.")
    loop.run()
    if loop.rank > 0:
        return None
    backbone, weights = pack(loop.network.backbone, loop.backbone_spec, recipe.compact)
    head, turns = loop.network.head(), recipe.rotation != "none"
    views = standard_views(turns, recipe.flips, recipe.min_scale, whole=head.outline is not None)
    spec = ModelSpec(members=(Member(backbone=backbone),), views=views)
    bare = Model(spec, held={backbone.weights_file: weights})

    # From here on the stored weights run as they will for users, so what is fitted holds for them.
    plan, threads = loop.finishing, torch.get_num_threads()
    worth_converting = plan.views * backbone.gflops > _GFLOPS_TO_REPAY_CONVERSION
    backend = choose_backend(bare, "auto" if worth_converting else "torch", device=device.type)
    embedded = _embed(backend.start(bare, backbone, threads), views, loop, report)
    model = fit_rules(bare, head, loop.encoding, embedded, job)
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


def _embed(runtime: Runtime, views: Sequence[View], loop: Loop, report: Report) -> Embeddings:
    plan, examples = loop.finishing, loop.job.examples
    random = np.random.default_rng(loop.job.recipe.seed)
    train = random.permutation(examples.rows("train"))[: plan.train_images]
    rows = random.permutation(examples.rows("validation"))[: plan.validation_images]
    fully_viewed, later_views = rows[: plan.all_view_images], views[1:FULL_VIEWS]
    done, total = 0, len(train) + len(rows) + len(fully_viewed) * len(later_views)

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

    later = infer(fully_viewed, later_views) if len(fully_viewed) else None
    return Embeddings(infer(train, views[:1]), infer(rows, views[:1]), later)
