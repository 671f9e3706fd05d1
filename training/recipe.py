"""A recipe: every setting of a training run. The shipped ones are the files in `recipes/`."""

import json
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from dermray.errors import UserError, no_such
from dermray.model.backbone import has_layer_norm
from dermray.storage.locations import Location

Share = Annotated[float, Field(ge=0, lt=1)]
Amount = Annotated[float, Field(ge=0)]

_SHIPPED = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}


class Recipe(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The defaults are plain fine-tuning; `docs/training.md` explains each setting."""

    # Network
    backbone: str = "resnet18.a1_in1k"
    image_size: int = Field(224, ge=16, le=1024)
    pretrained: bool = True
    init: str | None = None  # a dermray model to go on from
    color_constancy: bool = False
    metadata: bool = True  # age, sex and site
    geometry: bool = False  # image size, colour gains and crop
    min_site_images: int = Field(101, ge=1)
    frozen: float = Field(0, ge=0, le=1)  # share of a pretrained backbone's layers, from the input
    patch_drop: Share = 0
    drop_path: Share = 0

    # Optimisation
    epochs: PositiveInt = 20
    minutes: PositiveFloat | None = None
    batch_size: int = Field(32, ge=2)  # over all workers
    optimizer: Literal["adamw", "sgd"] = "adamw"
    schedule: Literal["cosine", "one-cycle", "step"] = "cosine"
    learning_rate: PositiveFloat = 1e-3
    head_rate_factor: PositiveFloat = 1
    layer_decay: float = Field(1, gt=0, le=1)
    weight_decay: Amount = 0.05
    clip_gradients: PositiveFloat | None = 1
    refit_head: bool = False

    # Loss and sampling
    loss: Literal["cross-entropy", "focal", "label-smoothing"] = "cross-entropy"
    balance: Literal["logits", "loss", "none"] = "logits"
    collection: str | None = None  # a column; classes are balanced within each of its values
    teacher: str | None = None  # a dermray model whose answers are learned too
    consistency: Amount = 0  # weight of the agreement between two views of a photo
    focus: Amount = 0  # weight of keeping the evidence inside the lesion's mask
    sample_by_lesion: bool = True
    prior: Literal["uniform", "training"] = "uniform"
    tag_threshold: Literal["frequency", "paper"] = "frequency"

    # Augmentation
    min_scale: float = Field(0.65, gt=0, le=1)
    rotation: Literal["quarter", "any", "none"] = "quarter"
    flips: bool = True
    brightness: Share = 0.15
    contrast: Share = 0.15
    saturation: Share = 0
    hue: Share = 0  # of a full turn
    color_cast: Share = 0  # each channel's gain
    noise: Amount = 0  # standard deviation, in levels of 255
    blur: Amount = 0  # radius, in pixels
    dark_border: Share = 0  # share of views that are seen through a dermatoscope's round window
    recompression: Share = 0  # share of views that are saved as a poor JPEG

    # Data
    classes: tuple[str, ...] = ()  # by default, every diagnosis in the tables
    validation: float = Field(0.1, gt=0, lt=1)
    test: Share = 0.1
    hold_out: str | None = Field(None, pattern="^[^=]+=.+$")  # COLUMN=VALUE
    folds: int | None = Field(None, ge=2)
    min_class_images: PositiveInt = 3
    min_tag_images: PositiveInt = 20
    seed: int = Field(0, ge=0)

    # What is written
    compact: bool = False
    photos: str = ""
    notes: str = ""

    @property
    def views_of_a_photo(self) -> int:
        """In one training step."""
        return 2 if self.consistency else 1

    @field_validator("classes", mode="before")
    @classmethod
    def _split_at_commas(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return [name for part in value.split(",") if (name := part.strip())]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.validation + self.test >= 1:
            raise ValueError("validation and test leave nothing to train on")
        if self.folds and self.hold_out:
            raise ValueError("folds and hold_out both choose the test set, so set only one")
        if self.compact and not self.pretrained:
            raise ValueError("compact stores changes to pretrained weights, so it needs pretrained")
        return self


def resolve_recipe(
    name: str | os.PathLike[str], overrides: Mapping[str, Any], gpu: bool = False
) -> Recipe:
    """A shipped recipe or a file, then those of its sections that apply, then the overrides."""
    settings = _read(name)
    sections = {key: settings.pop(key, {}) for key in ("gpu", "convolutional", "scratch")}
    if "epochs" in overrides:
        settings.pop("minutes", None)  # the recipe's own time limit would cut them short
    if gpu:
        settings |= sections["gpu"]
    inherited = _inherited(overrides.get("init", settings.get("init")))
    # A recipe's own size and colour are meant for the model that it names, but for no other.
    settings = settings | inherited if "init" in overrides else inherited | settings
    chosen = _validate(name, settings | dict(overrides))
    if not has_layer_norm(chosen.backbone):
        settings |= sections["convolutional"]
    if not chosen.pretrained and not chosen.init:
        settings |= sections["scratch"]
    return _validate(name, settings | dict(overrides))


def _inherited(init: Any) -> dict[str, Any]:
    """The settings that come with the weights named by `init`."""
    from dermray.model.folder import open_model

    if _blank_to_none("init", init) is None:
        return {}
    members = open_model(init).spec.members
    if len(members) > 1:
        raise UserError(
            f"init={init} is an ensemble, or comes from folds. Name a model of one network."
        )
    spec = members[0].backbone
    return {
        "backbone": spec.name,
        "image_size": spec.image_size,
        "color_constancy": spec.color_constancy,
    }


def _read(name: str | os.PathLike[str]) -> dict[str, Any]:
    file = Location.of(_SHIPPED.get(str(name), name))
    if file.entry() is None:
        raise no_such("recipe or file", str(name), _SHIPPED)
    try:
        text = file.read_bytes().decode("utf-8-sig")
        settings = json.loads(text) if file.name.endswith(".json") else tomllib.loads(text)
    except ValueError as error:
        raise UserError(f"{name} is not a readable recipe: {error}") from None
    return settings


def _blank_to_none(key: str, value: Any) -> Any:
    field = Recipe.model_fields.get(key)
    optional = field is not None and NoneType in get_args(field.annotation)
    if optional and str(value).lower() in ("", "none", "null"):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _validate(name: object, settings: Mapping[str, Any]) -> Recipe:
    try:
        return Recipe.model_validate({key: _blank_to_none(key, v) for key, v in settings.items()})
    except ValidationError as error:
        fault = error.errors()[0]
        key = str(fault["loc"][0]) if fault["loc"] else None
        if key is None:
            raise UserError(f"Recipe {name}: {fault['ctx']['error']}.") from None
        if fault["type"] == "extra_forbidden":
            raise no_such("setting", key, Recipe.model_fields) from None
        raise UserError(f"Cannot set {key} to {fault['input']!r}. {fault['msg']}.") from None
