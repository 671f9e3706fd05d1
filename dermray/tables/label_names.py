"""Merge several atlases' names for diagnoses into one taxonomy, as a table that people can edit."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher

import numpy as np
import pandas as pd

from dermray.console import counted, say
from dermray.errors import UserError, require_known
from dermray.storage.outputs import write_output
from dermray.tables.columns import check_chosen, find_layout
from dermray.tables.label_map import DECISIONS, FORMULA, LabelMap
from dermray.tables.options import TablePath, Tables
from dermray.tables.reading import Table, read_table
from dermray.tables.records import read_records
from dermray.vocabulary.diagnoses import plain_name
from dermray.vocabulary.spelling import (
    Stems,
    one_typo_apart,
    same_eponyms,
    spelling_keys,
    stems,
    unspaced,
)

RULES = ("safe", "paper")
_PAPER_THRESHOLD = 0.8


def merge_labels(
    tables: TablePath | Sequence[TablePath],
    reference: TablePath,
    *,
    rule: str = "safe",
    out: TablePath | None = None,
    columns: Mapping[str, str] | None = None,
) -> pd.DataFrame:
    """Map the diagnoses of `tables` onto those of `reference`.

    Args:
        rule: "safe" merges only spellings of one name, and proposes the paper's other matches.
            "paper" merges whatever has a similarity over 0.8, different diseases included.
        out: where to write the map as CSV, for `Tables(label_map=...)`.
        columns: `{"label": NAME}`, where a table leaves a doubt.

    Returns:
        `name`, `merged_into`, `similarity` (difflib's ratio) and `decision` for each name.
    """
    require_known("rule", rule, RULES)
    given = Tables(labels=tables, columns=columns or {})
    read = [(str(path), read_table(path)) for path in (reference, *given.paths("labels"))]
    check_chosen(given.columns, [rows for _, rows in read])
    known, *atlases = (_names(name, rows, given.columns) for name, rows in read)
    merges = merge_names([name for atlas in atlases for name in atlas], known, rule)
    if out is not None:
        escaped = merges.replace(f"^({FORMULA})", r"'\1", regex=True)
        write_output(out, escaped.to_csv(index=False, lineterminator="\n").encode())
    counts = merges["decision"].value_counts()
    tally = ", ".join(f"{counts.get(decision, 0):,} {decision}" for decision in DECISIONS)
    say(f"{counted(len(merges), 'name')}: {tally}.")
    if "proposed" in counts:
        say("A proposal has no effect until you change its decision to merged.")
    return merges


def _names(name: str, rows: pd.DataFrame, chosen: Mapping[str, str]) -> list[str]:
    text = [column for column in rows if rows[column].str.contains(r"\pL").any()]
    if len(text) == 1 and rows.shape[1] <= 2 and not chosen:  # a list of names, perhaps with counts
        return rows[text[0]].dropna().unique().tolist()
    layout = find_layout(rows, name, ["labels"], chosen)
    records = read_records(Table(name, rows), layout, LabelMap())
    if "label" not in records.values:
        raise UserError(f"{name} has no diagnoses. Name their column with --column label=NAME.")
    return records.values["label"].dropna().unique().tolist()


def merge_names(names: Sequence[str], reference: Sequence[str], rule: str = "safe") -> pd.DataFrame:
    nearest = _Nearest(reference)
    taxonomy = _Spellings()
    for name in reference:
        taxonomy.add(name)
    leftovers = _Spellings()  # two atlases may share a disease that the reference lacks
    rows = []
    for name in dict.fromkeys(names):
        if rule == "paper":
            rows.append(_row(name, nearest.find(name), "merged"))
        elif same := taxonomy.find(name) or leftovers.find(name):
            rows.append(_row(name, same, "merged"))
        else:
            rows.append(_row(name, nearest.find(name), "proposed"))
            leftovers.add(name)
    rows.sort(key=lambda row: row[0].lower())
    return pd.DataFrame(rows, columns=["name", "merged_into", "similarity", "decision"])


def _row(name: str, into: str | None, decision: str) -> tuple[str, str, float, str]:
    if into is None:
        return name, name, 1.0, "kept"
    return name, into, round(_similarity(name, into), 3), decision


def _similarity(name: str, other: str) -> float:
    return SequenceMatcher(None, name.lower(), other.lower()).ratio()


class _Nearest:
    """The paper's match: the reference name with the highest ratio, if that is over 0.8."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.letters = np.array([self._letters(name) for name in names]).reshape(-1, 64)
        self.lengths = self.letters.sum(axis=1)

    @staticmethod
    def _letters(name: str) -> np.ndarray:
        return np.bincount([ord(c) % 64 for c in name.lower()], minlength=64).astype(np.int16)

    def find(self, name: str) -> str | None:
        # Shared letters bound the ratio from above, which spares nearly all the slow comparisons.
        letters = self._letters(name)
        bound = 2 * np.minimum(self.letters, letters).sum(axis=1) / (self.lengths + letters.sum())
        near = [self.names[n] for n in np.flatnonzero(bound > _PAPER_THRESHOLD).tolist()]
        best = max(near, key=lambda other: _similarity(name, other), default=None)
        return best if best and _similarity(name, best) > _PAPER_THRESHOLD else None


class _Spellings:
    """Names, to be found again under another spelling."""

    def __init__(self) -> None:
        self.exact: dict[str, str] = {}
        self.by_key: dict[str, list[str]] = defaultdict(list)
        self.by_initials: dict[Stems, list[tuple[Stems, str]]] = defaultdict(list)

    def add(self, name: str) -> None:
        self.exact.setdefault(plain_name(name), name)
        self.exact.setdefault(unspaced(name), name)
        if words := stems(name):
            for key in spelling_keys(words):
                self.by_key[key].append(name)
            self.by_initials[tuple(word[:2] for word in words)].append((words, name))

    def find(self, name: str) -> str | None:
        if known := self.exact.get(plain_name(name)) or self.exact.get(unspaced(name)):
            return known
        words = stems(name)
        for key in sorted(spelling_keys(words) & self.by_key.keys()):
            for known in self.by_key[key]:
                if same_eponyms(name, known):
                    return known
        alike = self.by_initials[tuple(word[:2] for word in words)]
        slips = {
            other: known
            for other, known in alike
            if one_typo_apart(words, other) and same_eponyms(name, known)
        }
        return slips.popitem()[1] if len(slips) == 1 else None
