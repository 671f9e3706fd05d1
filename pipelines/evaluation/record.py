"""What `evaluate` returns. `--json` prints the same."""

from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from dermray.console import counted
from dermray.pipelines.evaluation.figures import (
    DiagnosisFigures,
    Figure,
    MalignancyFigures,
    TagFigures,
)
from dermray.pipelines.evaluation.sample import LeftOut
from dermray.resampling import Interval

_FEW_IMAGES = 10
_MOST_LISTED = 8


class Headline(NamedTuple):
    key: str
    title: str
    value: float
    interval: Interval | None
    baseline: float
    n: int


class Figures(BaseModel, frozen=True):
    """The headline figures. One is None where the model or the truth does not allow it."""

    n: int  # images behind the first of these figures that there is
    groups: int  # patients, lesions or lone images among them, which the intervals resample
    bmca: Figure = Field(None, title="BMCA")
    auc: Figure = Field(None, title="Mean AUC")
    top1: Figure = Field(None, title="Top-1")
    top5: Figure = Field(None, title="Top-5")
    map: Figure = Field(None, title="MAP")
    malignant_auc: Figure = Field(None, title="Malignancy AUC")
    malignant_specificity: Figure = Field(None, title="Specificity at 95% sensitivity")
    tag_map: Figure = Field(None, title="Tag MAP")
    tag_macro_f: Figure = Field(None, title="Tag macro F")
    precision_at_5: Figure = Field(None, title="Precision at 5")
    balanced_precision_at_5: Figure = Field(None, title="Balanced precision at 5")
    vote_bmca: Figure = Field(None, title="Neighbours' vote, BMCA")
    tag_hit_rate: Figure = Field(None, title="Neighbours sharing a tag")
    counts: dict[str, int]  # images behind each figure
    intervals: dict[str, Interval | None]  # 95%
    baselines: dict[str, float]  # the best that a model blind to the photo gets

    def headlines(self) -> list[Headline]:
        """Those worth showing: not top-5, where there are no more than five classes."""
        parts: tuple[dict[str, Any], ...] = (self.intervals, self.baselines, self.counts)
        return [
            Headline(key, field.title, value, *(part[key] for part in parts))
            for key, field in Figures.model_fields.items()
            if field.title and (value := getattr(self, key)) is not None
            if key != "top5" or self.baselines[key] < 1 - 1e-9
        ]


class Subgroup(Figures, frozen=True):
    column: str
    value: str
    classes: int  # that it holds; BMCAs over different classes do not compare


class Evaluation(Figures, frozen=True):
    """How well a model did on the images that it has not seen. See docs/evaluation.md."""

    model: str  # its fingerprint
    images: int  # rows of RESULTS
    left_out: LeftOut
    missing_classes: dict[str, int]  # images of each true class that the model lacks
    missing_tags: dict[str, int]
    unknown_malignancy: dict[str, int]  # images of each diagnosis that malignancy figures lack
    strict_bmca: Figure  # with error rows and missing classes counted as wrong
    notes: list[str]
    diagnosis: DiagnosisFigures | None
    malignancy: MalignancyFigures | None
    tags: TagFigures | None
    subgroups: list[Subgroup]

    def subgroup_headlines(self) -> list[Headline]:
        """The few that a table of subgroups has room for."""
        keys = ("bmca", "auc", "top1", "malignant_auc", "tag_map", "tag_macro_f")
        headlines = self.headlines()
        return [headline for headline in headlines if headline.key in keys] or headlines

    def caveats(self) -> list[str]:
        """All that a reader must know before quoting a figure, as sentences."""
        said = list(self.notes)
        if reasons := self.left_out.phrases():
            said.append(f"Left out: {'; '.join(reasons)}.")
        for kind, part in [("Malignancy", self.malignancy), ("Tag", self.tags and self.tags.macro)]:
            if part and part.n != self.n:
                said.append(
                    f"{kind} figures are of the {counted(part.n, 'image')} with such truth."
                )
        if unknown := self.unknown_malignancy:
            said.append(
                f"Malignancy figures leave out {counted(sum(unknown.values()), 'image')}, as it is "
                f"not known whether these are malignant: {_listed(unknown)}. Say so in a column "
                "`malignant`, or give them standard names with --label-map."
            )
        if self.tags and (untagged := self.tags.macro.n - self.tags.tagged):
            said.append(
                f"Tag MAP leaves out {counted(untagged, 'image')} with none of the model's tags."
            )
        for kind, names in [("classes", self.missing_classes), ("tags", self.missing_tags)]:
            if names:
                said.append(f"True {kind} that the model lacks: {_listed(names)}.")
        if self.strict_bmca != self.bmca:
            said.append(
                "With errors and the classes that the model lacks counted as wrong, "
                f"BMCA is {self.strict_bmca:.3f}."
            )
        classes = self.diagnosis.classes if self.diagnosis else {}
        if few := {name: c.n for name, c in classes.items() if 0 < c.n < _FEW_IMAGES}:
            said.append(
                f"BMCA is noisier than an interval can show, as some classes have under "
                f"{_FEW_IMAGES} images: {_listed(few)}."
            )
        if absent := sum(not figures.n for figures in classes.values()):
            said.append(f"Means leave out {counted(absent, 'class', 'classes')} with no image.")
        if self.tags and (absent := sum(not rates.n for rates in self.tags.tags.values())):
            said.append(f"Macro means leave out {counted(absent, 'tag')} that no image has.")
        return said


def _listed(counts: dict[str, int]) -> str:
    shown = [f"{name} ({n:,})" for name, n in list(counts.items())[:_MOST_LISTED]]
    more = len(counts) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")
