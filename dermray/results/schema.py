"""What a RESULTS folder holds: its columns, its files and its manifest.

Each part has a twin under `_extras/` with the same rows, which holds what is not for users' tools.
Its extension is not `.parquet`, so that no reader's wildcard takes it for a part.
"""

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
IDS = ("lesion_id", "patient_id")
# Of a loose file on a disk. Unlike its time, these change whenever another file takes its name.
STAMP = pa.schema({"inode": pa.uint64(), "changed_at": pa.int64()})
EXTRAS = pa.schema(
    {
        "size": pa.int64(),
        "version": pa.string(),  # the file's time, ETag or checksum when it was read
        "retry": pa.bool_(),  # it failed for a reason that may pass
        "thumbnail": pa.binary(),  # JPEG
        "precision": pa.string(),  # the manifest's, or fp32 where a machine lacked that
        "source_number": pa.int32(),  # its place in the manifest's `sources`; null is the first
        "stored_at": pa.int64(),  # nanoseconds; of identical files, the latest has the details
        **dict(zip(STAMP.names, STAMP.types, strict=True)),
    }
)
# What is kept of a row whose image cannot be seen for now, such as a file that is empty tonight.
REMEMBERED = ["path", "image_id", "sha256", "size", "source_number", "stored_at", "split"]
REMEMBERED += METADATA.names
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
    sources: tuple[str, ...] = ()  # where each was last seen; empty where that is not known
    remembered_file: str | None = None

    def files(self) -> set[str]:
        of_parts = {name for part in self.parts for name in (part.file, part.extras_file)}
        return of_parts | {name for name in (self.remembered_file, self.erased_file) if name}
