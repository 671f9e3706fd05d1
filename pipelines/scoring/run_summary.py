"""What a scoring run did: for the person watching, for a scheduler, and for Prometheus."""

import platform
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distributions

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, computed_field

from dermray import __version__
from dermray.console import counted, duration, say, warn
from dermray.pipelines.scoring.provenance import Absent
from dermray.results import Results
from dermray.vocabulary.patient import Patient

SUMMARY_FILE = "_summary.json"
_LIBRARIES = ("ray", "openvino", "torch", "timm", "pillow", "pyarrow")


class ScoreSummary(BaseModel, frozen=True):
    """What a run did, and what RESULTS now holds for the images in the source."""

    images: int
    scored: int
    errors: int
    first_tries: int  # those that were scored and had not failed before
    new_errors: int  # among those
    vanished: int  # stored rows whose image is gone; pruned if that was asked for
    out_of_reach: int = 0  # stored rows whose folder or share is away, which are never pruned
    erased: int = 0  # files in the source that were left out, as `erase` had covered them
    unused: dict[str, int] = {}  # by metadata field, the images whose value the model cannot use
    stage_seconds: dict[str, float]
    finished: float  # seconds since the epoch
    model: str
    backend: str  # "none" if there was nothing to score
    versions: dict[str, str]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def seconds(self) -> float:
        return sum(self.stage_seconds.values())

    @computed_field  # type: ignore[prop-decorator]
    @property
    def images_a_second(self) -> float:
        return self.scored / self.seconds

    def for_prometheus(self) -> bytes:
        """Gauges in the text format, as node_exporter and the Pushgateway take them."""
        from prometheus_client import CollectorRegistry, Gauge, Info, generate_latest

        registry = CollectorRegistry()

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"dermray_score_{name}", meaning, labels, registry=registry)

        gauge("images", "Images in the source").set(self.images)
        gauge("scored_images", "Images that the run scored").set(self.scored)
        gauge("error_images", "Images in the source that have an error row").set(self.errors)
        gauge("new_error_images", "Those that failed first in this run").set(self.new_errors)
        gauge("vanished_images", "Stored rows whose image is gone").set(self.vanished)
        gauge("out_of_reach_images", "Stored rows whose folder is away").set(self.out_of_reach)
        gauge("images_per_second", "Over the whole run").set(self.images_a_second)
        gauge("finished_timestamp_seconds", "When the run ended").set(self.finished)
        stages = gauge("stage_seconds", "Time by stage", "stage")
        for stage, seconds in self.stage_seconds.items():
            stages.labels(stage).set(seconds)
        about = {"model": self.model, "backend": self.backend, **self.versions}
        Info("dermray_score", "What the run used", registry=registry).info(about)
        return generate_latest(registry)


class Stopwatch:
    """Gives each moment of a run to one stage."""

    def __init__(self, stage: str) -> None:
        self._stage, self._since = stage, time.monotonic()
        self._seconds: dict[str, float] = {}

    def turn_to(self, stage: str) -> None:
        now = time.monotonic()
        self._seconds[self._stage] = self._seconds.get(self._stage, 0) + now - self._since
        self._stage, self._since = stage, now

    @contextmanager
    def aside(self, stage: str) -> Iterator[None]:
        earlier = self._stage
        self.turn_to(stage)
        yield
        self.turn_to(earlier)

    def read(self) -> dict[str, float]:
        self.turn_to(self._stage)
        return dict(self._seconds)


def versions() -> dict[str, str]:
    """Read from the packages' records, as importing them would take seconds."""
    found = {name: each.version for name in _LIBRARIES for each in distributions(name=name)}
    return {"dermray": __version__, "python": platform.python_version(), **found}


def count_unused(results: Results, paths: pa.ChunkedArray) -> dict[str, int]:
    """By metadata field, how many of these images have a value that the model cannot use."""
    fields = ["age", "sex", "site"]
    rows = results.read(["path", *fields])
    patients = rows.filter(pc.is_in(rows["path"], paths)).group_by(fields)
    unused: Counter[str] = Counter()
    for row in patients.aggregate([([], "count_all")]).to_pylist():
        for field in results.spec.unused(Patient(*(row[name] for name in fields))):
            unused[field] += row["count_all"]
    return dict(sorted(unused.items()))


def describe(results: Results, paths: pa.ChunkedArray) -> pa.ChunkedArray:
    """Say what was found in these images, and return those that could not be read."""
    rows = results.read(["path", "label", "unfamiliar", "views", "error", "precision"])
    rows = rows.filter(pc.is_in(rows["path"], paths))
    tally = pc.value_counts(rows["label"].drop_null()).to_pylist()
    if labels := Counter({entry["values"]: entry["counts"] for entry in tally}).most_common(10):
        say("Labels: " + ", ".join(f"{label} {count:,}" for label, count in labels))
        say(f"Views spent: {pc.mean(rows['views']).as_py():.1f} an image")
    if unfamiliar := pc.sum(rows["unfamiliar"]).as_py():
        say(f"Unlike the training data: {counted(unfamiliar, 'image')}")
    usual = results.manifest.precision
    if others := pc.sum(pc.not_equal(rows["precision"], usual)).as_py():
        say(f"At fp32, on machines without {usual}: {counted(others, 'image')}")
    if failed := rows.filter(rows["error"].is_valid()):
        warn(f"Could not read {counted(len(failed), 'file')}; the `error` column has each reason:")
        for row in failed[-5:].to_pylist():  # the latest
            warn(f"  {row['path']}: {row['error']}")
    return failed["path"]


def report(summary: ScoreSummary, absent: Absent, prune: bool, out: object) -> None:
    """The last lines of a run."""
    if summary.vanished:
        outcome = "were pruned" if prune else "are kept; --prune removes them"
        say(f"The rows of {counted(summary.vanished, 'image')} no longer in the source {outcome}.")
    if summary.out_of_reach:
        warn(
            f"Kept the rows of {counted(summary.out_of_reach, 'image')} that may only be out of "
            f"reach, such as {absent.out_of_reach[0]}. If they are gone for good, delete their "
            "emptied folder, broken link or damaged archive, and run with --prune."
        )
    for field, count in summary.unused.items():
        warn(f"Unused: the model cannot use the {field} of {counted(count, 'image')}.")
    if summary.erased:
        warn(f"Left out {counted(summary.erased, 'erased image')} that the source still holds.")
    current = summary.images - summary.scored
    skipped = f" ({current:,} more were up to date)" if current else ""
    say(f"Scored {counted(summary.scored, 'image')} in {duration(summary.seconds)}{skipped}: {out}")
