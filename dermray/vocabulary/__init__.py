"""What sites, diagnoses and columns are called across sources. The names are in the TOML files."""

import re
import tomllib
import unicodedata
from collections.abc import Callable, Iterator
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


class Hierarchy:
    """Terms, each with its other names (`aliases`), a broader term (`parent`) and `kinds`."""

    def __init__(self, name: str, key: Callable[[str], str]) -> None:
        entries = load(name)
        kinds = {k: {"parent": term} for term in entries for k in entries[term].get("kinds", ())}
        self.terms: dict[str, dict[str, Any]] = entries | kinds
        self._key = key
        self._by_key = {key(name): term for name, term in self.names()}

    def names(self) -> Iterator[tuple[str, str]]:
        """Every name, with the term that it stands for."""
        for term, entry in self.terms.items():
            for name in (term, *entry.get("aliases", ())):
                yield name, term

    def find(self, text: str) -> str | None:
        return self._by_key.get(self._key(text))

    def lineage(self, term: str) -> tuple[str, ...]:
        """The term, then each broader one."""
        parent = self.terms.get(term, {}).get("parent")
        return (term, *self.lineage(parent)) if parent else (term,)
