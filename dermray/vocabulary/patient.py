"""Age, sex and body site, from whatever a person or a table calls them."""

import re
from dataclasses import dataclass

from dermray.errors import UserError, suggestion
from dermray.vocabulary import Hierarchy, folded, is_unknown, load, name_key, words

MAX_AGE = 120

_NUMBER = r"\d+(?:[.,]\d+)?(?:e[+-]?\d+)?"
_AGE = re.compile(
    rf"(?:[>≥~+]|>=)?\s*(?P<low>{_NUMBER})\s*(?:\+|(?:-|\u2013|to)\s*(?P<high>{_NUMBER}))?\s*"
    r"(?:y|yo|y/o|yrs?|years?|(?P<months>mo|months?))?\.?(?: old)?"
)
_SEXES = {
    **dict.fromkeys(["m", "male", "man", "men", "boy", "masculine"], "male"),
    **dict.fromkeys(["f", "w", "female", "woman", "women", "girl", "feminine"], "female"),
    # Real answers, for which the network has no input.
    **dict.fromkeys(["u", "o", "x", "other", "diverse", "intersex", "nonbinary"]),
    **dict.fromkeys(["otherorunspecified", "prefernottosay"]),
}
_SITE_WORDS = load("qualifiers")["sites"]


def _site_key(text: str) -> str:
    return "".join(word for word in words(text) if word not in _SITE_WORDS["sides"])


_SITES = Hierarchy("sites", _site_key)
SITES = tuple(_SITES.terms)


@dataclass(frozen=True)
class Patient:
    """All that the network may know beside the photo. None is missing."""

    age: float | None = None  # years
    sex: str | None = None  # "male" or "female"
    site: str | None = None  # one of SITES

    @classmethod
    def parse(cls, age: object = None, sex: object = None, site: object = None) -> "Patient":
        """Read values as people type them. One that is not understood is a UserError."""
        return cls(parse_age(age), parse_sex(sex), parse_site(site))


def _text(value: object) -> str:
    """The value in lower case, or "" where it is missing (None, NaN and NA print as such)."""
    text = folded(str(value)).strip()
    return "" if is_unknown(text) or name_key(text) in ("none", "ageunknown") else text


def parse_age(value: object) -> float | None:
    """Years, from `45`, `45,5`, `85+`, `45 years` or a band such as `40-49` (its middle)."""
    if not (text := _text(value)):
        return None
    band = re.sub(r"^aged? |(?<=\d) (or|and) (above|over|older)$", "", text.replace("_", " "))
    if found := _AGE.fullmatch(band):
        low, high = (float(n.replace(",", ".")) for n in (found[1], found["high"] or found[1]))
        per_year = 12 if found["months"] else 1
        if low <= high <= MAX_AGE * per_year:
            return (low + high) / 2 / per_year
    raise UserError(f"{str(value)!r} is not an age. Give years, from 0 to {MAX_AGE}.")


def parse_sex(value: object) -> str | None:
    if not (text := _text(value)):
        return None
    if name_key(text) not in _SEXES:
        raise UserError(f"The sex {str(value)!r} is not understood. Give male, female or nothing.")
    return _SEXES[name_key(text)]


def parse_site(value: object) -> str | None:
    if not (text := _text(value)):
        return None
    if site := _site_named(text):
        return site
    # A region with its parts, as in `Head and neck::Head::Face` or `face (left cheek)`.
    levels = [_site_named(part) for part in re.split(r"[:,(>]", text) if _site_key(part)]
    for site in filter(None, levels):
        if set(levels) <= set(site_lineage(site)):
            return site
    raise UserError(f"The site {str(value)!r} is not understood. {suggestion(text, SITES)}")


def _site_named(text: str) -> str | None:
    left = words(text)
    for positions in [(), *_SITE_WORDS["positions"]]:  # a finer site falls back to its region
        left = [word for word in left if word not in positions]
        if site := _SITES.find(" ".join(left)):
            return site
    return None


def site_names() -> list[str]:
    """Every word or phrase for a place on the body."""
    return [*(name for name, _ in _SITES.names()), "left", "right"]


def site_lineage(site: str) -> tuple[str, ...]:
    """The site, then each broader one: ("hand", "upper extremity")."""
    return _SITES.lineage(_SITES.find(site) or site)


def narrower_site(first: str, second: str) -> str | None:
    """The more exact of two accounts of one spot, or None where they cannot both be true."""
    if first in site_lineage(second):
        return second
    if second in site_lineage(first):
        return first
    for one, other in ((first, second), (second, first)):
        overlaps = {o for s in site_lineage(one) for o in _SITES.terms[s].get("overlaps", ())}
        if overlaps.intersection(site_lineage(other)):
            return first
    return None
