"""Which photos, lesions and patients a model has seen, kept as hashes."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from dermray.datasets import SPLITS
from dermray.images.thumbnails import FINE_HASH_WORDS, fine_hashes
from dermray.vocabulary.ids import id_key
from dermray.vocabulary.isic_ids import AUGMENTED_SUFFIX, isic_id

UNSEEN = "unseen"

# Of 256. Copies seldom differ by over 20 bits. Different lesions seldom differ by under 45, but
# smooth round ones in the same place come nearer.
_MAX_BITS = 24
_MAX_BITS_OF_FIRST_WORD = 12  # tried first, as it rules out nearly every photo
_PICTURES = "pictures_"  # the prefix of their arrays in the file


class SplitImage(NamedTuple):
    """An image of a training run, with all that it may be known by later."""

    split: str
    sha256: str
    lesion_id: str | None = None
    patient_id: str | None = None
    image_id: str | None = None
    thumbnail: bytes | None = None


def _hash(kind: str, id_: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{kind}:{id_}".encode()).digest()[:8], "little")


def _hashes(**ids: str | None) -> list[int]:
    return [_hash(kind, id_) for kind, id_ in ids.items() if id_]


def _spellings(id_: str | None) -> set[str]:
    """Older split files hold an id as its table spelled it: in any case, with any zeros."""
    if not id_:
        return set()
    key = id_key(id_)
    padded = {key.zfill(width) for width in range(len(key), 13)} if key.isdecimal() else set()
    return {id_, key, id_.lower(), id_.upper(), id_.capitalize(), *padded}


def _isic_id(image_id: str | None) -> str | None:
    return isic_id(re.sub(AUGMENTED_SUFFIX, "", image_id or ""))


@dataclass(frozen=True)
class Membership:
    hashes: dict[str, np.ndarray]  # by split, sorted
    # By split, (FINE_HASH_WORDS, photos). Older split files have none.
    pictures: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, images: Iterable[SplitImage]) -> "Membership":
        found: dict[str, list[int]] = {split: [] for split in SPLITS}
        pictures: dict[str, list[np.ndarray]] = {split: [] for split in SPLITS}
        for image in images:
            # Lesion ids may repeat between patients, so those with a patient are kept apart.
            kind = "patients_lesion" if image.patient_id else "lesion"
            ids = {"patient": image.patient_id, kind: image.lesion_id}
            found[image.split] += _hashes(image=image.sha256, isic=_isic_id(image.image_id), **ids)
            found[image.split] += _hashes(**{key: id_ and id_key(id_) for key, id_ in ids.items()})
            if image.thumbnail:
                pictures[image.split].append(fine_hashes(image.thumbnail)[:1].T)
        hashes = {split: np.unique(np.array(found[split], np.uint64)) for split in SPLITS}
        return cls(hashes, {split: _distinct(pictures[split]) for split in SPLITS})

    @classmethod
    def union(cls, parts: Sequence["Membership"]) -> "Membership":
        return cls(
            {name: np.unique(np.concatenate([p.hashes[name] for p in parts])) for name in SPLITS},
            {name: _distinct([p.pictures[name] for p in parts if p.pictures]) for name in SPLITS},
        )

    @classmethod
    def unpack(cls, data: bytes) -> "Membership":
        arrays = safetensors.numpy.load(data)
        pictures = {s: arrays.pop(_PICTURES + s) for s in SPLITS if _PICTURES + s in arrays}
        return cls(arrays, pictures)

    def pack(self) -> bytes:
        pictures = {_PICTURES + split: words for split, words in self.pictures.items()}
        return safetensors.numpy.save(self.hashes | pictures)

    def split_of(
        self,
        image: str | None,
        lesion: str | None,
        patient: str | None,
        image_id: str | None = None,
        thumbnail: bytes | None = None,
    ) -> str:
        """The most seen split that holds this image, an uncropped copy, its lesion or patient."""
        hashes = _hashes(image=image, isic=_isic_id(image_id))
        for name in _spellings(lesion):
            hashes += _hashes(lesion=name, patients_lesion=None if patient else name)
        for name in _spellings(patient):
            hashes += _hashes(patient=name)
        keys = np.array(hashes, np.uint64)
        orientations = fine_hashes(thumbnail) if thumbnail and self.pictures else ()
        for split in SPLITS:
            known = self.hashes[split]
            if (known.searchsorted(keys, "right") > known.searchsorted(keys, "left")).any():
                return split
            if any(_has_near(self.pictures[split], words) for words in orientations):
                return split
        return UNSEEN

    def holds_ids(self, splits: Iterable[str], kind: str, ids: Iterable[str]) -> np.ndarray:
        """Whether any of these splits holds each id. Far quicker than `split_of` for many.

        `kind` is `patient`, `lesion`, or `patients_lesion` for a lesion whose patient was known.
        """
        known = set(np.concatenate([self.hashes[split] for split in splits]).tolist())
        found = (any(_hash(kind, name) in known for name in _spellings(id_)) for id_ in ids)
        return np.fromiter(found, bool)


def _distinct(pictures: list[np.ndarray]) -> np.ndarray:
    none = np.empty((FINE_HASH_WORDS, 0), np.uint64)
    return np.ascontiguousarray(np.unique(np.hstack([none, *pictures]), axis=1))


def _has_near(pictures: np.ndarray, words: np.ndarray) -> bool:
    likely = np.flatnonzero(np.bitwise_count(pictures[0] ^ words[0]) <= _MAX_BITS_OF_FIRST_WORD)
    return bool((np.bitwise_count(pictures[:, likely].T ^ words).sum(1) <= _MAX_BITS).any())
