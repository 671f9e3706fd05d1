"""The MODEL folder: finding, reading and writing it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from dermray.errors import UserError
from dermray.model.spec import BackboneSpec, Member, ModelSpec, sha256
from dermray.model.views import standard_views
from dermray.storage.locations import Location, cache_folder
from dermray.storage.store import parse_versioned

if TYPE_CHECKING:
    from dermray.model.backbone import Backbone

SPEC_FILE = "model.json"
CARD_FILE = "README.md"
STARTER = Path(__file__).with_name("starter")
_WHOLE = "whole-"  # before the name of a compact weights file, for its expanded form


@dataclass(frozen=True)
class Model:
    """A model's settings and files. Files are read when needed, from memory or from its folder."""

    spec: ModelSpec
    folder: Location | None = None
    held: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    def read(self, name: str) -> bytes:
        if name in self.held or self.folder is None:
            return self.held[name]
        try:
            data = (self.folder / name).read_bytes()
        except FileNotFoundError:
            raise UserError(f"{self.folder} lacks {name}. Copy the whole model again.") from None
        if (expected := self.spec.checksums().get(name)) and sha256(data) != expected:
            raise UserError(f"{self.folder / name} is damaged. Copy the whole model again.")
        return data

    def network(self, backbone: BackboneSpec) -> "Backbone":
        """One of its backbones as a torch module."""
        from dermray.model.weights import unpack

        if whole := self.held.get(_WHOLE + backbone.weights_file):
            return unpack(backbone.model_copy(update={"base_sha256": None}), whole)
        return unpack(backbone, self.read(backbone.weights_file))

    def whole_weights(self, backbone: BackboneSpec) -> dict[str, bytes]:
        """A file for a compact model to hold in memory, so that it needs nothing from the hub."""
        from dermray.model.weights import pack

        return {_WHOLE + backbone.weights_file: pack(self.network(backbone), backbone)[1]}

    def card(self) -> str:
        """The model card in Markdown, or nothing where the model has none."""
        present = CARD_FILE in self.held or (self.folder and (self.folder / CARD_FILE).exists())
        return self.read(CARD_FILE).decode() if present else ""

    def save(self, folder: Location) -> None:
        for name in sorted(self.spec.files() | self.held.keys()):
            (folder / name).write_bytes(self.read(name))
        if CARD_FILE not in self.held and (card := self.card()):
            (folder / CARD_FILE).write_bytes(card.encode())
        # Last, as it is what makes the folder a model.
        (folder / SPEC_FILE).write_bytes(self.spec.model_dump_json(indent=1).encode())


ModelSource = str | os.PathLike[str] | Location | Model


def open_model(source: ModelSource) -> Model:
    """Open a model folder, `starter`, or `timm:NAME`."""
    if isinstance(source, Model):
        return source
    if isinstance(source, str) and source.startswith("timm:"):
        return _timm_model(source.removeprefix("timm:"))
    folder = Location.of(STARTER if source == "starter" else source)
    try:
        data = (folder / SPEC_FILE).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(
            f"{source} is not a model: it has no {SPEC_FILE}. "
            "Give a folder that `dermray train` finished, `starter`, or `timm:NAME`."
        ) from None
    return Model(parse_versioned(data, ModelSpec, folder / SPEC_FILE), folder)


def split_folder(name: str, spec: ModelSpec) -> Location:
    """Where the split of the model that was called `name` should be.

    Those of earlier releases' starters are kept, so that their results can still be evaluated.
    """
    if name != "starter":
        return Location.of(name)
    earlier = STARTER.with_name("earlier_starters") / (spec.split_sha256 or "")[:12]
    return Location.of(earlier if earlier.is_dir() else STARTER)


def model_name(source: ModelSource) -> str:
    """What to give `open_model` to get this model again, from any working directory."""
    if isinstance(source, Model):
        return str(source.folder or "")
    named = isinstance(source, str) and (source == "starter" or source.startswith("timm:"))
    return str(source if named else Location.of(source))


def _timm_model(name: str) -> Model:
    """A hub backbone as an embedding-only model, kept as a folder so that torch loads only once."""
    folder = cache_folder() / "timm" / sha256(name.encode())[:16]
    if not (folder / SPEC_FILE).exists():
        from dermray.model.weights import pack_published

        backbone, weights = pack_published(name)
        spec = ModelSpec(members=(Member(backbone=backbone),), views=standard_views())
        Model(spec, held={backbone.weights_file: weights}).save(folder)
    return open_model(folder)
