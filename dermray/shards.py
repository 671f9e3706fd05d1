"""From a shard of listed images to their RESULTS rows, the same in this process or on Ray."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from threading import Semaphore
from typing import Any

import pyarrow as pa

from dermray.errors import ImageError, OutageError, StorageError
from dermray.images.sources import ImageFile, image_files
from dermray.images.thumbnails import as_jpeg, perceptual_hash, shrink
from dermray.model.heatmaps import Explainer
from dermray.model.membership import UNSEEN, Membership
from dermray.model.overlays import as_npy
from dermray.model.prediction import Prediction
from dermray.model.predictor import Predictor, Views
from dermray.model.spec import sha256
from dermray.results import EXTRAS, HEATMAP_FILES, METADATA, results_schema
from dermray.vocabulary.patient import Patient

_LISTED = ["path", "image_id", "size", "version", *METADATA.names]
_READ_AHEAD = 16  # files being fetched while others are scored, to hide an object store's latency
_READ_AHEAD_BYTES = 256 << 20


class ShardScorer:
    def __init__(self, predictor: Predictor, views: Views, heatmaps: bool = False) -> None:
        self._predictor, self._views = predictor, views
        spec = predictor.spec
        self._fingerprint = spec.fingerprint
        self._explainer = Explainer(predictor) if heatmaps else None
        files = [(column, pa.binary()) for column in HEATMAP_FILES if heatmaps]
        self._schema = pa.schema([*results_schema(spec), *EXTRAS, *files])
        self._answered = {field.name for field in fields(Prediction)} & set(self._schema.names)
        self._seen = None
        if spec.split_sha256:
            self._seen = Membership.unpack(predictor.model.read(spec.split_file))
        self._scoring = Semaphore(predictor.concurrency)

    def __call__(self, shard: pa.Table) -> pa.Table:
        """One row for each image of a listing that also has the metadata columns."""
        rows = shard.select(_LISTED).to_pylist()
        largest = max((row["size"] or 1 for row in rows), default=1)
        threads = self._predictor.concurrency + min(_READ_AHEAD, _READ_AHEAD_BYTES // largest)
        with ThreadPoolExecutor(threads) as pool:
            scored = list(pool.map(self._score, image_files(shard), rows))
        return pa.Table.from_pylist(scored, self._schema)

    def _score(self, file: ImageFile, row: dict[str, Any]) -> dict[str, Any]:
        row |= {"status": "ok", "retry": False, "model": self._fingerprint, "split": UNSEEN}
        row["precision"] = self._predictor.backend.precision
        try:
            data = file.read()
            row["sha256"] = sha256(data)
            with self._scoring:
                row |= self._answer(data, Patient(row["age"], row["sex"], row["site"]))
        except OutageError:
            raise
        except (ImageError, StorageError) as error:
            row |= {
                "status": "error",
                "error": str(error),
                "retry": isinstance(error, StorageError),
            }
        if self._seen:
            ids = row.get("sha256"), row["lesion_id"], row["patient_id"], row["image_id"]
            row["split"] = self._seen.split_of(*ids, row.get("thumbnail"))
        return row

    def _answer(self, data: bytes, patient: Patient) -> dict[str, Any]:
        photo = self._predictor.open(data)
        files = {}
        if self._explainer:
            explanation = self._explainer.explain_photo(photo, patient, self._views)
            prediction, heat = explanation.prediction, explanation.heat.astype("float16")
            files = {"overlay": as_jpeg(explanation.overlay()), "heat": as_npy(heat)}
        else:
            prediction = self._predictor.predict_photo(photo, patient, self._views)
        thumbnail = shrink(photo.image)
        return {
            **files,
            "phash": perceptual_hash(thumbnail),
            "thumbnail": as_jpeg(thumbnail),
            **{name: getattr(prediction, name) for name in self._answered},
            **{f"prob_{name}": value for name, value in prediction.probabilities.items()},
            "tags": prediction.tags if prediction.tag_confidences else None,
            **{f"tag_{name}": value for name, value in prediction.tag_confidences.items()},
        }
