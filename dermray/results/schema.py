"""What a RESULTS folder holds: its columns, its files and its manifest.

Each part has a twin under `_extras/` with the same rows, which holds what is not for users' tools.
Its extension is not `.parquet`, so that no reader's wildcard takes it for a part.
"""

import hashlib
import re
from typing import Literal

import pyarrow as pa
from pydantic import BaseModel

from dermray.model.spec import ModelSpec
from dermray.storage.store import StoreManifest

METADATA = pa.schema(
    {
        "lesion_id": pa.string(),
        "patient_id": pa.string(),
        "age": pa.float64(),
        "sex": pa.string(),
        "site": pa.string(),
    }
)
EXTRAS = pa.schema(
    {
        "size": pa.int64(),
        "version": pa.string(),  # the file's time, ETag or checksum when it was read
        "retry": pa.bool_(),  # it failed for a reason that may pass
        "thumbnail": pa.binary(),  # JPEG
        "precision": pa.string(),  # the manifest's, or fp32 where a machine lacked that
    }
)
# Columns of a scored batch that are stored as files under `_heatmaps/`, with their extensions.
HEATMAP_FILES = {"overlay": ".jpg", "heat": ".npy"}


def results_schema(spec: ModelSpec) -> pa.Schema:
    """The columns that users see."""
    text, number = pa.string(), pa.float32()
    return pa.schema(
        [
            *[(name, text) for name in ("path", "image_id", "sha256", "phash", "status", "error")],
            ("label", text),
            ("confidence", number),
            *[(f"prob_{name}", number) for name in spec.classes],
            ("malignancy", number),
            ("tags", pa.list_(text)),
            *[(f"tag_{name}", number) for name in spec.tags],
            ("embedding", pa.list_(number)),
            ("unfamiliar", pa.bool_()),
            ("novelty", number),
            ("photo_type", text),
            ("problems", pa.list_(text)),
            ("outline", pa.list_(pa.list_(number))),  # [x, y] pairs
            ("lesion_area", number),
            ("width", pa.int32()),
            ("height", pa.int32()),
            ("split", text),
            ("views", pa.int32()),
            ("model", text),
            *METADATA,
        ]
    )


def heatmap_stem(path: str) -> str:
    """Where an image's heat map is kept. A path is users' text, so it never becomes a file name."""
    readable = re.sub(r"[^\w-]+", "_", path.rpartition("/")[2].rsplit(".", 1)[0])[:50]
    return f"_heatmaps/{readable}-{hashlib.sha256(path.encode()).hexdigest()[:12]}"


class Part(BaseModel, frozen=True):
    name: str
    rows: int

    @property
    def file(self) -> str:
        return f"part-{self.name}.parquet"

    @property
    def extras_file(self) -> str:
        return f"_extras/{self.name}.pq"


class ResultsManifest(StoreManifest):
    format: str = "dermray-results"
    version: int = 2
    id: str = ""  # stays the same as the folder is updated, moved or copied
    model: ModelSpec
    model_name: str  # what `open_model` was given
    views: int | Literal["auto"]
    precision: str
    heatmaps: bool = False
    out_of_fold: bool = False  # rows come from several models, so embeddings do not compare
    parts: tuple[Part, ...] = ()

    def files(self) -> set[str]:
        return {name for part in self.parts for name in (part.file, part.extras_file)}
