"""Which images, lesions and patients a model has seen, kept as hashes."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy

from dermray.data.isic_ids import isic_id

SPLITS = ("train", "validation", "test")  # from the most seen to the least
UNSEEN = "unseen"


def _hashes(**ids: str | None) -> list[int]:
    digests = (
        hashlib.sha256(f"{kind}:{id_}".encode()).digest() for kind, id_ in ids.items() if id_
    )
    return [int.from_bytes(digest[:8], "little") for digest in digests]


@dataclass(frozen=True)
class Membership:
    hashes: dict[str, np.ndarray]  # by split, sorted

    @classmethod
    def of(cls, rows: Iterable[Sequence[Any]]) -> "Membership":
        """From each image's split, SHA-256, lesion id, patient id and, if given, image id."""
        found: dict[str, list[int]] = {split: [] for split in SPLITS}
        for split, image, lesion, patient, *names in rows:
            # Lesion ids may repeat between patients, so those with a patient are kept apart.
            kind = "patients_lesion" if patient else "lesion"
            found[split] += _hashes(image=image, patient=patient, **{kind: lesion})
            found[split] += _hashes(isic=isic_id(names[0]) if names else None)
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
        orphan = None if patient else lesion
        ids = {"image": image, "isic": isic_id(image_id), "lesion": lesion, "patient": patient}
        keys = np.array(_hashes(**ids, patients_lesion=orphan), np.uint64)
        for split in SPLITS:
            known = self.hashes[split]
            if (known.searchsorted(keys, "right") > known.searchsorted(keys, "left")).any():
                return split
        return UNSEEN
