"""The labelled images of a run, in the form that the loop takes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa

from dermray.datasets.groups import lesion_codes
from dermray.images.sources import ImageFile, image_files
from dermray.model.membership import Membership, SplitImage
from dermray.model.spec import fingerprint
from dermray.results import METADATA
from dermray.training.data.photos import PhotoFacts
from dermray.vocabulary.patient import Patient

UNLABELLED = -1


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
