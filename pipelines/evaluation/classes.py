"""The model's classes, joined or added to until they can be set against the truth's."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from dermray.model.spec import ModelSpec
from dermray.pipelines import isic
from dermray.vocabulary.diagnoses import lineage, map_to_classes

_VERDICTS = {"Malignant": True, "Benign": False}


@dataclass
class Answers:
    """A column of `scores` for each of `classes`. `notes` says how they differ from the model's."""

    spec: ModelSpec
    classes: list[str]
    scores: np.ndarray
    notes: list[str] = field(default_factory=list)

    def fit_to(self, truth: pd.Series) -> list[str]:
        """Join the classes that these distinct labels do not tell apart.

        Returns the labels that are broader than a class.
        """
        if isic.has_only_2018_classes(truth):
            for name, parts in isic.joined_in_2018(self.classes).items():
                self._join(parts, name)
                self.notes.append(
                    f"The truth has only the classes of HAM10000 and ISIC 2018, so the model's "
                    f"{' and '.join(part for part in parts if part != name)} counts as {name}."
                )
        lacking = truth[map_to_classes(truth, self.classes).isna()]
        widths = {label: len(parts) for label in lacking if (parts := self._kinds_of(label))}
        for label in sorted(widths, key=widths.__getitem__):
            parts = self._kinds_of(label)
            # Where other rows of the truth tell the parts apart, joining them would flatter.
            if parts and not map_to_classes(truth, self.classes).isin(parts).any():
                self._join(parts, label)
                self.notes.append(f"The class {label} is the model's {' + '.join(parts)}.")
        return list(widths)

    def align_with(self, classes: Sequence[str]) -> list[str]:
        """Join the classes that another model does not tell apart. Returns sentences on that."""
        own, notes = pd.Series(self.classes, dtype="str"), []
        for name, parts in own.groupby(map_to_classes(own, classes)):
            if len(parts) > 1:
                self._join(parts.tolist(), name)
                notes.append(f"One model has {name} alone, so {' + '.join(parts)} count as that.")
        return notes

    def add_unknown(self, novelty: np.ndarray) -> None:
        self.scores = isic.with_unknown(self.scores, novelty)
        self.classes = [*self.classes, isic.UNKNOWN]
        self.notes.append("The model has no class UNK, so an unfamiliar photo counts as that.")

    def _kinds_of(self, label: str) -> list[str]:
        """The classes that are kinds of this diagnosis, as AK and SCC are of AKIEC."""
        if (verdict := _VERDICTS.get(lineage(label)[0])) is not None:
            return [name for name in self.classes if self.spec.is_malignant(name) == verdict]
        names = pd.Series(self.classes, dtype="str")
        return names[map_to_classes(names, [label]).notna()].tolist()

    def _join(self, parts: Sequence[str], name: str) -> None:
        """The joined class takes the place of its namesake, or else the last."""
        is_part = np.isin(self.classes, parts)
        total = self.scores[:, is_part].sum(axis=1)
        kept = [other for other in self.classes if other not in parts or other == name]
        place = kept.index(name) if name in kept else len(kept)
        self.scores = np.insert(self.scores[:, ~is_part], place, total, axis=1)
        self.classes = kept if name in kept else [*kept, name]
