"""Several models as one: the mean of their calibrated answers, and their embeddings joined."""

import os
from collections.abc import Sequence

import numpy as np

from dermray.console import say
from dermray.errors import UserError
from dermray.model.folder import CARD_FILE, Model, ModelSource, model_name, open_model
from dermray.model.spec import ModelSpec, StoppingRule, TagThreshold, sha256
from dermray.model.views import View, standard_views
from dermray.storage.locations import Location
from dermray.training.data.splitting import seen_by
from dermray.training.finishing.card import ensemble_card
from dermray.training.run_folder import require_empty


def ensemble(models: Sequence[ModelSource], out: str | os.PathLike[str]) -> Model:
    """Join models that have the same classes and tags into one that every command takes."""
    if len(models) < 2:
        raise UserError("An ensemble needs two models or more.")
    require_empty(folder := Location.of(out))
    opened = [open_model(model) for model in models]
    first = opened[0].spec
    for source, model in zip(models, opened, strict=True):
        for kind in ("classes", "tags"):
            if (own := getattr(model.spec, kind)) != (wanted := getattr(first, kind)):
                raise UserError(
                    f"{model_name(source)} has other {kind} than the first model: "
                    f"{own} against {wanted}."
                )
    joined = join(opened)
    joined.save(folder)
    say(f"Saved an ensemble of {len(joined.spec.members)} networks: {out}")
    return joined


def join(models: Sequence[Model], summary: str = "") -> Model:
    specs = [model.spec for model in models]
    files = {name: model.read(name) for model in models for name in model.spec.files()}
    spec = specs[0].model_copy(
        update={
            "members": tuple(member for spec in specs for member in spec.members),
            "views": _views_known_to_all(specs),
            "tag_threshold": _mean_threshold(specs),
            "stopping": _most_careful_rule(specs),
        }
    )
    if seen := seen_by(*models):
        files[spec.split_file] = seen.pack()
        spec.split_sha256 = sha256(files[spec.split_file])
    summary = summary or "It has no figures of its own until `dermray evaluate` measures them."
    return Model(spec, held=files | {CARD_FILE: ensemble_card(spec, summary, models).encode()})


def _views_known_to_all(specs: Sequence[ModelSpec]) -> tuple[View, ...]:
    """A member that was trained on upright photos must not be shown turned ones."""
    sequences = {spec.views for spec in specs}
    if len(sequences) == 1:
        return sequences.pop()
    return standard_views(
        turns=all(any(view.angle for view in views) for views in sequences),
        flips=all(any(view.flip for view in views) for views in sequences),
        min_scale=max(min(view.scale for view in views) for views in sequences),
        whole=all(spec.sees_whole_photo for spec in specs),
    )


def _mean_threshold(specs: Sequence[ModelSpec]) -> TagThreshold | None:
    functions = [spec.tag_threshold for spec in specs for _ in spec.members if spec.tag_threshold]
    if not functions:
        return None
    return TagThreshold(
        weights=np.mean([function.weights for function in functions], axis=0).tolist(),
        offsets=np.mean([function.offsets for function in functions], axis=0).tolist(),
    )


def _most_careful_rule(specs: Sequence[ModelSpec]) -> StoppingRule | None:
    rules = [spec.stopping for spec in specs if spec.stopping]
    if len(rules) < len(specs):
        return None
    return StoppingRule(
        label_margin=max(rule.label_margin for rule in rules),
        tag_margin=max(rule.tag_margin for rule in rules),
    )
