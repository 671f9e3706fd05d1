"""Which column of a table plays which role. A doubt is an error, never a guess."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import chain

import pandas as pd

from dermray.console import listed
from dermray.errors import UserError, suggestion
from dermray.tables.cells import one_value, parse_column, parse_flag, parse_malignant, parse_split
from dermray.tables.flags import Flags, may_be_finding, one_hot_columns, tag_columns
from dermray.tables.headers import numbered_columns
from dermray.vocabulary import load, name_key
from dermray.vocabulary.diagnoses import is_standard
from dermray.vocabulary.isic_ids import isic_id

_NAMES = load("columns")
_MOST_SHOWN = 10  # columns of one role


@dataclass(frozen=True)
class Layout:
    """How a table is laid out. A role has several columns where they are levels or flags."""

    roles: dict[str, list[str]]
    flags: pd.DataFrame  # the yes/no columns as 1, 0 or NaN; a role that uses them is one-hot
    blank_roles: frozenset[str] = frozenset()  # those whose column is there, but wholly blank

    def is_flags(self, role: str) -> bool:
        names = self.roles[role]
        return (len(names) > 1 or role == "tags") and all(name in self.flags for name in names)

    def __str__(self) -> str:
        def shown(names: list[str]) -> str:
            more = f",... ({len(names)} columns)" if len(names) > _MOST_SHOWN else ""
            return ",".join(names[:_MOST_SHOWN]) + more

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
    table: pd.DataFrame,
    name: str,
    kinds: Collection[str],
    chosen: Mapping[str, str],
    needs_label: bool = True,
) -> Layout:
    """Give columns their roles. `kinds` says how the table was given: labels, tags or metadata."""
    if table.empty:
        raise UserError(f"{name} has no rows under its column names.")
    settled = {role: columns_named(table, typed) for role, typed in chosen.items()}
    free = _without(table, settled)
    found = _roles_by_name(free, name, _wanted_roles(kinds, chosen), settled)
    has_header = list(table) != numbered_columns(table.shape[1])
    if not has_header and found.get("split") == []:
        found["split"] = [c for c in free if _share_understood(free[c], _is_split) == 1][:1]

    blank_roles = frozenset(role for role in found if not found[role] and _has_blank(free, role))

    flags = Flags(table[[]])
    if found.get("label") == [] or (found.get("tags") == [] and "tags" in kinds):
        flags = Flags(_without(free, found).filter(filter(may_be_finding, free)))
    if found.get("label") == []:
        found["label"] = one_hot_columns(flags, name)
        is_explained = "label" in blank_roles or _says_malignant(table, found.get("malignant", []))
        if not found["label"] and not is_explained:
            others = _without(free, found | {"malignant": []})
            found["label"] = _diagnosis_column(others, has_header)
            if needs_label and not found["label"]:
                raise UserError(
                    f"{name} has no column that is clearly the diagnosis. Name it with --column "
                    f"label=NAME, or one-hot columns with label=A,B. It has: {listed(table)}."
                )
    if found.get("malignant") == [] and _is_isic_verdict(free, found.get("label", []), has_header):
        found["malignant"], found["label"] = found["label"], []
    if found.get("tags") == [] and "tags" in kinds:
        flags.check_clean(name, "tags")
        found["tags"] = tag_columns(_without(flags.clean, found), name)
        if not found["tags"]:
            raise UserError(
                f"{name} has no columns that are clearly tags. Name them with --column tags=A,B. "
                f"It has: {listed(table)}."
            )
    named = [c for role in ("label", "tags") for c in settled.get(role, ())]
    named_flags = Flags(table[list(dict.fromkeys(named))]).clean
    roles = {role: columns for role, columns in found.items() if columns}
    return Layout(roles, pd.concat([flags.clean, named_flags], axis=1), blank_roles)


def withdrawing_columns(table: pd.DataFrame) -> list[str]:
    return columns_named(table, ",".join(_NAMES["flags"]["withdrawn"]))


def withdrawn_rows(table: pd.DataFrame) -> pd.Series:
    """Rows marked as not to be used, with a yes (as in SkinCon) or with a reason."""
    withdrawn = pd.Series(False, index=table.index)
    for column in withdrawing_columns(table):
        marks, reasons = parse_column(table[column], parse_flag, "float32")
        withdrawn |= marks.eq(1) | table[column].isin(reasons)
    return withdrawn


def _without(table: pd.DataFrame, roles: Mapping[str, list[str]]) -> pd.DataFrame:
    return table.drop(columns=[c for columns in roles.values() for c in columns], errors="ignore")


def _wanted_roles(kinds: Collection[str], chosen: Mapping[str, str]) -> list[str]:
    unwanted = {role for role, typed in chosen.items() if not typed}
    if "labels" not in kinds:
        unwanted |= {"label", "malignant"}
    if "tags" not in kinds and not ("labels" in kinds and "tags" in chosen):
        unwanted.add("tags")
    return [role for role in _NAMES["roles"] if role not in unwanted]


def _roles_by_name(
    free: pd.DataFrame, name: str, roles: list[str], settled: Mapping[str, list[str]]
) -> dict[str, list[str]]:
    found = {role: settled.get(role) or _recognised(free, role, name) for role in roles}
    names_lesions = settled.get("lesion") or _has_tier(found, "lesion", slice(2))
    if names_lesions and not settled.get("image") and _is_vague(found, "image"):
        found["image"] = []  # beside `lesion_id`, an `id` is no image's
    if found.get("malignant") and not settled.get("label") and _is_vague(found, "label"):
        # ISIC 2020's `target` repeats `benign_malignant`.
        found["label"] = [c for c in found["label"] if c not in Flags(free[[c]]).clean]
    if _has_tier(found, "malignant", slice(1, None)):
        # ISIC 2024's `target` settles the rows whose first level is `Indeterminate`.
        found["malignant"] += list(Flags(free[columns_named(free, "target")]).clean)
    return found


def _is_isic_verdict(free: pd.DataFrame, label: list[str], has_header: bool) -> bool:
    """ISIC's challenges write malignancy as 0 or 1, under `target` or under no name at all."""
    if len(label) != 1 or label[0] not in free or (has_header and name_key(label[0]) != "target"):
        return False
    return any(map(isic_id, free.iloc[0].dropna())) and label[0] in Flags(free[label]).clean


