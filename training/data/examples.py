"""The labelled images of a run, in the form that the loop takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa

from dermray.datasets.groups import lesion_codes
from dermray.images.sources import ImageFile, image_files, mask_files
from dermray.model.membership import Membership, SplitImage
from dermray.model.spec import fingerprint
from dermray.results import METADATA
from dermray.training.data.photos import PhotoFacts
from dermray.vocabulary.diagnoses import is_malignant
from dermray.vocabulary.patient import Patient

UNLABELLED = -1
PHOTO_TYPE_COLUMNS = ("image_type", "photo_type")
SKIN_TONE_COLUMNS = ("skin_tone", "skin_tone_class", "fitzpatrick_skin_type")
_PHOTO_TYPES = {  # the first pattern that fits decides
    "clinical": r"clinical|tbp|\b(?:non|not)[-_ ]?derm",
    "dermoscopic": "derm(?:at)?oscop",
    "other": "^other$",
}


@dataclass(frozen=True)
class Examples:
    """Arrays with one entry for each image."""

    classes: tuple[str, ...]
    tags: tuple[str, ...]
    listing: pa.Table  # with the metadata columns
    photos: list[PhotoFacts]
    copies: list[tuple[str, ...]]  # hashes of each photo's other files
    labels: np.ndarray  # class indices, or UNLABELLED
    malignant: np.ndarray  # 1, 0, or NaN where it is not known
    partial: np.ndarray  # whether only `malignant` is known of the diagnosis
    tag_truth: np.ndarray  # (images, tags)
    tagged: np.ndarray  # whether the image's tags are known
    lesions: np.ndarray  # a number for each lesion, or -1
    groups: np.ndarray  # a number for each set of images that no split may part
    splits: np.ndarray
    # Text, which is empty where it is not known.
    collections: np.ndarray
    photo_types: np.ndarray
    skin_tones: np.ndarray

    @classmethod
    def of(
        cls, images: pa.Table, cases: pd.DataFrame, splits: pd.Series, collection: str | None = None
    ) -> "Examples":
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
            malignant=cases["malignant"].to_numpy(float, na_value=np.nan),
            partial=(cases["partial"] & cases["label"].isna()).to_numpy(bool),
            tag_truth=np.array([[tag in listed for tag in tags] for listed in tag_lists], bool),
            tagged=cases["tags"].notna().to_numpy() & bool(tags),
            lesions=lesion_codes(cases["lesion_id"], cases["patient_id"]),
            groups=cases["group"].to_numpy(),
            splits=splits.to_numpy(str),
            collections=_text(cases, [collection] if collection else []).to_numpy(str),
            photo_types=_photo_types(_text(cases, PHOTO_TYPE_COLUMNS)),
            skin_tones=_text(cases, SKIN_TONE_COLUMNS).to_numpy(str),
        )

    @cached_property
    def files(self) -> list[ImageFile]:
        return image_files(self.listing)

    @cached_property
    def masks(self) -> list[ImageFile | None]:
        return mask_files(self.listing)

    @cached_property
    def has_masks(self) -> bool:
        """Whether there are any to train on."""
        return any(self.masks[row] for row in self.rows("train"))

    @cached_property
    def class_malignancy(self) -> dict[str, bool]:
        """For each class whose images agree on it. Otherwise the vocabulary decides, if it can."""
        known = {}
        for index, name in enumerate(self.classes):
            said = set(self.malignant[(self.labels == index) & ~np.isnan(self.malignant)])
            if (malignant := bool(*said) if len(said) == 1 else is_malignant(name)) is not None:
                known[name] = malignant
        return known

    @cached_property
    def candidates(self) -> np.ndarray:
        """(images, classes): the classes that each image may have. None, if nothing is known."""
        classes = np.array([self.class_malignancy.get(n, np.nan) for n in self.classes], float)
        fits = (classes == self.malignant[:, None]) | np.isnan(classes)
        return (self.labels[:, None] == np.arange(len(classes))) | (fits & self.partial[:, None])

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
            SplitImage(split, digest, lesion, patient, image_id, photo.thumbnail)
            for split, photo, copies, lesion, patient, image_id in rows
            for digest in (photo.sha256, *copies)
        )

    def fingerprint(self) -> str:
        """Changes with anything in the data that training would notice."""
        arrays = (self.labels, self.tag_truth, self.tagged, self.lesions, self.splits)
        described = (self.candidates, self.collections, self.photo_types)
        return fingerprint(
            self.classes,
            self.class_malignancy,
            self.tags,
            [photo.sha256 for photo in self.photos],
            [repr(patient) for patient in self.patients],
            [mask and mask.size for mask in self.masks],
            [array.tolist() for array in (*arrays, *described)],
        )


def _text(cases: pd.DataFrame, columns: Sequence[str]) -> pd.Series:
    """Each case's first value among these columns, which its tables may lack."""
    text = pd.Series(None, cases.index, "str")
    for name in cases.columns.intersection(list(columns)):
        text = text.fillna(cases[name].astype("str"))
    return text.fillna("")


def _photo_types(written: pd.Series) -> np.ndarray:
    matches = [written.str.contains(words, case=False) for words in _PHOTO_TYPES.values()]
    return np.select(matches, list(_PHOTO_TYPES), "")
