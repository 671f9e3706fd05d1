"""Which images, lesions and patients a model has seen, kept as hashes."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from dermray.datasets import SPLITS
from dermray.vocabulary.isic_ids import isic_id

UNSEEN = "unseen"


class SplitImage(NamedTuple):
    """An image of a training run, with all that it may be known by later."""

    split: str
    sha256: str
    lesion_id: str | None = None
    patient_id: str | None = None
    image_id: str | None = None


def _hashes(**ids: str | None) -> list[int]:
    digests = (
        hashlib.sha256(f"{kind}:{id_}".encode()).digest() for kind, id_ in ids.items() if id_
    )
    return [int.from_bytes(digest[:8], "little") for digest in digests]


def _spellings(id_: str | None) -> set[str]:
    """`P1` and `p1` are one patient, but some split files hold only the table's spelling."""
    return {id_, id_.lower(), id_.upper(), id_.capitalize()} if id_ else set()


@dataclass(frozen=True)
class Membership:
    hashes: dict[str, np.ndarray]  # by split, sorted

    @classmethod
    def of(cls, images: Iterable[SplitImage]) -> "Membership":
        found: dict[str, list[int]] = {split: [] for split in SPLITS}
        for image in images:
            # Lesion ids may repeat between patients, so those with a patient are kept apart.
            kind = "patients_lesion" if image.patient_id else "lesion"
            ids = {"patient": image.patient_id, kind: image.lesion_id}
            found[image.split] += _hashes(image=image.sha256, isic=isic_id(image.image_id), **ids)
            found[image.split] += _hashes(**{key: id_ and id_.lower() for key, id_ in ids.items()})
        return cls({split: np.unique(np.array(found[split], np.uint64)) for split in SPLITS})

    @classmethod
    def union(cls, parts: Sequence["Membership"]) -> "Membership":
        return cls(
            {name: np.unique(np.concatenate([p.hashes[name] for p in parts])) for name in SPLITS}
        )

    @classmethod
    def unpack(cls, data: bytes) -> "Membership":
        return cls(safetensors.numpy.load(data))

    def pack(self) -> bytes:
        return safetensors.numpy.save(self.hashes)

    def split_of(
        self,
        image: str | None,
        lesion: str | None,
        patient: str | None,
        image_id: str | None = None,
    ) -> str:
        """The most seen split that holds this image, its lesion or its patient."""
        hashes = _hashes(image=image, isic=isic_id(image_id))
        for name in _spellings(lesion):
            hashes += _hashes(lesion=name, patients_lesion=None if patient else name)
        for name in _spellings(patient):
            hashes += _hashes(patient=name)
        keys = np.array(hashes, np.uint64)
        for split in SPLITS:
            known = self.hashes[split]
            if (known.searchsorted(keys, "right") > known.searchsorted(keys, "left")).any():
                return split
        return UNSEEN
