"""`model.json`: everything but the weights that is needed to reproduce a prediction."""

import hashlib
import json
from typing import Any

from pydantic import BaseModel, Field

from dermray.model.metadata import FIELDS, MetadataEncoding
from dermray.model.views import FULL_VIEWS, View
from dermray.storage.store import Manifest
from dermray.vocabulary.diagnoses import is_malignant
from dermray.vocabulary.patient import Patient


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def fingerprint(*parts: Any) -> str:
    """A short hash of settings. Defaults are left out, so that a new setting changes no old one."""
    text = json.dumps(
        parts, sort_keys=True, default=lambda part: part.model_dump(exclude_defaults=True)
    )
    return sha256(text.encode())[:16]


class BackboneSpec(BaseModel, frozen=True):
    """The network from pixels to features, with its preprocessing."""

    name: str
    image_size: int
    color_constancy: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]
    width: int  # of the embedding
    pooled: bool  # whether the embedding is the plain mean of the spatial features
    gflops: float  # for one view; plans the size of a job's shards
    weights_sha256: str = ""
    base_sha256: str | None = None  # set if the weights are differences from this file on the hub

    @property
    def weights_file(self) -> str:
        return f"backbone-{self.weights_sha256[:12]}.safetensors"


class Calibration(BaseModel, frozen=True):
    """Each view's class logits become `logits / temperature + bias`."""

    temperature: float = 1.0
    bias: tuple[float, ...] = ()


class TagThreshold(BaseModel, frozen=True):
    """Tag j is on when its confidence exceeds `weights . confidences + offsets[j]`."""

    weights: tuple[float, ...]
    offsets: tuple[float, ...]


class StoppingRule(BaseModel, frozen=True):
    """How clear an answer must be before the remaining views are skipped; see `stopping.py`."""

    label_margin: float
    tag_margin: float


class Member(BaseModel, frozen=True):
    """One network. A model has one, and an ensemble several."""

    backbone: BackboneSpec
    metadata: MetadataEncoding = MetadataEncoding()
    calibration: Calibration = Calibration()
    head_sha256: str | None = None  # None where the model gives only embeddings

    @property
    def head_file(self) -> str:
        return f"head-{(self.head_sha256 or '')[:12]}.safetensors"


class ModelSpec(Manifest):
    format: str = "dermray-model"
    version: int = 2
    members: tuple[Member, ...] = Field(min_length=1)
    views: tuple[View, ...]
    classes: tuple[str, ...] = ()
    malignant: dict[str, bool] = Field(default={})  # for each class of which training knew it
    tags: tuple[str, ...] = ()
    tag_threshold: TagThreshold | None = None
    photo_types: tuple[str, ...] = ()  # those that the first member's head tells apart
    stopping: StoppingRule | None = None
    split_sha256: str | None = None
    photos: str = ""  # the kind of photo that it was trained on, in words for its users

    @property
    def fingerprint(self) -> str:
        """Names all that affects an answer."""
        parts = self.members, self.views, self.classes, self.tags, self.tag_threshold, self.stopping
        return fingerprint(*parts, *filter(None, [self.malignant, self.photo_types]))

    @property
    def embedding_fingerprint(self) -> str:
        """Names only what affects the embedding, so that recalibrating spoils no index."""
        return fingerprint([member.backbone for member in self.members], self.views[0])

    @property
    def embedding_width(self) -> int:
        return sum(member.backbone.width for member in self.members)

    @property
    def predicts(self) -> bool:
        """False for a model that gives only embeddings."""
        return bool(self.classes or self.tags)

    def is_malignant(self, name: str) -> bool | None:
        """Of one of its classes. None if neither the model nor the vocabulary knows."""
        return self.malignant.get(name, is_malignant(name))

    @property
    def malignant_classes(self) -> tuple[str, ...] | None:
        """None unless it is known of every class, as a sum without one could hide a cancer."""
        known = {name: self.is_malignant(name) for name in self.classes}
        if not known or None in known.values():
            return None
        return tuple(name for name, malignant in known.items() if malignant)

    def unused(self, patient: Patient) -> tuple[str, ...]:
        """The fields that were given and that no member can use."""
        return tuple(
            field
            for field in FIELDS
            if getattr(patient, field) is not None
            and not any(member.metadata.uses(field, patient) for member in self.members)
        )

    @property
    def sees_whole_photo(self) -> bool:
        """Whether it was trained on masks, and so has a view for outlining a large lesion."""
        return any(view.scale > 1 for view in self.views)

    @property
    def typical_views(self) -> int:
        """About how many `--views auto` spends on an image."""
        return 3 if self.stopping else FULL_VIEWS

    @property
    def split_file(self) -> str:
        return "split.safetensors"

    def checksums(self) -> dict[str, str]:
        """The SHA-256 of each file that this spec refers to, by file name."""
        named = [(m.backbone.weights_file, m.backbone.weights_sha256) for m in self.members]
        heads = [(member.head_file, member.head_sha256) for member in self.members]
        split = (self.split_file, self.split_sha256)
        return {name: digest for name, digest in [*named, *heads, split] if digest}

    def files(self) -> set[str]:
        return set(self.checksums())
