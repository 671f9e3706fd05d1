"""`erase`: take a patient, a lesion or an image out of every RESULTS and INDEX, for good."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc

from dermray.console import counted, say
from dermray.errors import UserError
from dermray.model.membership import Membership
from dermray.pipelines.scoring.provenance import file_in
from dermray.results import ResultsManifest, ResultsWriter, open_results
from dermray.results.erasure import IMAGES, Erased, Names, requests
from dermray.storage.locations import Location
from dermray.storage.store import Writer, read_manifest, stored_format

Folder = str | os.PathLike[str] | Location

_LEARNT_FROM = ["train", "validation"]


@dataclass(frozen=True)
class ErasureSummary:
    """What was removed, and what dermray did not write and so leaves for its user to delete."""

    removed: dict[str, int]  # by folder: rows of a RESULTS, or cases of an index
    source_files: list[str]  # in full where RESULTS recorded the source, else relative to it
    models: list[str]  # those that were trained on the erased images


@dataclass(frozen=True)
class _Removal:
    count: int
    files: dict[str, str | None]  # each path, with its source if that is known
    model: str
    fingerprint: str
    has_learnt: bool  # whether that model is known to have been trained on them


class _Store(Protocol):
    erased: Erased
    images: pa.Table

    def erase(self, erasure: Erased) -> _Removal: ...


def erase(
    folders: Folder | Sequence[Folder],
    *,
    images: Names = (),
    lesions: Names = (),
    patients: Names = (),
) -> ErasureSummary:
    """Remove rows, thumbnails, heat maps and cases, and keep later runs from taking them back.

    It needs no model and no source. What one folder knows of a photo's patient counts in all, so
    give them together. After an interruption, call it again.
    """
    asked = requests(images, lesions, patients)
    given = [folders] if isinstance(folders, str | os.PathLike | Location) else folders
    if not (locations := list(dict.fromkeys(map(Location.of, given)))):
        raise UserError("Name the RESULTS and INDEX folders to erase from.")
    with ExitStack() as stack:
        stores = {str(folder): _open(folder, stack) for folder in locations}
        known = pa.concat_tables(store.images for store in stores.values())
        earlier = Erased(frozenset().union(*(store.erased.hashes for store in stores.values())))
        erasure = earlier.answer(asked, known)
        erasure = erasure.with_images(known.filter(erasure.covers(known)))
        removals = {folder: store.erase(erasure) for folder, store in stores.items()}
    for folder, removal in removals.items():
        say(f"Erased {counted(removal.count, 'image')} from {folder}.")
    files = {(path, source) for r in removals.values() for path, source in r.files.items()}
    trained = {removal.fingerprint for removal in removals.values() if removal.has_learnt}
    placed = {path for path, source in files if source}
    return ErasureSummary(
        removed={folder: removal.count for folder, removal in removals.items()},
        source_files=sorted(
            file_in(source, path) for path, source in files if source or path not in placed
        ),
        models=sorted(
            {r.model or r.fingerprint for r in removals.values() if r.fingerprint in trained}
        ),
    )


def _open(folder: Location, stack: ExitStack) -> _Store:
    if stored_format(folder) == "dermray-index":
        return _Index(folder, stack)
    # Before the lock, which would make a folder out of a typing slip.
    if not read_manifest(folder, ResultsManifest):
        raise UserError(f"{folder} holds no results and no index. Nothing was removed.")
    return _Results(folder, stack)


class _Results:
    def __init__(self, folder: Location, stack: ExitStack) -> None:
        store = stack.enter_context(Writer(folder, ResultsManifest))
        self._writer = ResultsWriter(store, open_results(folder).manifest)
        self.erased = self._writer.erased
        self.images = self._writer.images().select(IMAGES.names)

    def erase(self, erasure: Erased) -> _Removal:
        manifest = self._writer.results.manifest
        gone = self._writer.erase(erasure)
        sources = dict(enumerate(manifest.sources))
        files = {row["path"]: sources.get(row["source_number"] or 0) for row in gone.to_pylist()}
        # Out of fold, each image trained the models of the other folds.
        learnt = gone if manifest.out_of_fold else gone.filter(pc.field("split").isin(_LEARNT_FROM))
        return _Removal(
            len(files), files, manifest.model_name, manifest.model.fingerprint, len(learnt) > 0
        )


class _Index:
    def __init__(self, folder: Location, stack: ExitStack) -> None:
        from dermray.retrieval.draft import drafting  # FAISS is not needed for RESULTS

        self._folder, self._draft = folder, stack.enter_context(drafting(folder))
        self.erased, self.images = self._draft.erased, self._draft.images()

    def erase(self, erasure: Erased) -> _Removal:
        gone = self._draft.erase(erasure)
        manifest = self._draft.commit()
        copy = manifest.own_model(self._folder)
        learnt = False
        if len(gone) and copy.spec.split_sha256:
            seen = Membership.unpack(copy.read(copy.spec.split_file))
            learnt = any(
                seen.split_of(None, row["lesion_id"], row["patient_id"], row["image_id"])
                in _LEARNT_FROM
                for row in gone.to_pylist()
            )
        files = dict.fromkeys(gone["path"].to_pylist())
        return _Removal(len(gone), files, str(copy.folder), copy.spec.fingerprint, learnt)
