"""The user's renaming of diagnoses and tags, as `--label-map` gives it."""

from collections.abc import Mapping
from difflib import get_close_matches

import pandas as pd

from dermray.console import counted, listed, warn
from dermray.errors import UserError
from dermray.tables.columns import columns_named
from dermray.tables.options import TablePath
from dermray.tables.reading import read_table
from dermray.vocabulary.diagnoses import plain_name

DECISIONS = ("merged", "proposed", "kept")
FORMULA = r"[=+\-@]"  # a spreadsheet would run a cell that starts so
_MOST_SHOWN = 8


class LabelMap:
    """Call it with a name to get the new one. Case and spacing do not count."""

    def __init__(self, targets: Mapping[str, str] | None = None) -> None:
        self._targets = targets or {}  # by `plain_name`
        self._renamed: dict[str, str] = {}  # every name that it was called with

    @classmethod
    def read(cls, path: TablePath | None) -> "LabelMap":
        """Only rows marked `merged` count. Without a path, the map renames nothing."""
        if not path:
            return cls()
        merges = _read_merges(path)
        return cls({name: _last_of_chain(name, merges, path) for name in merges})

    def __call__(self, name: str) -> str:
        if name not in self._renamed:
            self._renamed[name] = self._targets.get(plain_name(name), name)
        return self._renamed[name]

    @property
    def targets(self) -> set[str]:
        """The names that it gives."""
        return set(self._targets.values())

    def warn_of_unused(self) -> None:
        """Name the rows that renamed nothing so far. They may be misspelt, or for other tables."""
        seen_names = {plain_name(name): name for name in self._renamed}
        unused = [
            name
            for name, target in self._targets.items()
            if name not in seen_names and name != plain_name(target)
        ]
        if not (seen_names and unused):
            return
        unchanged = seen_names.keys() - self._targets.keys()

        def with_hint(name: str) -> str:
            nearest = get_close_matches(name, unchanged, n=1, cutoff=0.8)
            return f"{name!r} (did you mean {seen_names[nearest[0]]!r}?)" if nearest else repr(name)

        # Likely misspellings come first, as a long list is cut.
        shown = sorted(map(with_hint, unused), key=lambda text: not text.endswith(")"))
        warn(
            f"The label map has {counted(len(unused), 'name')} that no diagnosis or tag has: "
            f"{listed(shown, _MOST_SHOWN)}"
        )


def _read_merges(path: TablePath) -> dict[str, str]:
    table = read_table(path)
    found = [columns_named(table, name) for name in ("name", "merged_into", "decision")]
    if not (found[0] and found[1]):
        raise UserError(f"{path} is no label map: it needs the columns name and merged_into.")
    decisions = table[found[2][0]].str.lower() if found[2] else ["merged"] * len(table)
    names, targets = (
        table[c[0]].str.replace(f"^'({FORMULA})", r"\1", regex=True) for c in found[:2]
    )
    merges: dict[str, str] = {}
    for row, name, target, decision in zip(table.index, names, targets, decisions, strict=True):
        if decision not in DECISIONS:
            raise UserError(f"{path}, row {row}: the decision must be {', '.join(DECISIONS)}.")
        if decision != "merged":
            continue
        if pd.isna(name) or pd.isna(target):
            raise UserError(f"{path}, row {row}: a merged row needs both name and merged_into.")
        if plain_name(merges.setdefault(plain_name(name), target)) != plain_name(target):
            raise UserError(f"{path}, row {row}: {name!r} is merged into two names. Keep one.")
    return merges


def _last_of_chain(name: str, merges: dict[str, str], path: TablePath) -> str:
    """With A merged into B and B into C, A is C."""
    chain = [name]
    while (step := plain_name(merges[chain[-1]])) in merges and step != chain[-1]:
        if step in chain:
            raise UserError(f"{path}: {' and '.join(chain)} are merged into each other. Keep one.")
        chain.append(step)
    return merges[chain[-1]]
