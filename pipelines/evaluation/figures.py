"""The figures of an evaluation, with their intervals and no-skill baselines."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field

from dermray import metrics
from dermray.metrics import Ranking, defined_mean, ratio
from dermray.resampling import Interval, Resampler, interval, recentred

SENSITIVITY = 0.95  # at which specificity for malignancy is given
_CURVE_POINTS = 300

Figure = Annotated[float | None, BeforeValidator(lambda x: None if x is None or x != x else x)]
Curve = list[tuple[float, float]]


@dataclass(frozen=True)
class Task:
    """The images that have one kind of truth, beside the model's answers."""

    rows: np.ndarray  # of the cases
    groups: np.ndarray
    weights: np.ndarray
    names: tuple[str, ...]  # of the classes or tags
    truth: np.ndarray  # class indices; bools for malignancy; a bool matrix for tags
    scores: np.ndarray
    predicted: np.ndarray | None = None  # the tags that are on, or the cases that are referred

    def within(self, cases: np.ndarray) -> Self:
        """The part of it that a mask over the cases selects."""
        kept = np.flatnonzero(cases[self.rows])
        if len(kept) == len(self.rows):
            return self
        arrays = {k: v[kept] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **arrays)  # type: ignore[arg-type]


class Detection(BaseModel, frozen=True):
    """One class against the rest, called at a probability above 0.5 as on the leaderboard."""

    sensitivity: Figure
    specificity: Figure
    accuracy: Figure
    auc: Figure
    auc_sens_80: Figure
    ap: Figure


class ClassFigures(Detection, frozen=True):
    n: int
    recall: Figure  # how often it is the top class, which BMCA averages
    recall_interval: Interval | None
    ppv: Figure
    npv: Figure
    roc: Curve = Field(exclude=True, repr=False)


class Calibration(BaseModel, frozen=True):
    error: float  # with classes weighted alike
    plain_error: float  # with images weighted alike
    reliability: list[tuple[float, float, float]]  # share, confidence and accuracy, as for `error`
    plain_reliability: list[tuple[float, float, float]]


class DiagnosisFigures(BaseModel, frozen=True):
    classes: dict[str, ClassFigures]
    mean: Detection  # over the classes that have images
    confusion: list[list[int]]  # true class by top class
    calibration: Calibration


class MalignancyFigures(BaseModel, frozen=True):
    n: int
    malignant: int
    roc: Curve = Field(exclude=True, repr=False)


class TagRates(BaseModel, frozen=True):
    n: int  # images that truly have the tag, or for the macro mean, that were annotated
    precision: Figure
    recall: Figure
    f: Figure


class TagFigures(BaseModel, frozen=True):
    tags: dict[str, TagRates]
    macro: TagRates
    tagged: int  # images that have one of the model's tags, which MAP averages over


@dataclass(frozen=True)
class Estimate:
    """A headline figure, followed by its resamples, and the best that ignoring the photo gives."""

    values: np.ndarray
    baseline: float
    n: int  # images behind it
    bounds: Interval | None = None  # where the resamples' own interval would be too narrow


def diagnosis_figures(task: Task) -> tuple[dict[str, Estimate], DiagnosisFigures]:
    truth, scores, count = task.truth, task.scores, len(task.names)
    resampler = Resampler(task.groups, task.weights)
    ranks = metrics.true_ranks(truth, scores)
    sizes = resampler.totals(truth, count)
    recalls = ratio(resampler.totals(truth, count, ranks == 1), sizes)
    classes, aucs, f1s = {}, [], []
    for index, name in enumerate(task.names):
        positive, column = truth == index, np.ascontiguousarray(scores[:, index])
        called = resampler.outcomes(positive, column > 0.5)
        exact, resampled = resampler.rankings(positive, column)
        aucs.append(recentred(exact.auc(), resampled.auc()))
        f1s.append(called.f())
        classes[name] = ClassFigures(
            n=positive.sum(),
            recall=recalls[0, index],
            recall_interval=interval(recalls[:, index]),
            sensitivity=called.sensitivity()[0],
            specificity=called.specificity()[0],
            ppv=called.precision()[0],
            npv=called.npv()[0],
            accuracy=called.accuracy()[0],
            auc=aucs[-1][0],
            auc_sens_80=exact.auc_above(0.8),
            ap=float(exact.average_precision()),
            roc=_curve(exact),
        )
    shares = np.sort(sizes[0])[::-1] / sizes[0].sum()
    n = len(truth)
    headlines = {
        "bmca": Estimate(defined_mean(recalls), 1 / np.count_nonzero(shares), n),
        "auc": Estimate(defined_mean(np.transpose(aucs)), 0.5, n),
        "macro_f1": Estimate(defined_mean(np.transpose(f1s)), _blind_f1(shares), n),
        "top1": Estimate(resampler.mean(1.0 * (ranks == 1)), shares[0], n),
        "top5": Estimate(resampler.mean(1.0 * (ranks <= 5)), shares[:5].sum(), n),
        "map": Estimate(resampler.mean(1 / ranks), shares @ (1 / np.arange(1, count + 1)), n),
    }
    confusion = np.bincount(truth * count + answers(task), minlength=count**2)
    return headlines, DiagnosisFigures(
        classes=classes,
        mean=_mean(classes),
        confusion=confusion.reshape(count, count).tolist(),
        calibration=Calibration(
            error=metrics.calibration_error(truth, scores),
            plain_error=metrics.calibration_error(truth, scores, balanced=False),
            reliability=np.transpose(metrics.reliability(truth, scores)).tolist(),
            plain_reliability=np.transpose(metrics.reliability(truth, scores, False)).tolist(),
        ),
    )


