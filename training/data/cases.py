"""Which of a source's images a run can use."""

from collections.abc import Sequence

import pandas as pd
import pyarrow as pa

from dermray.console import counted, say
from dermray.datasets.cases import Tables, join_tables
from dermray.datasets.groups import group_ids
from dermray.datasets.splits import drop_copies, drop_rare, link_copies
from dermray.errors import ImageError, UserError
from dermray.images.sources import image_files
from dermray.results.filters import Filter
from dermray.results.selection import filter_cells
from dermray.training.data.examples import PHOTO_TYPE_COLUMNS, SKIN_TONE_COLUMNS
from dermray.training.data.photos import PhotoCache
from dermray.training.recipe import Recipe
from dermray.vocabulary.diagnoses import map_to_classes

_MAX_LISTED = 20


def usable_cases(
    images: pa.Table, tables: Tables, recipe: Recipe, cache: PhotoCache, where: Filter | None = None
) -> pd.DataFrame:
    """The labelled, readable, distinct images. The index is their row in `images`."""
    held_out = recipe.hold_out and recipe.hold_out.partition("=")[0].strip()
    extra = [column for column in (held_out, recipe.collection) if column]
    extra += where.columns if where else []
    optional = [*PHOTO_TYPE_COLUMNS, *SKIN_TONE_COLUMNS]
    cases = join_tables(images, tables, True, extra, optional)[0].reset_index(drop=True)
    cases = cases.assign(path=images["path"].to_pandas(), image_id=images["image_id"].to_pandas())
    cases["group"] = group_ids(cases)  # first, as an unlabelled image may link two others
    cases = _matching(cases, where) if where else cases
    chosen = len(cases)
    cases = _in_classes(cases, recipe.classes) if recipe.classes else cases.assign(partial=False)
    cases = cases[cases["label"].notna() | cases["tags"].notna() | cases["partial"]]
    if cases.empty:
        raise UserError(
            "No image has a label. Give --labels or --tags, or a folder for each class."
        )
    if len(cases) < chosen:
        say(f"Leaving out {counted(chosen - len(cases), 'image')} without a label.")

    cases["photo"] = pd.Series(
        cache.survey(image_files(images.take(cases.index.to_numpy()))), cases.index
    )
    unreadable = cases["photo"].map(lambda outcome: isinstance(outcome, ImageError))
    if unreadable.any():
        say(f"Leaving out {counted(unreadable.sum(), 'file')} that could not be read:")
        for row in cases[unreadable].head(_MAX_LISTED).itertuples():
            say(f"  {row.path}: {row.photo}")
    cases = cases[~unreadable]
    cases["sha256"] = [photo.sha256 for photo in cases["photo"]]

    cases = link_copies(cases, [photo.thumbnail for photo in cases["photo"]])
    cases = drop_rare(drop_copies(cases), recipe.min_class_images, recipe.min_tag_images)
    classes = cases["label"].dropna().unique()
    if len(classes) == 1:
        raise UserError(
            f"Every labelled image is {classes[0]!r}. Training needs two classes or more."
        )
    if not len(classes) and not cases["tags"].explode().notna().any():
        raise UserError(
            "No class or tag is left. Lower min_class_images or min_tag_images with --set."
        )
    return cases


def _matching(cases: pd.DataFrame, where: Filter) -> pd.DataFrame:
    passes = where.matches(filter_cells(where, cases))
    if not passes.any():
        raise UserError(f"No image has {where}.")
    say(f"Taking the {passes.sum():,} of {counted(len(cases), 'image')} with {where}.")
    return cases[passes]


def _in_classes(cases: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
    """A diagnosis that fits no class still says whether the lesion is malignant."""
    labels = map_to_classes(cases["label"], classes)
    if absent := [name for name in classes if name not in set(labels)]:
        raise UserError(f"No image is labelled {', '.join(absent)}. Take that out of `classes`.")
    partial = labels.isna() & cases["malignant"].notna()
    if count := int(partial.sum()):
        names = ", ".join(cases["label"][partial].dropna().unique()[:_MAX_LISTED])
        say(f"Learning only benign or malignant from {counted(count, 'image')}: {names}")
    return cases.assign(label=labels, partial=partial)
