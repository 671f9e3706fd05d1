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
from dermray.pipelines.evaluation.thresholds import SafeThreshold
from dermray.pipelines.lesions import Per
from dermray.resampling import Interval

_FEW_IMAGES = 10
_MOST_LISTED = 8
_AT_THRESHOLD = ("sensitivity", "specificity", "ppv", "npv", "referred")


class Headline(NamedTuple):
    key: str
    title: str
    value: float
    interval: Interval | None
    baseline: float
    n: int


class Figures(BaseModel, frozen=True):
    """The headline figures. One is None where the model or the truth does not allow it."""

    n: int  # images, or lesions, behind the first of these figures that there is
    groups: int  # patients, lesions or lone images among them, which the intervals resample
    bmca: Figure = Field(None, title="BMCA")
    auc: Figure = Field(None, title="Mean AUC")
    macro_f1: Figure = Field(None, title="Macro F1")
    top1: Figure = Field(None, title="Top-1")
    top5: Figure = Field(None, title="Top-5")
    map: Figure = Field(None, title="MAP")
    malignant_auc: Figure = Field(None, title="Malignancy AUC")
    malignant_specificity: Figure = Field(None, title="Specificity at 95% sensitivity")
    sensitivity: Figure = Field(None, title="Sensitivity")  # these five are at `threshold`
    specificity: Figure = Field(None, title="Specificity")
    ppv: Figure = Field(None, title="Positive predictive value")
    npv: Figure = Field(None, title="Negative predictive value")
    referred: Figure = Field(None, title="Share referred")
    tag_map: Figure = Field(None, title="Tag MAP")
    tag_macro_f: Figure = Field(None, title="Tag macro F")
    precision_at_5: Figure = Field(None, title="Precision at 5")
    balanced_precision_at_5: Figure = Field(None, title="Balanced precision at 5")
    vote_bmca: Figure = Field(None, title="Neighbours' vote, BMCA")
    tag_hit_rate: Figure = Field(None, title="Neighbours sharing a tag")
    counts: dict[str, int]  # images behind each figure
    intervals: dict[str, Interval | None]  # 95%
    baselines: dict[str, float]  # the best that a model blind to the photo gets

    def headlines(self, at_threshold: bool = False) -> list[Headline]:
        """Those that depend on a threshold, or the rest. Top-5 needs more than five classes."""
        parts: tuple[dict[str, Any], ...] = (self.intervals, self.baselines, self.counts)
        return [
            Headline(key, field.title, value, *(part[key] for part in parts))
            for key, field in Figures.model_fields.items()
            if field.title and (value := getattr(self, key)) is not None
            if (key in _AT_THRESHOLD) == at_threshold
            if key != "top5" or self.baselines[key] < 1 - 1e-9
        ]


class Subgroup(Figures, frozen=True):
    column: str
    value: str
    classes: int  # that it holds; BMCAs over different classes do not compare


class Difference(BaseModel, frozen=True):
    """One figure in these results (`here`) and in the other ones (`there`), on the same cases."""

    here: float
    there: float
    difference: float  # here - there
    interval: Interval | None  # 95%, paired
    n: int

    def verdict(self) -> str:
        if self.interval is None:
            return "too few cases to tell" if self.difference else "no difference"
        low, high = self.interval
        return "higher" if low > 0 else "lower" if high < 0 else "may be chance"


class Change(BaseModel, frozen=True):
    path: str  # for a lesion, of its leading photo
    lesion_id: str | None
    truth: str
    here: str
    there: str
    row: int = Field(exclude=True, repr=False)  # of RESULTS


class Changes(BaseModel, frozen=True):
    gained: int  # right here, and wrong there
    lost: int
    gained_cases: list[Change]  # the 1,000 greatest changes
    lost_cases: list[Change]


class Comparison(BaseModel, frozen=True):
    """These results against other ones, on the photos that both have and neither model has seen."""

    results: str  # the other ones
    model: str
    n: int
    groups: int
    only_here: int  # this and the next five count photos
    only_there: int
    seen_here: int  # in training or validation, of the photos that both have
    seen_there: int
    seen_by_both: int
    errors: int  # that one or both could not score
    seen_paths: dict[str, list[str]]  # the first 1,000, under `here` and `there`
    unanswerable: int  # cases without truth that both models have a class for
    notes: list[str]
    differences: dict[str, Difference]
    changes: Changes | None

    def caveats(self) -> list[str]:
        other = self.results
        counts = {
            "only in these results": self.only_here,
            f"only in {other}": self.only_there,
            "seen by this model in training or validation": self.seen_here - self.seen_by_both,
            f"seen by the model of {other}": self.seen_there - self.seen_by_both,
            "seen by both models": self.seen_by_both,
            "that one or both could not score": self.errors,
        }
        reasons = [f"{counted(n, 'photo')} {reason}" for reason, n in counts.items() if n]
        if self.unanswerable:
            reasons.append(f"{counted(self.unanswerable, 'case')} with no truth that fits both")
        return self.notes + ([f"Not compared: {'; '.join(reasons)}."] if reasons else [])


class Evaluation(Figures, frozen=True):
    """How well a model did on the images that it has not seen. See docs/evaluation.md."""

    model: str  # its fingerprint
    per: Per  # what `n`, `counts` and `left_out` count
    images: int  # rows of RESULTS
    lesions: int  # among them; a photo without a lesion id is one
    threshold: float | None  # as it was given
    safe_threshold: SafeThreshold | None
    against: Comparison | None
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

    @property
    def total(self) -> int:
        """The cases that `n` and `left_out` add up to."""
        return self.lesions if self.per == "lesion" else self.images

    def differences(self) -> list[tuple[str, Difference]]:
        """Those of the comparison that are worth showing, with their titles."""
        found = self.against.differences if self.against else {}
        titles = {h.key: h.title for h in self.headlines()}
        titles |= {h.key: f"{h.title} at {self.threshold}" for h in self.headlines(True)}
        return [(title, found[key]) for key, title in titles.items() if key in found]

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
                    f"{kind} figures are of the {counted(part.n, self.per)} with such truth."
                )
        if unknown := self.unknown_malignancy:
            said.append(
                f"Malignancy figures leave out {counted(sum(unknown.values()), self.per)}, as it "
                f"is not known whether these are malignant: {_listed(unknown)}. Say so in a column "
                "`malignant`, or give them standard names with --label-map."
            )
        if self.tags and (untagged := self.tags.macro.n - self.tags.tagged):
            said.append(
                f"Tag MAP leaves out {counted(untagged, self.per)} with none of the model's tags."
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
                f"{_FEW_IMAGES} {self.per}s: {_listed(few)}."
            )
        if absent := sum(not figures.n for figures in classes.values()):
            said.append(
                f"Means leave out {counted(absent, 'class', 'classes')} with no {self.per}."
            )
        if self.tags and (absent := sum(not rates.n for rates in self.tags.tags.values())):
            said.append(f"Macro means leave out {counted(absent, 'tag')} that no {self.per} has.")
        return said


def _listed(counts: dict[str, int]) -> str:
    shown = [f"{name} ({n:,})" for name, n in list(counts.items())[:_MOST_LISTED]]
    more = len(counts) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")
