"""All that is fitted on a trained network's embeddings: calibration, limits and rules."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dermray.model.folder import Model
from dermray.model.head import Head, activate, pack_head
from dermray.model.membership import Membership
from dermray.model.metadata import MetadataEncoding
from dermray.model.novelty import Novelty, fit_novelty, with_fair_limit
from dermray.model.spec import Member, ModelSpec, TagThreshold, sha256
from dermray.model.thresholds import fit_frequency_threshold, fit_linear_threshold
from dermray.model.views import FULL_VIEWS
from dermray.training.data.examples import Examples
from dermray.training.data.splitting import seen_by
from dermray.training.finishing.calibration import calibrate
from dermray.training.finishing.photo_types import fit_photo_types
from dermray.training.finishing.refitting import Embedded, refit_head
from dermray.training.finishing.stopping import fit_stopping
from dermray.training.job import Job

_FEWEST_OF_A_KIND = 5  # images; rarer kinds share one centre


class Embeddings(NamedTuple):
    train: Embedded  # the first view
    validation: Embedded  # the first view
    later_views: Embedded | None  # of the first validation rows


def fit_rules(
    bare: Model, head: Head, encoding: MetadataEncoding, embedded: Embeddings, job: Job
) -> Model:
    """The finished model, from one that has only its backbone and views."""
    recipe, examples = job.recipe, job.examples
    train, validation, later_views = embedded
    if recipe.refit_head:
        head = refit_head(head, train, validation, examples, recipe)
    # The first view stands in for those that cannot be afforded.
    logits, rows = validation.logits(head).repeat(FULL_VIEWS, axis=1), validation.rows
    fully_viewed = len(later_views.rows) if later_views else 0
    if later_views:
        logits[:fully_viewed, 1:] = later_views.logits(head)
    calibration, _ = calibrate(logits, rows, examples, recipe)
    outputs = activate(logits, len(examples.classes), calibration)
    types, layer = fit_photo_types(train.embeddings[:, 0], examples.photo_types[train.rows])
    head_file = pack_head(replace(head, photo_type=layer), _novelty(train, validation, examples))
    member = Member(
        backbone=bare.spec.members[0].backbone,
        metadata=encoding,
        calibration=calibration,
        head_sha256=sha256(head_file),
    )
    split = _membership(job).pack()
    spec = ModelSpec(
        members=(member,),
        views=bare.spec.views,
        classes=examples.classes,
        malignant=examples.class_malignancy,
        tags=examples.tags,
        tag_threshold=_tag_threshold(outputs.mean(axis=1)[:, len(examples.classes) :], rows, job),
        photo_types=types,
        split_sha256=sha256(split),
        photos=recipe.photos,
    )
    spec.stopping = fit_stopping(outputs[:fully_viewed], examples.labels[rows[:fully_viewed]], spec)
    return Model(spec, held={**bare.held, member.head_file: head_file, spec.split_file: split})


def _novelty(train: Embedded, validation: Embedded, examples: Examples) -> Novelty:
    """The shape comes from training images, and the limit from images not trained on."""
    labels, types = examples.labels, np.unique(examples.photo_types, return_inverse=True)[1]
    kinds = ((labels + 1) * (types.max() + 1) + types)[train.rows]
    kinds[np.bincount(kinds)[kinds] < _FEWEST_OF_A_KIND] = -1
    novelty = fit_novelty(train.embeddings[:, 0], kinds)
    groupings = labels[validation.rows], types[validation.rows]
    return with_fair_limit(novelty, validation.embeddings[:, 0], *groupings)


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
    own, earlier = job.examples.membership(), seen_by(job.parent, job.teacher)
    return Membership.union([own, earlier]) if earlier else own
