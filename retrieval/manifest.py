"""The one file of an INDEX that changes. It names all the others."""

from typing import Literal

from pydantic import BaseModel, Field

from dermray.errors import UserError
from dermray.model.folder import CARD_FILE, SPEC_FILE, Model
from dermray.model.spec import ModelSpec
from dermray.storage.locations import Location
from dermray.storage.store import StoreManifest, read_manifest

Metric = Literal["cosine", "euclidean"]


class Segment(BaseModel, frozen=True):
    """A run of cases. Their records have a name of their own, so that relabelling is cheap."""

    name: str
    records_name: str
    rows: int

    @property
    def records_file(self) -> str:
        return f"_segments/{self.records_name}.arrow"

    @property
    def vectors_file(self) -> str:
        return f"_segments/{self.name}.vectors"  # float32, row by row

    @property
    def thumbnails_file(self) -> str:
        return f"_segments/{self.name}.thumbnails"  # JPEG files, end to end


class Tuning(BaseModel, frozen=True):
    """How hard a compressed search works, and what that was measured to find."""

    probes: int  # lists scanned
    depth: int  # candidates re-ranked for each neighbour wanted
    recall: float  # share of the true ten nearest, on queries that the tuning did not see


class Compression(BaseModel, frozen=True):
    name: str
    tuning: Tuning
    # The values of `next_key` at which it is due to be tuned, and trained, again.
    tune_at: int
    train_at: int
    rows: int  # it covers this many of the oldest cases; newer ones are searched exactly

    @property
    def file(self) -> str:
        return f"codes-{self.name}.faiss"


class IndexManifest(StoreManifest):
    format: str = "dermray-index"
    version: int = 2
    commit: str = ""
    metric: Metric
    model: ModelSpec
    model_folder: str
    segments: tuple[Segment, ...] = ()  # keys ascend through them
    next_key: int = 0  # a case keeps its key for as long as it is in the index
    compression: Compression | None = None
    sources: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # --where, by RESULTS id

    @property
    def rows(self) -> int:
        return sum(segment.rows for segment in self.segments)

    def files(self) -> set[str]:
        of_model = SPEC_FILE, CARD_FILE, *self.model.files()  # it need not have a card
        return {f"{self.model_folder}/{name}" for name in of_model} | self.parts_to_check()

    def parts_to_check(self) -> set[str]:
        """All but the model's, which has checksums of its own."""
        files: set[str] = set()
        for segment in self.segments:
            files |= {segment.records_file, segment.vectors_file, segment.thumbnails_file}
        optional = (self.compression and self.compression.file, self.erased_file)
        return files | {name for name in optional if name}

    def own_model(self, folder: Location) -> Model:
        """The copy that the index in `folder` keeps."""
        return Model(self.model, folder / self.model_folder)

    def require_model(self, spec: ModelSpec, folder: Location, what: str) -> None:
        if self.model.embedding_fingerprint != spec.embedding_fingerprint:
            raise UserError(
                f"{folder} was built with another model than {what}, so their vectors do not "
                "compare. To stay with the index's own, `score` and `serve` with "
                f"--model {folder / self.model_folder}\n"
                "To move to the other, `score` the index's images with it into a new --out, "
                "then `index build --replace` from those results and your tables."
            )


def read_index_manifest(folder: Location) -> IndexManifest:
    if (manifest := read_manifest(folder, IndexManifest)) is None:
        raise UserError(f"{folder} holds no index. Give the --out folder of `dermray index build`.")
    return manifest
