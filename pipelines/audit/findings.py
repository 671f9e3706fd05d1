"""What an audit found. `--json` prints this."""

from typing import Literal

from pydantic import BaseModel, Field

Link = Literal["identical", "near-identical", "same original", "same lesion", "same patient"]


class Audited(BaseModel, frozen=True):
    """An image, with what is recorded about it."""

    path: str
    image_id: str
    side: str | None  # "results" or "against"; without --against, its split
    label: str | None
    lesion_id: str | None
    patient_id: str | None
    row: int = Field(exclude=True)  # through RESULTS, and on through the other


class Pair(BaseModel, frozen=True):
    link: Link
    first: Audited
    second: Audited
    similarity: float | None  # the correlation of their fine detail, where that is the link
    same_lesion: bool | None  # by their lesion ids, if both have one
    labels_conflict: bool

    @property
    def remarks(self) -> str:
        lesion = {True: "same lesion id", False: "different lesion ids", None: ""}[self.same_lesion]
        parts = [
            f"similarity {self.similarity:.2f}" if self.similarity else "",
            "" if self.link in ("same lesion", "same patient") else lesion,
            f"{self.first.label} against {self.second.label}" if self.labels_conflict else "",
        ]
        return ", ".join(filter(None, parts))


class Doubt(BaseModel, frozen=True):
    image: Audited
    suggested: str
    neighbors: list[Audited]  # those of the ten nearest other lesions that have that diagnosis


class Audit(BaseModel, frozen=True):
    images: int
    unreadable: int
    labelled: int  # images whose label was checked
    identified: int  # images with a lesion or patient id
    sides: list[str]  # between which leaks were sought, if there are two or more
    identical: list[Pair]  # each later copy with the first
    near_identical: list[Pair]  # as few as link each photo's copies
    leaks: list[Pair]  # one for each image that `second`, on an earlier side, gives away
    doubtful_labels: list[Doubt]
    notes: list[str]

    def tally(self) -> list[tuple[str, int | None]]:
        """How many findings there are of each kind, or None where nothing could be checked."""
        return [
            ("Images leaked across the split", len(self.leaks) if self.sides else None),
            ("Identical pairs", len(self.identical)),
            ("Near-identical pairs", len(self.near_identical)),
            ("Doubtful labels", len(self.doubtful_labels) if self.labelled else None),
        ]
