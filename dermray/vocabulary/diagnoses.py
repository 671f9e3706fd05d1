"""The standard diagnoses: their names across sources, their hierarchy, and which are malignant."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from dermray.vocabulary import Hierarchy, folded, words

if TYPE_CHECKING:
    import pandas as pd


def _diagnosis_key(text: str) -> str:
    return "".join(w for w in words(text) if w != "nos").replace("ae", "e").replace("oe", "e")


_DIAGNOSES = Hierarchy.read("diagnoses", _diagnosis_key)


def is_standard(label: str) -> bool:
    return _DIAGNOSES.find(label) is not None


def display_name(label: str) -> str:
    """`mel` is "Melanoma". A name outside the vocabulary stays as it is."""
    return _DIAGNOSES.find(label) or label


def plain_name(label: str) -> str:
    """A name without its case and spacing. Signs stay, as `CD30+` is not `CD30-`."""
    return " ".join(folded(label).replace("_", " ").split()).rstrip(".")


@lru_cache(maxsize=65536)
def lineage(label: str) -> tuple[str, ...]:
    """The class that a label names, then each broader one. Spellings of a class share the first."""
    return _DIAGNOSES.lineage(_DIAGNOSES.find(label) or plain_name(label))


def is_malignant(label: str) -> bool | None:
    """None for a name outside the vocabulary."""
    for term in lineage(label):
        if "malignant" in (entry := _DIAGNOSES.terms.get(term, {})):
            return entry["malignant"]
    return None


def _covering(label: str) -> tuple[str, ...]:
    """Every class that holds the label, narrowest first, down to benign or malignant."""
    malignant = is_malignant(label)
    verdict = () if malignant is None else ("Malignant" if malignant else "Benign",)
    own, *broader = lineage(label)
    preferred = {_DIAGNOSES.terms.get(term, {}).get("prefers") for term in lineage(label)}
    return (own, *sorted(broader, key=lambda term: term not in preferred), *verdict)


def narrower_label(first: str, second: str) -> str | None:
    """The more exact of two diagnoses of one lesion, or None where they cannot both be true."""
    if lineage(second)[0] in _covering(first):
        return first
    return second if lineage(first)[0] in _covering(second) else None


def map_to_classes(labels: "pd.Series", classes: Sequence[str]) -> "pd.Series":
    """Each label as the narrowest of a model's classes that covers it, or NA where none does.

    `SCC` is an `akiec`, but `akiec` is neither `AK` nor `SCC`: that would be a guess.
    """
    by_term = {lineage(name)[0]: name for name in reversed(classes)}
    by_name = {plain_name(name): name for name in classes} | {name: name for name in classes}

    def as_class(label: str) -> str | None:
        covering = (by_term[term] for term in _covering(label) if term in by_term)
        return by_name.get(label) or by_name.get(plain_name(label)) or next(covering, None)

    return labels.map({label: as_class(label) for label in labels.dropna().unique()}).astype("str")
