"""What a training worker is given, and what it tells the driver."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from dermray.model.folder import Model
from dermray.model.predictor import Views
from dermray.storage.locations import Location
from dermray.training.data.examples import Examples
from dermray.training.data.photos import PhotoCache
from dermray.training.recipe import Recipe


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    examples: Examples
    cache: PhotoCache
    parent: Model | None  # the model named by `init`
    out: Location  # the run's folder
    checkpoint: Location
    deadline: float | None  # when the model should be finished, in seconds since the epoch
    teacher: Model | None = None


class Epoch(NamedTuple):
    number: int
    minutes: float
    training_loss: float
    validation_loss: float
    figures: dict[str, float]  # on the validation split, at one view


@dataclass(frozen=True)
class Outcome:
    model: Model  # in memory
    history: list[Epoch]
    halfway: bool  # whether the weights are the mean of the best epoch's and the parent's
    test_rows: pa.Table  # the test split as `score` would score it
    precision: str  # of those rows
    views: Views


class Progress(NamedTuple):
    stage: str
    share: float


Event = Progress | Epoch | str  # a string is a line for the user
Report = Callable[[Event], None]