def _recognised(table: pd.DataFrame, role: str, name: str) -> list[str]:
    levels = _levels(table, role)
    if levels and role == "site":
        return levels
    for tier in _NAMES["roles"][role][: 1 if levels else None]:
        keys = set(map(name_key, tier))
        found = [c for c in table if name_key(c) in keys and table[c].notna().any()]
        if role == "lesion":  # a column `lesion` may as well hold diagnoses
            found = [c for c in found if tier[0] == "lesion id" or _has_digits(table[c])]
        if not found:
            continue
        rivals = [c for c in (*found[1:], *levels[:1]) if not table[c].equals(table[found[0]])]
        # Two names for one image, such as its id and its file, are no doubt.
        if rivals and role != "image":
            raise UserError(
                f"{name}: the {role} could be {' or '.join(map(repr, [found[0], *rivals]))}. "
                f"Choose with --column {role}=NAME."
            )
        return found[:1]
    return levels


def _has_blank(table: pd.DataFrame, role: str) -> bool:
    names = [*chain(*_NAMES["roles"][role]), *_NAMES["levels"].get(role, ())]
    return any(table[column].isna().all() for column in columns_named(table, ",".join(names)))


def _levels(table: pd.DataFrame, role: str) -> list[str]:
    levels = columns_named(table, ",".join(_NAMES["levels"].get(role, ())))
    if role == "label" and levels:
        # Unless the first says benign or malignant, these are several raters' diagnoses.
        first = columns_named(table, "diagnosis 1")
        if first and not _says_malignant(table, first):
            return []
    return [level for level in levels if table[level].notna().any()]


def _says_malignant(table: pd.DataFrame, columns: list[str]) -> bool:
    return any(parse_column(table[c], parse_malignant, "boolean")[0].count() for c in columns)


def _has_digits(cells: pd.Series) -> bool:
    return bool(cells.str.contains(r"\d").any())


def _is_vague(found: Mapping[str, list[str]], role: str) -> bool:
    return _has_tier(found, role, slice(-1, None))


def _has_tier(found: Mapping[str, list[str]], role: str, tiers: slice) -> bool:
    keys = {name_key(name) for tier in _NAMES["roles"][role][tiers] for name in tier}
    return any(name_key(column) in keys for column in found.get(role, ()))


def _diagnosis_column(free: pd.DataFrame, has_header: bool) -> list[str]:
    """Where no column's name tells: the one that holds diagnoses, or else the second of two."""
    found = [column for column in free if _share_understood(free[column], _is_diagnosis) > 0.5]
    if not found and not has_header:
        found = list(free)[1:]
    return found if len(found) == 1 else []


def _share_understood(cells: pd.Series, test: Callable[[str], bool]) -> float:
    sample = cells.dropna().head(1000)
    return parse_column(sample, test, "boolean")[0].sum() / max(len(sample), 1)


def _is_diagnosis(text: str) -> bool:
    return is_standard(one_value(text) or "")


def _is_split(text: str) -> bool:
    return bool(parse_split(text))
