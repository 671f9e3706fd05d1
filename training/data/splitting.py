"""The splits that a recipe asks for."""

from typing import Any

import pandas as pd

from dermray.datasets.splits import fold_splits, split_cases
from dermray.errors import UserError
from dermray.model.folder import Model
from dermray.model.membership import Membership
from dermray.training.recipe import Recipe


def seen_by(*models: Model | None) -> Membership | None:
    """What a run's parent and teacher have seen, which the new model then has seen too."""
    splits = [m.read(m.spec.split_file) for m in models if m and m.spec.split_sha256]
    return Membership.union(list(map(Membership.unpack, splits))) if splits else None


def choose_splits(cases: pd.DataFrame, recipe: Recipe, seen: Membership | None) -> list[pd.Series]:
    """One split of the cases, or one for each fold."""
    if seen:
        cases = cases.assign(parent_split=_as_seen(seen, cases))
    shared: dict[str, Any] = {"validation": recipe.validation, "seed": recipe.seed}
    if recipe.folds:
        splits = fold_splits(cases, recipe.folds, **shared)
    else:
        column, _, value = (recipe.hold_out or "").partition("=")
        hold_out = (column.strip(), value) if column else None
        splits = [split_cases(cases, test=recipe.test, hold_out=hold_out, **shared)]
    for needed in ("train", "validation"):
        if not all((split == needed).any() for split in splits):
            new = " that init or the teacher was not trained on" if seen else ""
            raise UserError(
                f"No image is left for the {needed} split. Add more lesions or patients{new}."
            )
    return splits


def _as_seen(known: Membership, cases: pd.DataFrame) -> list[str]:
    """What a parent has learned from would flatter the model, so must not be drawn to judge it."""
    ids = cases[["sha256", "lesion_id", "patient_id", "image_id"]].astype(object)
    ids["thumbnail"] = [photo.thumbnail for photo in cases["photo"]]
    return [known.split_of(*row) for row in ids.where(ids.notna(), None).itertuples(index=False)]
