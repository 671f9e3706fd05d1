"""The labelled images of a run, in the form that the loop takes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa

from dermray.console import counted, say
from dermray.datasets.cases import Tables, read_cases
from dermray.datasets.groups import group_ids, lesion_codes
from dermray.datasets.splits import drop_copies, drop_rare
from dermray.errors import ImageError, UserError
from dermray.images.sources import ImageFile, image_files
from dermray.model.membership import Membership, SplitImage
from dermray.model.spec import fingerprint
from dermray.results import METADATA
from dermray.training.data.photos import PhotoCache, PhotoFacts
from dermray.training.recipe import Recipe
from dermray.vocabulary.patient import Patient

UNLABELLED = -1
_MAX_LISTED = 20


@dataclass(frozen=True)
class Examples:
    """Arrays with one entry for each image."""

    classes: tuple[str, ...]
    tags: tuple[str, ...]
    listing: pa.Table  # with the metadata columns
    photos: list[PhotoFacts]
    copies: list[tuple[str, ...]]  # hashes of each photo's other files
    labels: np.ndarray  # class indices, or UNLABELLED
    tag_truth: np.ndarray  # (images, tags)
    tagged: np.ndarray  # whether the image's tags are known
    lesions: np.ndarray  # a number for each lesion, or -1
    splits: np.ndarray

    @classmethod
    def of(cls, images: pa.Table, cases: pd.DataFrame, splits: pd.Series) -> "Examples":
        classes = tuple(sorted(cases["label"].dropna().unique()))
        tags = tuple(sorted(cases["tags"].explode().dropna().unique()))
        tag_lists = [
            listed if pd.api.types.is_list_like(listed) else () for listed in cases["tags"]
        ]
        listing = images.take(cases.index.to_numpy())
        for field in METADATA:
            listing = listing.append_column(field, pa.array(cases[field.name]).cast(field.type))
        return cls(
            classes=classes,
            tags=tags,
            listing=listing,
            photos=cases["photo"].tolist(),
            copies=cases["copies"].tolist(),
            labels=pd.Index(classes).get_indexer(cases["label"]),
            tag_truth=np.array([[tag in listed for tag in tags] for listed in tag_lists], bool),
            tagged=cases["tags"].notna().to_numpy() & bool(tags),
            lesions=lesion_codes(cases["lesion_id"], cases["patient_id"]),
            splits=splits.to_numpy(str),
        )

    @cached_property
    def files(self) -> list[ImageFile]:
        return image_files(self.listing)

    @cached_property
    def patients(self) -> list[Patient]:
        return [Patient(**row) for row in self.listing.select(["age", "sex", "site"]).to_pylist()]

    def rows(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.splits == split)

    def class_counts(self, rows: np.ndarray) -> np.ndarray:
        labels = self.labels[rows]
        return np.bincount(labels[labels != UNLABELLED], minlength=len(self.classes))

    def tag_frequencies(self) -> np.ndarray:
        """The share of tagged training images that have each tag, never quite 0 or 1."""
        truth = self.tag_truth[self.tagged & (self.splits == "train")]
        return (truth.sum(axis=0) + 0.5) / (len(truth) + 1)

    def membership(self) -> Membership:
        ids = (self.listing[name].to_pylist() for name in ("lesion_id", "patient_id", "image_id"))
        rows = zip(self.splits, self.photos, self.copies, *ids, strict=True)
        return Membership.of(
            SplitImage(split, digest, lesion, patient, image_id)
            for split, photo, copies, lesion, patient, image_id in rows
            for digest in (photo.sha256, *copies)
        )

    def fingerprint(self) -> str:
        """Changes with anything in the data that training would notice."""
        arrays = (self.labels, self.tag_truth, self.tagged, self.lesions, self.splits)
        return fingerprint(
            self.classes,
            self.tags,
            [photo.sha256 for photo in self.photos],
            [repr(patient) for patient in self.patients],
            [array.tolist() for array in arrays],
        )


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
