"""The standard diagnoses: their names across sources, their hierarchy, and which are malignant."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from dermray.vocabulary import folded, words
from dermray.vocabulary.diagnosis_parts import DIAGNOSES, is_in_doubt, parts_of

if TYPE_CHECKING:
    import pandas as pd

_VERDICTS = {True: "Malignant", False: "Benign"}
_LEFTOVERS = {term: e["excludes"] for term, e in DIAGNOSES.terms.items() if "excludes" in e}


class _Meaning(NamedTuple):
    lineage: tuple[str, ...]
    malignant: bool | None = None
    is_standard: bool = False


def is_standard(label: str) -> bool:
    """Whether it names one diagnosis of the vocabulary, or a subtype of one."""
    return _meaning(label).is_standard


def display_name(label: str) -> str:
    """`mel` is "Melanoma". A name that says more than the vocabulary's stays as it is."""
    return term if (term := lineage(label)[0]) in DIAGNOSES.terms else label


def plain_name(label: str) -> str:
    """A name without its case and spacing. Signs stay, as `CD30+` is not `CD30-`."""
    return " ".join(folded(label).replace("_", " ").split()).rstrip(".")


def lineage(label: str) -> tuple[str, ...]:
    """The class that a label names, then each broader one. Spellings of a class share the first."""
    return _meaning(label).lineage


def is_malignant(label: str) -> bool | None:
    """None for a name that is not understood, and for one that pathologists leave open."""
    return _meaning(label).malignant


@lru_cache(maxsize=65536)
def _meaning(label: str) -> _Meaning:
    return _meaning_of_levels(label) or _meaning_of_parts(label) or _Meaning((plain_name(label),))


def _meaning_of_term(term: str) -> _Meaning:
    terms = DIAGNOSES.lineage(term)
    return _Meaning(terms, DIAGNOSES.terms[terms[-1]].get("malignant"), is_standard=True)


def _meaning_of_levels(label: str) -> _Meaning | None:
    """The ISIC Archive's whole path, such as `Benign::Cysts::Milium`."""
    first, *levels = re.split("::|:(?! )", label)
    if not levels or DIAGNOSES.find(first) not in (*_VERDICTS.values(), "Indeterminate"):
        return None
    is_doubted = any(is_in_doubt(level) and not is_standard(level) for level in levels)
    if is_doubted or {True, False} <= set(map(is_malignant, [first, *levels])):
        return _Meaning((plain_name(label),))
    for level in reversed(levels):
        if is_standard(level) and is_malignant(first) in (None, is_malignant(level)):
            found = _meaning(level)
            own = () if level == levels[-1] else (plain_name(label),)
            return found._replace(lineage=own + found.lineage)
    return None


def _meaning_of_parts(label: str) -> _Meaning | None:
    if (parts := parts_of(label)) is None:
        return None
    # In `benign nevus`, the verdict adds nothing.
    terms = [term for term in parts.terms if term not in _VERDICTS.values()] or [*parts.terms]
    verdicts = {_meaning_of_term(term).malignant for term in parts.terms}
    if len(verdicts) > 1 or (parts.needs_cancer and verdicts != {True}):
        return None
    lineages = sorted(map(DIAGNOSES.lineage, terms), key=len)
    found = lineages[-1]
    if is_mixed := "or" in words(label) or not set(terms) <= set(found):
        found = tuple(term for term in found if all(term in other for other in lineages))
        is_mixed = not found or found[0] not in terms
    if is_mixed or parts.has_details:
        found = (plain_name(label), *found)
    elif parts.qualifiers:
        found = (" ".join([*parts.qualifiers, found[0]]), *found)
    return _Meaning(found, verdicts.pop(), is_standard=len(terms) == 1)


@lru_cache(maxsize=65536)
def _covering(label: str) -> tuple[str, ...]:
    """Every class that holds the label, narrowest first, down to benign or malignant."""
    (own, *broader), malignant, is_one_diagnosis = _meaning(label)
    preferred = {DIAGNOSES.terms.get(term, {}).get("prefers") for term in (own, *broader)}
    covering = (own, *sorted(broader, key=lambda term: term not in preferred))
    if malignant is None or _VERDICTS[malignant] in covering:
        return covering
    leftovers = [
        term
        for term, others in _LEFTOVERS.items()
        if is_one_diagnosis and is_malignant(term) == malignant
        if not any(other in covering or own in lineage(other) for other in others)
        if not DIAGNOSES.terms.get(lineage(label)[-1], {}).get("vague")
    ]
    return (*covering, *leftovers, _VERDICTS[malignant])


def narrower_label(first: str, second: str) -> str | None:
    """The more exact of two diagnoses of one lesion, or None where they cannot both be true."""
    if _is_kind_of(first, second):
        return first
    return second if _is_kind_of(second, first) else None


def _is_kind_of(label: str, other: str) -> bool:
    if lineage(other)[0] in _covering(label):
        return True
    # Subtypes can be stacked: `invasive melanoma, superficial spreading` is an `invasive melanoma`.
    is_related = bool(set(lineage(label)) & set(lineage(other)))
    return is_related and is_standard(label) and set(words(other)) < set(words(label))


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
