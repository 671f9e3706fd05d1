"""What a search finds, and the second opinion that it amounts to."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dermray.vocabulary.diagnoses import lineage

MAX_K = 1000  # neighbours a query


@dataclass(frozen=True)
class Neighbor:
    """A case in an index. All but its distance is what the tables recorded, or None."""

    distance: float  # 1 - cosine, or Euclidean, as the index was built
    image_id: str
    path: str
    label: str | None
    malignant: bool | None
    confirmation: str | None  # how the diagnosis was confirmed, such as by histopathology
    tags: list[str] | None
    lesion_id: str | None
    patient_id: str | None
    age: float | None
    sex: str | None
    site: str | None
    source: str | None
    split: str | None
    digest: int  # names the image in any commit of the index; see `Index.thumbnail`

    @property
    def patient_summary(self) -> str:
        """Such as "60, female, face"."""
        age = None if self.age is None else f"{self.age:.3g}"
        return ", ".join(filter(None, [age, self.sex, self.site]))


@dataclass(frozen=True)
class Vote:
    """Both dictionaries are by diagnosis, with the winner first."""

    label: str
    shares: dict[str, float]  # they add up to 1
    counts: dict[str, int]  # of neighbours


class BalancedVoting:
    """Weighs a vote by how rare its diagnosis is in the index.

    Most neighbours of anything are nevi, where most cases are. The classifier is calibrated for
    equally likely classes, and this makes the vote answer the same question.
    """

    def __init__(self, label_counts: Mapping[str, int]) -> None:
        """Tables may spell a diagnosis differently; its commonest spelling stands for all."""
        self._names: dict[str, str] = {}
        self._cases: Counter[str] = Counter()
        for label, count in Counter(label_counts).most_common():
            self._cases[self._names.setdefault(lineage(label)[0], label)] += count

    def vote(self, neighbors: Sequence[Neighbor]) -> Vote | None:
        labels = [self._names.get(lineage(n.label)[0], n.label) for n in neighbors if n.label]
        if not (counts := Counter(labels)):
            return None
        weights = {label: count / max(1, self._cases[label]) for label, count in counts.items()}
        ranked = sorted(weights, key=lambda label: -weights[label])  # a tie goes to the nearest
        total = sum(weights.values())
        return Vote(
            label=ranked[0],
            shares={label: weights[label] / total for label in ranked},
            counts={label: counts[label] for label in ranked},
        )
