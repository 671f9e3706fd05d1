"""Which of a source's images a run can use."""

import pandas as pd
import pyarrow as pa

from dermray.console import counted, say
from dermray.datasets.cases import Tables, read_cases
from dermray.datasets.groups import group_ids
from dermray.datasets.splits import drop_copies, drop_rare
from dermray.errors import ImageError, UserError
from dermray.images.sources import image_files
from dermray.training.data.photos import PhotoCache
from dermray.training.recipe import Recipe

_MAX_LISTED = 20


def usable_cases(
    images: pa.Table, tables: Tables, recipe: Recipe, cache: PhotoCache
) -> pd.DataFrame:
    """The labelled, readable, distinct images. The index is their row in `images`."""
    extra = [recipe.hold_out.partition("=")[0].strip()] if recipe.hold_out else []
    cases = read_cases(images, tables, folder_labels=True, extra=extra).reset_index(drop=True)
    cases = cases.assign(path=images["path"].to_pandas(), image_id=images["image_id"].to_pandas())
    cases["group"] = group_ids(cases)  # first, as an unlabelled image may link two others
    cases = cases[cases["label"].notna() | cases["tags"].notna()]
    if cases.empty:
        raise UserError(
            "No image has a label. Give --labels or --tags, or a folder for each class."
        )
    if len(cases) < len(images):
        say(f"Leaving out {counted(len(images) - len(cases), 'image')} without a label.")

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
