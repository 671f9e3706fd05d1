"""Which images an erasure covers, and the hashes that keep them from coming back.

The functions here take a table of `IMAGES`, whether it describes a RESULTS, an index, or several.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dermray.errors import UserError
from dermray.results.details import as_mask, is_among
from dermray.storage.locations import Location
from dermray.storage.store import StoreManifest, checksum
from dermray.vocabulary.ids import id_key, id_keys

IMAGES = pa.schema(
    {
        "path": pa.string(),
        "image_id": pa.string(),
        "digest": pa.int64(),  # null for a file that could not be read
        "lesion_id": pa.string(),
        "patient_id": pa.string(),
        "size": pa.int64(),  # from here on, null in an index
        "version": pa.string(),
        "changed_at": pa.int64(),
    }
)
Names = str | Sequence[str]

_HASH = re.compile(rb"[0-9a-f]{24}")
_IDS_AS_WRITTEN = "ids-as-written"  # marks the hashes of version 1, which kept a number's zeros
_LONGEST_NUMBER = 20


class Request(NamedTuple):
    """One thing that the user asked to erase."""

    kind: str  # "image", "lesion" or "patient"
    name: str


def requests(images: Names, lesions: Names, patients: Names) -> list[Request]:
    asked = [
        Request(kind, str(name))
        for kind, names in [("image", images), ("lesion", lesions), ("patient", patients)]
        for name in ([names] if isinstance(names, str) else names)
    ]
    if not asked:
        raise UserError("Say what to remove: --image, --lesion or --patient.")
    return asked


@dataclass(frozen=True)
class Erased:
    """Hashes of images, files, lesions and patients.

    An entry `REQUEST:HASH` says which request erased that. So the same request can be made of
    another folder later, though the rows that showed whose photos they were are gone.
    """

    hashes: frozenset[str] = frozenset()

    @classmethod
    def read(cls, folder: Location, manifest: StoreManifest) -> "Erased":
        if not (name := manifest.erased_file):
            return cls()
        data = (folder / name).read_bytes() if (folder / name).entry() else b""
        recorded = manifest.checksums.get(name)
        if recorded == checksum(data):
            return cls(frozenset(data.decode().split()))
        if not recorded and data.split() and all(map(_HASH.fullmatch, data.split())):
            return cls(frozenset([*data.decode().split(), _IDS_AS_WRITTEN]))
        raise UserError(
            f"{folder / name} is missing or damaged, so erased photos could come back. Copy it "
            "again. If it is lost, start a new folder and repeat each `dermray erase` there."
        )

    def pack(self) -> bytes:
        return "\n".join(sorted(self.hashes)).encode()

    def __or__(self, other: "Erased") -> "Erased":
        return Erased(self.hashes | other.hashes)

    def __bool__(self) -> bool:
        return bool(self.hashes)

    def covers(self, images: pa.Table) -> np.ndarray:
        """Whether each row is an erased image, or a photo of an erased lesion or patient."""
        if not self:
            return np.zeros(len(images), bool)
        is_erased_owner = cache(self._has_owner)
        rows = zip(*_lists(images, "digest", "lesion_id", "patient_id"), strict=True)
        found = np.array(
            [
                _hash("image", digest) in self.hashes or is_erased_owner(*ids)
                for digest, *ids in rows
            ],
            bool,
        )
        # One copy's patient is every copy's.
        found |= is_among(images["digest"], images["digest"].filter(found))
        if "version" in images.column_names:
            unread = as_mask(images["digest"].is_null())
            found[unread] |= self.covers_files(images.filter(unread))
        return found

    def covers_files(self, listing: pa.Table) -> np.ndarray:
        """Whether each file held an erased image and has not changed, so need not be read."""
        if not self:
            return np.zeros(len(listing), bool)
        return np.array([file in self.hashes for file in _file_hashes(listing)], bool)

    def with_images(self, images: pa.Table) -> "Erased":
        hashes = [_hash("image", digest) for digest in images["digest"].drop_null().to_pylist()]
        if "version" in images.column_names:
            hashes += _file_hashes(images.filter(images["version"].is_valid()))
        return Erased(self.hashes.union(hashes))

    def answer(self, asked: Sequence[Request], images: pa.Table) -> "Erased":
        """What these requests erase among `images`, with what they erased here before."""
        hashes: set[str] = set()
        for request in asked:
            tag = _hash("request", request.kind, id_key(request.name)) + ":"
            found = {entry.removeprefix(tag) for entry in self.hashes if entry.startswith(tag)}
            found |= _hashes_for(request, images.take(_FINDERS[request.kind](images, request.name)))
            if request.kind == "patient" and self._has_owner(None, request.name):
                found.add(_hash("patient", id_key(request.name)))
            if not found:
                raise UserError(
                    f"There is no {request.kind} {request.name!r} to erase. Check the id. "
                    "Nothing was removed."
                )
            hashes |= found | {tag + entry for entry in found}
        return Erased(frozenset(hashes))

    def with_later_photos(self, images: pa.Table) -> "Erased":
        """Also these covered images, which the request that erased their patient will now find."""
        is_new = [_hash("image", d) not in self.hashes for d in images["digest"].to_pylist()]
        images = images.filter(pa.array(is_new, pa.bool_()))
        patients = images["patient_id"].unique().drop_null().to_pylist()
        asked = [Request("patient", name) for name in patients if self._has_owner(None, name)]
        return self.with_images(images) | self.answer(asked, images)

    def _has_owner(self, lesion: str | None, patient: str | None) -> bool:
        patients = self._spellings(patient)
        if any(_hash("patient", name) in self.hashes for name in patients):
            return True
        return any(
            not patient or any(_hash("lesion", name, p) in self.hashes for p in [*patients, None])
            for name in self._spellings(lesion)
            if _hash("lesion", name, ...) in self.hashes  # as every erased lesion is
        )

    def _spellings(self, id_: str | None) -> set[str]:
        if not id_:
            return set()
        key = id_key(id_)
        if _IDS_AS_WRITTEN not in self.hashes:
            return {key}
        widths = range(len(key), _LONGEST_NUMBER) if key.isdigit() else ()
        return {key, id_.lower(), *map(key.zfill, widths)}


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _lists(table: pa.Table, *columns: str) -> Iterable[list]:
    return (table[name].to_pylist() for name in columns)


def _file_hashes(files: pa.Table) -> Iterable[str]:
    rows = zip(*_lists(files, "path", "size", "version", "changed_at"), strict=True)
    return (_hash("file", *row) for row in rows)


def _keys(ids: pa.ChunkedArray) -> pa.Array:
    return pa.array(id_keys(ids.to_pandas()), from_pandas=True).cast(pa.string())


def _hashes_for(request: Request, photos: pa.Table) -> set[str]:
    hashes = set(Erased().with_images(photos).hashes)
    if request.kind == "image":
        return hashes
    lesions, patients = (_keys(photos[name]).to_pylist() for name in ("lesion_id", "patient_id"))
    pairs = set(zip(lesions, patients, strict=True))
    # A lesion of nobody's is erased for every patient, so only where no photo says whose it is.
    pairs -= {(lesion, None) for lesion, patient in pairs if patient}
    for lesion, patient in pairs:
        if lesion:  # "...": someone's, for a photo that names no patient
            hashes |= {_hash("lesion", lesion, whose) for whose in (patient, ...)}
        if patient and request.kind == "patient":
            hashes.add(_hash("patient", patient))
    return hashes


def _image_rows(images: pa.Table, name: str) -> np.ndarray:
    """The one image with this path, or else this id."""
    typed = pc.utf8_lower(pa.scalar(name.strip()))
    for column in ("path", "image_id"):
        if len(rows := np.flatnonzero(as_mask(pc.equal(pc.utf8_lower(images[column]), typed)))):
            break
    else:
        rows = np.flatnonzero(_is(images["image_id"], name))
    named = images.take(rows)
    if (count := pc.count_distinct(named["digest"]).as_py()) > 1:
        paths = named["path"].unique().to_pylist()
        fix = "Name it by its path." if len(paths) > 1 else "Name its lesion or patient."
        raise UserError(
            f"The image {name!r} fits {count} cases ({', '.join(paths[:3])}). "
            f"{fix} Nothing was removed."
        )
    return rows


def _lesion_rows(images: pa.Table, name: str) -> np.ndarray:
    """The photos of a lesion. `PATIENT/LESION` says whose, where patients share lesion ids."""
    is_named = _is(images["lesion_id"], name)
    if not is_named.any() and "/" in name:
        for slash in re.finditer("/", name):  # either id may have one of its own
            patient, lesion = name[: slash.start()], name[slash.end() :]
            is_named |= _is(images["patient_id"], patient) & _is(images["lesion_id"], lesion)
    patients = images["patient_id"].filter(is_named).drop_null()
    if (count := pc.count_distinct(_keys(patients)).as_py()) > 1:
        raise UserError(
            f"{count} patients have a lesion {name!r}. Say whose, as in "
            f"--lesion {patients[0].as_py()}/{name}. Nothing was removed."
        )
    return _with_unclaimed_photos(images, is_named)


def _patient_rows(images: pa.Table, name: str) -> np.ndarray:
    return _with_unclaimed_photos(images, _is(images["patient_id"], name))


def _with_unclaimed_photos(images: pa.Table, is_named: np.ndarray) -> np.ndarray:
    """Also the photos of these rows' lesions that name no patient."""
    lesions = _keys(images["lesion_id"])
    is_unclaimed = as_mask(images["patient_id"].is_null())
    return np.flatnonzero(is_named | (is_among(lesions, lesions.filter(is_named)) & is_unclaimed))


def _is(ids: pa.ChunkedArray, name: str) -> np.ndarray:
    return as_mask(pc.equal(_keys(ids), id_key(name)))


_FINDERS: dict[str, Callable[[pa.Table, str], np.ndarray]] = {
    "image": _image_rows,
    "lesion": _lesion_rows,
    "patient": _patient_rows,
}
