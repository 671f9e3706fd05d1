"""A written diagnosis, taken apart into standard terms and the qualifiers beside them.

Every word must be accounted for. One that is not could reverse the meaning, as `mimic` does.
"""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from dermray.vocabulary import Hierarchy, folded, load, words
from dermray.vocabulary.patient import site_names
from dermray.vocabulary.spelling import Stems, stems

_Name = tuple[Counter[str], str]  # its stems, and the term that it stands for

_MOST_WORDS = 24
_MOST_TERMS = 3
_WORDS = load("qualifiers")["diagnoses"]
_SIGN, _DOUBT, _DETAIL, _ORIGIN, _ATYPIA = (
    re.compile("|".join(_WORDS[kind]))
    for kind in ("signs", "doubts", "details", "origins", "atypia")
)


def _key(text: str) -> str:
    return "".join(w for w in words(text) if w != "nos").replace("ae", "e").replace("oe", "e")


DIAGNOSES = Hierarchy("diagnoses", _key)


class Parts(NamedTuple):
    terms: tuple[str, ...]
    qualifiers: Stems = ()
    has_details: bool = False  # such as a thickness or an origin
    needs_cancer: bool = False  # whether the rest is true only of a malignant term


def is_in_doubt(label: str) -> bool:
    text = folded(label).replace("_", " ").strip()
    return bool(_SIGN.search(text) or _DOUBT.search(_DETAIL.sub(" ", text)))


def parts_of(label: str) -> Parts | None:
    """The reading with the fewest terms, or None where a word is unknown or casts doubt."""
    text = folded(label).replace("_", " ").strip()
    if term := DIAGNOSES.find(label):
        return None if _SIGN.search(text) else Parts((term,))
    if is_in_doubt(label):
        return None
    text, details = _DETAIL.subn(" ", text)
    text, origins = _ORIGIN.subn(" ", text)
    left = _stems(text)
    if len(left) > _MOST_WORDS or not _known_stems().issuperset(left):
        return None
    names = [(name, term) for name, term in _names() if name.keys() <= set(left)]
    for count in range(1, _MOST_TERMS + 1):
        for terms, rest in _choices(Counter(left), names, count):
            unexplained = _without_phrases(rest, "subtypes")
            if not _without_phrases(rest, "malignant_subtypes", "subtypes"):
                qualifiers = tuple(sorted(rest.elements()))
                needs_cancer = bool(unexplained or origins or _ATYPIA.search(text))
                return Parts(terms, qualifiers, bool(details or origins), needs_cancer)
    return None


def _choices(
    left: Counter[str], names: list[_Name], count: int
) -> Iterator[tuple[tuple[str, ...], Counter[str]]]:
    """Each way to take so many terms from these words, longest first, with the words left over."""
    if not count:
        yield (), left
        return
    for place, (name, term) in enumerate(names):
        if name.keys() <= left.keys():
            for others, rest in _choices(left - name, names[place:], count - 1):
                yield (term, *others), rest


def _without_phrases(left: Counter[str], *kinds: str) -> set[str]:
    phrases = (phrase for kind in kinds for phrase in _phrases(kind))
    return set(left).difference(*(phrase for phrase in phrases if phrase <= left.keys()))


def _stems(text: str) -> Stems:
    spelled = re.sub(r"[^\W\d_]+", lambda w: _WORDS["abbreviations"].get(w[0], w[0]), folded(text))
    return tuple(stem for stem in stems(spelled) if stem not in _fillers())


@cache
def _fillers() -> set[str]:
    return set(stems(" ".join(_WORDS["fillers"])))


@cache
def _names() -> list[_Name]:
    """Every name of every term, longest first."""
    names = [(Counter(_stems(name)), term) for name, term in DIAGNOSES.names()]
    return sorted(names, key=lambda entry: -entry[0].total())


@cache
def _phrases(kind: str) -> list[frozenset[str]]:
    phrases = _WORDS[kind] + (site_names() if kind == "subtypes" else [])
    return [frozenset(_stems(phrase)) for phrase in phrases]


@cache
def _known_stems() -> set[str]:
    named = (name for name, _ in _names())
    return set().union(*named, *_phrases("subtypes"), *_phrases("malignant_subtypes"))
