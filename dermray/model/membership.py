"""Which images, lesions and patients a model has seen, kept as hashes."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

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
    def of(cls, rows: Iterable[tuple[str, str, str | None, str | None]]) -> "Membership":
        """From each image's split, SHA-256, lesion id and patient id."""
        found: dict[str, list[int]] = {split: [] for split in SPLITS}
        for split, image, lesion, patient in rows:
            # Lesion ids may repeat between patients, so those with a patient are kept apart.
            kind = "patients_lesion" if patient else "lesion"
            found[split] += _hashes(image=image, patient=patient, **{kind: lesion})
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

    def split_of(self, image: str | None, lesion: str | None, patient: str | None) -> str:
        """The most seen split that holds this image, its lesion or its patient."""
        orphan = None if patient else lesion
        keys = np.array(
            _hashes(image=image, lesion=lesion, patient=patient, patients_lesion=orphan), np.uint64
        )
        for split in SPLITS:
            known = self.hashes[split]
            if (known.searchsorted(keys, "right") > known.searchsorted(keys, "left")).any():
                return split
        return UNSEEN
