"""Which cases an erasure covers, and the hashes that keep them from coming back."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dermray.errors import UserError


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _ids(cases: pa.Table, column: str) -> list[str | None]:
    return pc.utf8_lower(cases[column]).to_pylist()


@dataclass(frozen=True)
class Erased:
    hashes: frozenset[str] = frozenset()

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        return cls(frozenset(data.decode().split()))

    def pack(self) -> bytes:
        return "\n".join(sorted(self.hashes)).encode()

    def with_images(self, cases: pa.Table) -> Erased:
        return self._plus(_hash("image", digest) for digest in cases["digest"].to_pylist())

    def with_lesions(self, cases: pa.Table) -> Erased:
        pairs = set(zip(_ids(cases, "lesion_id"), _ids(cases, "patient_id"), strict=True))
        # A lesion of nobody's is erased for every patient, so only where no photo says whose it is.
        pairs -= {(lesion, None) for lesion, patient in pairs if patient}
        return self._plus(
            _hash("lesion", lesion, whose)
            for lesion, patient in pairs
            for whose in (patient, ...)  # "...": someone's, for a photo that names no patient
            if lesion
        )

    def with_patients(self, cases: pa.Table) -> Erased:
        return self._plus(_hash("patient", id_) for id_ in _ids(cases, "patient_id") if id_)

    def covers(self, cases: pa.Table) -> np.ndarray:
        """Whether each case is an erased image, or a photo of an erased lesion or patient."""
        if not self.hashes:
            return np.zeros(len(cases), bool)
        digests = cases["digest"].to_pylist()
        rows = zip(digests, _ids(cases, "lesion_id"), _ids(cases, "patient_id"), strict=True)
        return np.fromiter((self._has(*row) for row in rows), bool, len(cases))

    def _has(self, digest: int, lesion: str | None, patient: str | None) -> bool:
        names: list[tuple[object, ...]] = [("image", digest)]
        if patient:
            names.append(("patient", patient))
        if lesion:
            names += [("lesion", lesion, who) for who in ((patient, None) if patient else [...])]
        return any(_hash(*name) in self.hashes for name in names)

    def _plus(self, hashes: Iterable[str]) -> Erased:
        return Erased(self.hashes.union(hashes))


def image_rows(records: pa.Table, name: str) -> np.ndarray:
    """The one case with this path, or else this id."""
    rows = _equal(records["path"], name) or _equal(records["image_id"], name)
    if len(rows) > 1:
        paths = records["path"].take(rows).to_pylist()
        fix = "Name it by its path." if len(set(paths)) > 1 else "Name its lesion or patient."
        raise UserError(
            f"The image {name!r} fits {len(rows)} cases ({', '.join(paths[:3])}). "
            f"{fix} Nothing was removed."
        )
    return _found(rows, "image", name)


def lesion_rows(records: pa.Table, name: str) -> np.ndarray:
    """The photos of a lesion. `PATIENT/LESION` says whose, where patients share lesion ids."""
    rows = _equal(records["lesion_id"], name)
    if not rows:
        both = pc.binary_join_element_wise(records["patient_id"], records["lesion_id"], "/")
        rows = _equal(both, name)
    named = records.take(_found(rows, "lesion", name))
    if len(patients := sorted(set(filter(None, _ids(named, "patient_id"))))) > 1:
        example = named["patient_id"].drop_null()[0].as_py()
        raise UserError(
            f"{len(patients)} patients have a lesion {name!r}. Say whose, as in "
            f"--lesion {example}/{name}. Nothing was removed."
        )
    return _with_unclaimed_photos(records, np.array(rows))


def patient_rows(records: pa.Table, name: str) -> np.ndarray:
    return _with_unclaimed_photos(
        records, _found(_equal(records["patient_id"], name), "patient", name)
    )


def _with_unclaimed_photos(records: pa.Table, rows: np.ndarray) -> np.ndarray:
    """Also the photos of these rows' lesions that name no patient."""
    lesions = pc.utf8_lower(records["lesion_id"])
    same = pc.is_in(lesions, lesions.take(rows).drop_null().combine_chunks())
    return np.union1d(rows, np.flatnonzero(pc.and_(same, records["patient_id"].is_null())))


def _equal(cells: pa.ChunkedArray, name: str) -> list[int]:
    same = pc.equal(pc.utf8_lower(cells), pc.utf8_lower(pa.scalar(name.strip())))
    return np.flatnonzero(same.fill_null(False)).tolist()


def _found(rows: list[int], kind: str, name: str) -> np.ndarray:
    if not rows:
        raise UserError(f"The index holds no {kind} {name!r}. Check the id. Nothing was removed.")
    return np.array(rows)
