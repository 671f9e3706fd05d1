"""What sites, diagnoses and columns are called across sources. The names are in the TOML files."""

import re
import tomllib
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

_UNKNOWN = frozenset(
    {"", "unknown", "unk", "na", "nan", "null", "missing", "notknown", "notavailable"}
    | {"notrecorded", "notspecified", "unspecified", "notgiven", "notapplicable"}
)


def folded(text: str) -> str:
    """Without case, and with one form of each character, such as 4 for its full-width twin."""
    return unicodedata.normalize("NFKC", text).casefold()


def words(text: str) -> list[str]:
    """The words of a name, without case or punctuation."""
    return re.findall(r"[^\W_]+", folded(text))


def name_key(text: str) -> str:
    """What the spellings of one name share: `Image ID`, `image_id` and `ImageID` agree."""
    return "".join(words(text))


def is_unknown(text: str) -> bool:
    """Whether a cell only says that the value is not known: `unknown`, `N/A`, `?`, `-`."""
    return name_key(text) in _UNKNOWN and "+" not in text


@cache
def load(name: str) -> dict[str, Any]:
    return tomllib.loads((files(__name__) / f"{name}.toml").read_text("utf-8"))


@dataclass(frozen=True)
class Hierarchy:
    """Terms, each with its other names (`aliases`) and perhaps a broader term (`parent`)."""

    terms: dict[str, dict[str, Any]]
    key: Callable[[str], str]
    by_key: dict[str, str]

    @classmethod
    def read(cls, name: str, key: Callable[[str], str]) -> "Hierarchy":
        terms = load(name)
        names = ((alias, term) for term in terms for alias in (term, *terms[term]["aliases"]))
        return cls(terms, key, {key(alias): term for alias, term in names})

    def find(self, text: str) -> str | None:
        return self.by_key.get(self.key(text))

    def lineage(self, term: str) -> tuple[str, ...]:
        """The term, then each broader one."""
        parent = self.terms.get(term, {}).get("parent")
        return (term, *self.lineage(parent)) if parent else (term,)