def milk10k_figures(task: Task) -> tuple[dict[str, Estimate], None]:
    """The leaderboard's figure, for a task whose scores are a submission's columns."""
    resampler = Resampler(task.groups, task.weights)
    columns = enumerate(task.scores.T)
    f1s = [resampler.outcomes(task.truth == n, column > 0.5).f() for n, column in columns]
    baseline = _blind_f1(np.bincount(task.truth) / len(task.truth))
    return {"macro_f1": Estimate(defined_mean(np.transpose(f1s)), baseline, len(task.rows))}, None


def _blind_f1(shares: np.ndarray) -> float:
    """The macro F1 of calling every class every time."""
    return float(np.mean((2 * shares / (1 + shares))[shares > 0]))


def answers(task: Task) -> np.ndarray:
    """Each image's top class. A tie with the true class goes to its rival."""
    scores, true = task.scores.copy(), (np.arange(len(task.truth)), task.truth)
    scores[true] = np.nextafter(scores[true], -1)
    top = scores.argmax(axis=1)
    return np.where(metrics.true_ranks(task.truth, task.scores) == 1, task.truth, top)


def malignancy_figures(task: Task) -> tuple[dict[str, Estimate], MalignancyFigures]:
    exact, resampled = Resampler(task.groups, task.weights).rankings(task.truth, task.scores)
    specificity = recentred(*(each.specificity_at(SENSITIVITY) for each in (exact, resampled)))
    headlines = {
        "malignant_auc": Estimate(recentred(exact.auc(), resampled.auc()), 0.5, len(task.rows)),
        "malignant_specificity": Estimate(specificity, 1 - SENSITIVITY, len(task.rows)),
    }
    figures = MalignancyFigures(n=len(task.rows), malignant=task.truth.sum(), roc=_curve(exact))
    return headlines, figures


def tag_figures(task: Task) -> tuple[dict[str, Estimate], TagFigures]:
    assert task.predicted is not None
    resampler = Resampler(task.groups, task.weights)
    outcomes = [
        resampler.outcomes(*tag) for tag in zip(task.truth.T, task.predicted.T, strict=True)
    ]
    counts = task.truth.sum(axis=0)
    rates = np.array([[np.nan_to_num(o.precision()), o.sensitivity(), o.f()] for o in outcomes])
    rates[counts == 0] = np.nan
    macro = defined_mean(rates.transpose(1, 2, 0))  # (3, 1 + resamples)

    def as_rates(n: int, values: np.ndarray) -> TagRates:
        return TagRates(n=n, precision=values[0, 0], recall=values[1, 0], f=values[2, 0])

    tagged = int(task.truth.any(axis=1).sum())
    by_frequency = np.broadcast_to(np.argsort(np.argsort(counts)), task.truth.shape)
    all_on = ratio(2 * counts, np.where(counts > 0, counts + len(task.rows), 0))
    headlines = {
        "tag_map": Estimate(
            resampler.mean(metrics.average_precisions(task.truth, task.scores)),
            metrics.mean_average_precision(task.truth, by_frequency),
            tagged,
        ),
        "tag_macro_f": Estimate(macro[2], float(defined_mean(all_on)), len(task.rows)),
    }
    tags = dict(zip(task.names, map(as_rates, counts, rates, strict=True), strict=True))
    return headlines, TagFigures(tags=tags, macro=as_rates(len(task.rows), macro), tagged=tagged)


def _mean(classes: dict[str, ClassFigures]) -> Detection:
    names = list(Detection.model_fields)
    values = [[getattr(each, name) for each in classes.values() if each.n] for name in names]
    return Detection(**dict(zip(names, defined_mean(np.array(values, float)), strict=True)))


def _curve(ranking: Ranking) -> Curve:
    """Enough points of the ROC curve to draw it, or none where it is undefined."""
    false, true = ranking.roc()
    if np.isnan(false[0] + true[0]):
        return []
    kept = np.unique((false + true).searchsorted(np.linspace(0, 2, _CURVE_POINTS)))
    return list(zip(false[kept].tolist(), true[kept].tolist(), strict=True))
