"""An open INDEX, and the search for similar cases."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dermray.errors import UserError
from dermray.model.folder import Model
from dermray.model.novelty import unit_length
from dermray.model.spec import ModelSpec
from dermray.results.comparisons import distinct_values
from dermray.results.details import digests
from dermray.results.filters import Filter, Where
from dermray.retrieval.compressed import Codes
from dermray.retrieval.manifest import IndexManifest, Metric, read_index_manifest
from dermray.retrieval.nearest import Nearest
from dermray.retrieval.neighbors import MAX_K, BalancedVoting, Neighbor, Vote
from dermray.retrieval.segments import FACTS, OpenSegment, all_records, damaged
from dermray.retrieval.vectors import Vectors
from dermray.storage.locations import Location
from dermray.vocabulary.ids import id_key

Ids = Sequence[str | None] | None  # one for each query

_RECORDED = [field.name for field in fields(Neighbor)[1:]]
_CHOICES = ("label", "confirmation", "tags", "sex", "site", "source", "split")
_AGE_BANDS = ("0-29", "30-49", "50-69", "70+")
_CANDIDATES_AT_ONCE = 1 << 16
_SEGMENTS_AT_ONCE = 4


class _Identity(NamedTuple):
    """Whose a query or a case is."""

    digest: int | None
    lesion: str | None
    patient: str | None


class Index:
    """One commit of an index. It answers any number of threads, whatever a writer does next."""

    def __init__(
        self, folder: Location, manifest: IndexManifest, earlier: Index | None = None
    ) -> None:
        self.folder, self.manifest = folder, manifest
        width, compression = manifest.model.embedding_width, manifest.compression
        mapped = {segment.entry: segment for segment in earlier._segments} if earlier else {}
        self._segments: list[OpenSegment] = [
            mapped.get(entry) or OpenSegment(folder, entry, width, manifest.checksums)
            for entry in manifest.segments
        ]
        with ThreadPoolExecutor(_SEGMENTS_AT_ONCE) as pool:  # each is read once, for its checksum
            list(pool.map(OpenSegment.load, self._segments))
        self.records = all_records(self._segments)
        self._shown = [segment.records.select(_RECORDED).columns for segment in self._segments]
        codes = None
        if compression and earlier and earlier.manifest.compression == compression:
            codes = earlier._nearest.codes
        elif compression:
            codes = Codes.read(folder / compression.file, manifest.checksums.get(compression.file))
        self._nearest: Nearest = Nearest(
            Vectors([segment.vectors for segment in self._segments], width),
            self.records["key"].to_numpy(),
            codes,
            compression.tuning if compression else None,
        )
        # Bound to the parts and not to `self`, so that dropping an Index unmaps it at once.
        nearest, records = self._nearest, self.records.select(FACTS.names)
        self._subset = lru_cache(16)(lambda where: nearest.subset(where.matches(records)))

    def __len__(self) -> int:
        return len(self.records)

    @property
    def version(self) -> str:
        """Names this commit."""
        return self.manifest.commit

    @property
    def metric(self) -> Metric:
        return self.manifest.metric

    @property
    def recall(self) -> float:
        """The share of the true ten nearest that a search was measured to find; 1 if exact."""
        return self.manifest.compression.tuning.recall if self.manifest.compression else 1.0

    @property
    def model(self) -> Model:
        """The index's own copy of the model, to embed queries with."""
        return self.manifest.own_model(self.folder)

    @cached_property
    def choices(self) -> dict[str, list[str]]:
        """The recorded values that `where` can ask for, by column. Any other ages will do too."""
        found = {name: distinct_values(self.records[name]) for name in _CHOICES}
        found["age"] = list(_AGE_BANDS) if self.records["age"].null_count < len(self) else []
        return {name: values for name, values in found.items() if values}

    @cached_property
    def label_counts(self) -> dict[str, int]:
        """How many cases have each recorded diagnosis."""
        tally = pc.value_counts(self.records["label"].drop_null()).to_pylist()
        return {entry["values"]: entry["counts"] for entry in tally}

    def require_model(self, spec: ModelSpec, what: str = "the queries") -> None:
        """Refuse a model whose embeddings do not compare with the index's."""
        self.manifest.require_model(spec, self.folder, what)

    def latest(self) -> Index:
        """This index if it is still current, which costs one small read, or else the newer one."""
        return _open(self.folder, self)

    def search(
        self,
        embeddings: Any,
        k: int = 5,
        *,
        where: Where = None,
        lesion_ids: Ids = None,
        patient_ids: Ids = None,
        sha256s: Ids = None,
        distinct: bool = True,
    ) -> list[list[Neighbor]]:
        """Each query's `k` nearest cases, nearest first. Fewer only if fewer qualify.

        Args:
            embeddings: (queries, width), from the index's model.
            where: such as `"site=face"`, `["age=40-60", "tag=scale"]` or `{"label": "mel"}`.
            lesion_ids, patient_ids: each query's own, whose cases are left out.
            sha256s: of each query's file. If the index holds that very image, it is left out
                with its lesion and its patient.
            distinct: give only the nearest photo of each lesion.
        """
        if not isinstance(k, int | np.integer) or not 1 <= k <= MAX_K:
            raise UserError(f"k must be a whole number from 1 to {MAX_K:,}, not {k!r}.")
        queries = as_stored(embeddings, self.manifest)
        owners = self._owners(len(queries), sha256s, lesion_ids, patient_ids)
        subset = self._subset(wanted) if (wanted := Filter.parse(where)) else None
        available = subset.size if subset else len(self)
        answers: list[list[Neighbor]] = [[] for _ in queries]
        waiting, count = list(range(len(queries))), k + k // 2 + 2
        while waiting and available:
            remaining = iter(waiting)
            while batch := list(islice(remaining, max(1, _CANDIDATES_AT_ONCE // count))):
                found = self._nearest.search(queries[batch], count, subset)
                for query, distances, positions in zip(batch, *found, strict=True):
                    answers[query] = self._choose(distances, positions, k, owners[query], distinct)
            waiting = [query for query in waiting if len(answers[query]) < k and count < available]
            count *= 4
        return answers

    def vote(self, neighbors: Sequence[Neighbor]) -> Vote | None:
        """The neighbours' diagnosis, for equally likely classes. None if none has a label."""
        return self._voting.vote(neighbors)

    def thumbnail(self, neighbor: Neighbor) -> bytes | None:
        """The case's picture as JPEG, or None if the case has left the index."""
        if (place := self._find(neighbor.digest)) is None:
            return None
        try:
            return self._segments[place[0]].thumbnail(place[1]) or None
        except FileNotFoundError:  # only in S3, where thumbnails are fetched one by one
            return None if (newer := self.latest()) is self else newer.thumbnail(neighbor)

    @cached_property
    def _voting(self) -> BalancedVoting:
        return BalancedVoting(self.label_counts)

    def _find(self, digest: int) -> tuple[int, int] | None:
        """The segment and row of an image."""
        for number, segment in enumerate(self._segments):
            if (same := segment.digests == digest).any():
                return number, int(same.argmax())
        return None

    def _case(self, segment: int, row: int, distance: float) -> Neighbor:
        return Neighbor(distance, *[column[row].as_py() for column in self._shown[segment]])

    def _owners(self, count: int, *ids: Ids) -> list[list[_Identity]]:
        """Whose each query is: as its caller says, and as the index knows."""
        for given in ids:
            if given is not None and (isinstance(given, str) or len(given) != count):
                raise UserError(f"Give a list with an id, or None, for each of {count} queries.")
        owners = []
        columns = ([None] * count if given is None else given for given in ids)
        for sha256, lesion, patient in zip(*columns, strict=True):
            digest = digests(pa.array([sha256]))[0].as_py() if isinstance(sha256, str) else None
            owners.append([_Identity(digest, _id(lesion), _id(patient))])
            if digest is not None and (place := self._find(digest)):
                owners[-1].append(_identity(self._case(*place, 0)))
        return owners

    def _choose(
        self,
        distances: np.ndarray,
        positions: np.ndarray,
        k: int,
        own: list[_Identity],
        distinct: bool,
    ) -> list[Neighbor]:
        distances = distances / 2 if self.metric == "cosine" else np.sqrt(distances)
        places = self._nearest.vectors.locate(positions)
        chosen: list[Neighbor] = []
        patients_of: dict[str, set[str | None]] = {}  # of each lesion id chosen so far
        for distance, place in zip(distances.tolist(), places, strict=True):
            case = _identity(neighbor := self._case(*place, distance))
            if any(_is_related(case, query) for query in own):
                continue
            if distinct and case.lesion:
                # Two patients' "lesion 1" are two lesions, but an unknown patient may be either.
                seen = patients_of.setdefault(case.lesion, set())
                if seen and (case.patient is None or {None, case.patient} & seen):
                    continue
                seen.add(case.patient)
            chosen.append(neighbor)
            if len(chosen) == k:
                break
        return chosen


IndexSource = str | os.PathLike[str] | Location | Index


def open_index(source: IndexSource) -> Index:
    """Open the last commit of an index. From S3 this fetches its vectors and records."""
    return source if isinstance(source, Index) else _open(Location.of(source), None)


def as_stored(embeddings: Any, manifest: IndexManifest) -> np.ndarray:
    """Embeddings as the vectors between which Euclidean distance ranks as the metric does."""
    vectors, width = np.asarray(embeddings, np.float32), manifest.model.embedding_width
    if vectors.shape == (0,):
        return vectors.reshape(0, width)
    if vectors.ndim != 2 or vectors.shape[1] != width:
        raise UserError(
            f"This index takes embeddings of shape (queries, {width}), not {vectors.shape}. "
            "They must come from the model that it was built with."
        )
    if not np.isfinite(vectors).all():
        raise UserError("An embedding holds NaN or infinity. Score its image again, at fp32.")
    return np.ascontiguousarray(unit_length(vectors) if manifest.metric == "cosine" else vectors)


def _open(folder: Location, earlier: Index | None) -> Index:
    manifest = read_index_manifest(folder)
    while not earlier or earlier.version != manifest.commit:
        try:
            return Index(folder, manifest, earlier)
        except FileNotFoundError as error:  # a writer may have committed meanwhile
            tried, manifest = manifest, read_index_manifest(folder)
            if tried.commit == manifest.commit:
                raise damaged(error.filename or folder) from None
    return earlier


def _id(given: object) -> str | None:
    # In a column of numbers with gaps, pandas gives 17.0 for 17, and NaN for a missing one.
    if isinstance(given, float) and given.is_integer():
        given = int(given)
    is_id = isinstance(given, str | int | np.integer)
    return (id_key(str(given)) or None) if is_id else None


def _identity(case: Neighbor) -> _Identity:
    lesion, patient = case.lesion_id, case.patient_id
    return _Identity(case.digest, lesion and id_key(lesion), patient and id_key(patient))


def _is_related(case: _Identity, query: _Identity) -> bool:
    if case.digest == query.digest:
        return True
    if case.patient and query.patient:
        return case.patient == query.patient
    return case.lesion is not None and case.lesion == query.lesion
