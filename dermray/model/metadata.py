"""What the network is told besides pixels: the patient, and how the view was made."""

import math
from typing import Literal

import numpy as np
from pydantic import BaseModel

from dermray.model.color_constancy import Gains
from dermray.model.views import View
from dermray.vocabulary.patient import Patient, site_lineage

AGE_THRESHOLDS = np.arange(5, 95, 5)
_SEXES = {"male": 1.0, "female": -1.0}

Field = Literal["age", "sex", "site"]
FIELDS: tuple[Field, ...] = ("age", "sex", "site")


def measurements(size: tuple[int, int], gains: Gains, view: View) -> list[float]:
    """The paper's extra inputs: the original's size, its colour gains, and the crop."""
    return [*map(math.log2, size), *gains, view.scale, view.shift_x, view.shift_y]


class MetadataEncoding(BaseModel, frozen=True):
    """What was learned about metadata in training. Whatever did not vary there has no effect."""

    fields: tuple[Field, ...] = ()
    sites: tuple[str, ...] = ()
    ranges: tuple[tuple[float, float], ...] = ()  # of each of `measurements`; empty if unused

    @property
    def width(self) -> int:
        return len(AGE_THRESHOLDS) + 1 + len(self.sites) + len(self.ranges)

    def uses(self, field: Field, patient: Patient) -> bool:
        return self._known_site(patient) is not None if field == "site" else field in self.fields

    def _known_site(self, patient: Patient) -> str | None:
        """The patient's site, or else the narrowest region around it that training had."""
        lineage = site_lineage(patient.site) if patient.site else ()
        return next((name for name in lineage if name in self.sites), None)

    def encode(
        self, patient: Patient, size: tuple[int, int], gains: Gains, view: View
    ) -> np.ndarray:
        """One view's vector: age thresholds, sex, one-hot site, measurements. Missing is zero."""
        age = np.zeros(len(AGE_THRESHOLDS))
        if "age" in self.fields and patient.age is not None:
            age = np.where(patient.age >= AGE_THRESHOLDS, 1, -1)
        sex = _SEXES.get(patient.sex or "", 0) if "sex" in self.fields else 0
        site = self._known_site(patient)
        scaled = [
            min(max(2 * (value - low) / (high - low) - 1, -1), 1) if high > low else 0
            for value, (low, high) in zip(
                measurements(size, gains, view), self.ranges, strict=False
            )
        ]
        return np.array([*age, sex, *(name == site for name in self.sites), *scaled], np.float32)
