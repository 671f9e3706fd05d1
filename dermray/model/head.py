"""The small network from an embedding and a metadata vector to logits, without torch."""

from dataclasses import asdict, dataclass

import numpy as np
import safetensors.numpy

from dermray.model.novelty import Novelty
from dermray.model.spec import Calibration


@dataclass(frozen=True)
class Head:
    """One output for each class, then one for each tag."""

    image_weight: np.ndarray  # (outputs, embedding width)
    hidden_weight: np.ndarray  # (hidden, metadata width)
    hidden_bias: np.ndarray  # (hidden,)
    metadata_weight: np.ndarray  # (outputs, hidden)
    bias: np.ndarray  # (outputs,)
    # Linear layers that only some models have, each with its bias as the last column.
    outline: np.ndarray | None = None  # (cells of a patch, channels + 1); see `outline.py`
    photo_type: np.ndarray | None = None  # (photo types, embedding width + 1)

    def logits(self, embedding: np.ndarray, metadata: np.ndarray) -> np.ndarray:
        hidden = np.maximum(self.hidden_weight @ metadata + self.hidden_bias, 0)
        return self.image_weight @ embedding + self.metadata_weight @ hidden + self.bias


def linear(layer: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    return inputs @ layer[:, :-1].T + layer[:, -1]


def activate(logits: np.ndarray, classes: int, calibration: Calibration) -> np.ndarray:
    """Logits (..., outputs) as class probabilities followed by tag confidences."""
    logits = logits.astype(np.float64)
    scaled = logits[..., :classes] / calibration.temperature + (calibration.bias or 0)
    odds = np.exp(scaled - scaled.max(axis=-1, keepdims=True, initial=-np.inf))
    confidences = (1 + np.tanh(logits[..., classes:] / 2)) / 2  # the sigmoid, without overflow
    return np.concatenate([odds / odds.sum(axis=-1, keepdims=True), confidences], axis=-1)


def pack_head(head: Head, novelty: Novelty) -> bytes:
    arrays = {f"novelty.{name}": value for name, value in asdict(novelty).items()} | vars(head)
    present = {name: value for name, value in arrays.items() if value is not None}
    return safetensors.numpy.save(
        {name: np.ascontiguousarray(value, np.float32) for name, value in present.items()}
    )


def unpack_head(data: bytes) -> tuple[Head, Novelty]:
    arrays = safetensors.numpy.load(data)
    novelty = {name: arrays.pop(f"novelty.{name}") for name in Novelty.__dataclass_fields__}
    return Head(**arrays), Novelty(**novelty)
