"""Which column of a table plays which role. A doubt is an error, never a guess."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import pandas as pd

from dermray.data.cells import yes_or_no
from dermray.data.diagnoses import is_standard
from dermray.data.vocabulary import load, name_key, words
from dermray.errors import UserError, suggestion

_NAMES = load("columns")
_TRUTH_ROLES = {"labels": {"label", "malignant"}, "tags": {"tags"}, "metadata": set()}


@dataclass(frozen=True)
class Layout:
    """How a table is laid out. A role has several columns where they are levels or flags."""

    roles: dict[str, list[str]]
    flags: pd.DataFrame  # the yes/no columns as 1, 0 or NaN; a role that uses them is one-hot

    def is_flags(self, role: str) -> bool:
        names = self.roles[role]
        return (len(names) > 1 or role == "tags") and all(name in self.flags for name in names)

    def __str__(self) -> str:
        def shown(names: list[str]) -> str:
            return (
                ",".join(names) if len(names) <= 9 else f"{names[0]}...{names[-1]} ({len(names)})"
            )

        return "  ".join(f"{role}={shown(names)}" for role, names in self.roles.items())


def columns_named(table: pd.DataFrame, typed: str) -> list[str]:
    """The table's columns among those that the user typed, with commas between them."""
    by_key = {name_key(name): name for name in table}
    if typed in table or ("," in typed and name_key(typed) in by_key):
        return [typed if typed in table else by_key[name_key(typed)]]
    return [by_key[key] for key in map(name_key, typed.split(",")) if key and key in by_key]


def check_chosen(chosen: Mapping[str, str], tables: Collection[pd.DataFrame]) -> None:
    """Each name given with `--column` must be in some table."""
    for role, typed in chosen.items():
        if any(typed in table for table in tables):
            continue
        for name in filter(None, typed.split(",")):
            if not any(columns_named(table, name) for table in tables):
                hint = suggestion(name, dict.fromkeys(c for table in tables for c in table))
                raise UserError(f"--column {role}={typed}: no table has a column {name!r}. {hint}")


def find_layout(
    table: pd.DataFrame, name: str, kinds: Collection[str], chosen: Mapping[str, str]
) -> Layout:
    """Give columns their roles. `kinds` says how the table was given: labels, tags or metadata."""
    wanted = set().union(*(_TRUTH_ROLES[kind] for kind in kinds))
    if "labels" in kinds and "tags" in chosen:
        wanted.add("tags")
    settled = {role: columns_named(table, typed) for role, typed in chosen.items()}
    taken = {column for columns in settled.values() for column in columns}
    free = table[[column for column in table if column not in taken]]
    roles = {}
    for role in _NAMES["roles"]:
        if (role in ("label", "malignant", "tags") and role not in wanted) or chosen.get(role) == "":
            continue
        if columns := settled.get(role) or _recognised(free, role, name):
            roles[role] = columns
    if "image" not in chosen and "lesion" in roles and _is_vague(roles.get("image"), "image"):
        del roles["image"]
    if "malignant" in roles and "label" not in chosen and _is_vague(roles.get("label"), "label"):
        del roles["label"]  # ISIC 2020's `target` repeats `benign_malignant`

    open_roles = [role for role in ("label", "tags") if role in wanted]
    needs_flags = any(role not in roles or settled.get(role) for role in open_roles)
    used = {c for role, columns in roles.items() if role not in open_roles for c in columns}
    flags = _flags(table.drop(columns=list(used))) if needs_flags else table[[]]
    findings = [c for c in flags if _may_be_finding(c) and c not in taken]
    if "label" in wanted and "label" not in roles and chosen.get("label") != "":
        if classes := _one_hot(flags[findings]):
            roles["label"] = classes
        elif "malignant" not in roles:
            raise UserError(
                f"{name} has no column that is clearly the diagnosis. Name it with --column "
                f"label=NAME, or one-hot columns with label=A,B. It has: {_listed(table)}."
            )
    if "tags" in kinds and "tags" not in roles:
        roles["tags"] = [c for c in findings if c not in roles.get("label", ()) and flags[c].any()]
        if not roles["tags"]:
            raise UserError(
                f"{name} has no columns that are clearly tags. Name them with --column tags=A,B. "
                f"It has: {_listed(table)}."
            )
    return Layout(roles, flags)


def withdrawn_rows(table: pd.DataFrame) -> pd.Series:
    """Rows that the annotators marked as not to be used, as SkinCon's are."""
    names = table[columns_named(table, ",".join(_NAMES["flags"]["withdrawn"]))]
    return _flags(names).eq(1).any(axis=1)


def _recognised(table: pd.DataFrame, role: str, name: str) -> list[str]:
    levels = columns_named(table, ",".join(_NAMES["levels"].get(role, ())))
    if any(table[level].notna().any() for level in levels):
        return levels
    for tier in _NAMES["roles"][role]:
        keys = set(map(name_key, tier))
        found = [c for c in table if name_key(c) in keys and table[c].notna().any()]
        # Two names for one image, such as its id and its file, are no doubt.
        if role != "image" and any(not table[c].equals(table[found[0]]) for c in found[1:]):
            raise UserError(
                f"{name}: the {role} could be {' or '.join(map(repr, found))}. "
                f"Choose with --column {role}=NAME."
            )
        if found:
            return found[:1]
    return []


def _is_vague(columns: list[str] | None, role: str) -> bool:
    return bool(columns and name_key(columns[0]) in _NAMES["roles"][role][-1])


def _flags(table: pd.DataFrame) -> pd.DataFrame:
    parsed = {column: yes_or_no(table[column]) for column in table}
    return pd.DataFrame({c: v for c, v in parsed.items() if v is not None}, index=table.index)


def _may_be_finding(column: str) -> bool:
    text = " ".join(words(column))
    excluded = (*_NAMES["flags"]["not_findings"], *_NAMES["flags"]["withdrawn"])
    return not re.search(rf"\b({'|'.join(excluded)})\b", text)


def _one_hot(flags: pd.DataFrame) -> list[str]:
    """The columns that give each row one class, if the table has such a set."""
    standard = [column for column in flags if is_standard(column)]
    for columns in (standard, list(flags)):
        marked = flags[columns].dropna(how="all")
        if len(columns) > 1 and marked.sum(axis=1).eq(1).all():
            return columns
    # Standard names leave no doubt, even if some rows have no class or (an error) two.
    others = [c for c in flags if c not in standard and name_key(c) not in ("unk", "unknown")]
    return list(flags) if len(standard) > 1 and not flags[others].any(axis=None) else []


def _listed(table: pd.DataFrame) -> str:
    return ", ".join(table.columns[:30]) + (", ..." if table.shape[1] > 30 else "")
