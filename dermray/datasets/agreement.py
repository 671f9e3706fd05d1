"""One value for each image from all the rows that speak of it. True contradictions are errors."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dermray.console import say
from dermray.datasets.groups import lesion_codes, linked
from dermray.errors import UserError
from dermray.tables.records import TAG_SEPARATOR
from dermray.vocabulary.diagnoses import lineage, narrower_label, plain_name
from dermray.vocabulary.ids import id_key
from dermray.vocabulary.patient import narrower_site

# Two differing values become one, or None where they contradict each other.
Resolve = Callable[[Any, Any], Any]

_AGE_ROUNDING = 5  # ISIC gives ages in steps of five years, and all the oldest as 85
_OLDEST = 85


@dataclass(frozen=True)
class Claims:
    """What one table says about one field: `values[i]` is for `images[i]`."""

    table: str
    values: pd.Series  # indexed by the table's row numbers
    images: np.ndarray


def keep_first(first: Any, _second: Any) -> Any:
    return first


def _contradiction(_first: Any, _second: Any) -> None:
    return None


def _close_age(first: float, second: float) -> float | None:
    close = abs(min(first, _OLDEST) - min(second, _OLDEST)) < _AGE_ROUNDING
    return (second if second % _AGE_ROUNDING else first) if close else None


RESOLVERS: dict[str, Resolve] = {
    "malignant": _contradiction,
    "confirmation": keep_first,
    "age": _close_age,
    "sex": _contradiction,
    "site": narrower_site,
    "split": _contradiction,
    "source": keep_first,
}


def agreed(field: str, claims: Sequence[Claims], paths: pd.Series, resolve: Resolve) -> pd.Series:
    """The field's value for each of `paths`, missing where no row gives one."""
    values = pd.concat([c.values for c in claims], ignore_index=True)
    images = np.concatenate([c.images for c in claims])
    if np.bincount(images).max(initial=0) <= 1:  # one row for each image, so none can disagree
        rows = np.full(len(paths), -1)
        rows[images] = np.arange(len(images))
        return pd.Series(values.array.take(rows, allow_fill=True), dtype=values.dtype)
    codes, distinct = values.factorize()
    given = np.flatnonzero(codes >= 0)
    holder = np.full(len(paths), len(values))  # which claim each image's value comes from
    np.minimum.at(holder, images[given], given)
    result = np.append(codes, -1)[holder]
    known = distinct.tolist()

    @cache
    def resolved(first: int, second: int) -> int:
        if (value := resolve(known[first], known[second])) is None:
            return -1
        if value not in (known[first], known[second]):
            known.append(value)
            return len(known) - 1
        return first if value == known[first] else second

    for claim in given[codes[given] != result[images[given]]].tolist():
        image, code = images[claim], codes[claim]
        if code != result[image]:
            result[image] = resolved(result[image], code)
        if result[image] < 0:
            sides = (_described(claims, at) for at in (holder[image], claim))
            raise UserError(
                f"Rows contradict each other about the {field} of {paths.iloc[image]}: "
                f"{', but '.join(sides)}. Mend or remove one."
            )
        if result[image] == code:
            holder[image] = claim
    return pd.Series([*known, None], dtype=values.dtype).take(result).reset_index(drop=True)


def _described(claims: Sequence[Claims], position: int) -> str:
    for claim in claims:
        if position < len(claim.values):
            break
        position -= len(claim.values)
    value = str(claim.values.iloc[position]).replace(TAG_SEPARATOR, ", ")
    return f"{claim.table}, row {claim.values.index[position]} has {value!r}"


def agreed_labels(claims: Sequence[Claims], paths: pd.Series) -> pd.Series:
    """Diagnoses, with one spelling for each class: the commonest in the first table to have it."""
    labels = agreed("diagnosis", claims, paths, narrower_label)
    by_table = [c.values.value_counts().index.tolist() for c in claims]
    spelling = {lineage(name)[0]: name for names in by_table[::-1] for name in names[::-1]}
    present = labels.dropna().unique().tolist()
    # Where a table has only `akiec`, another's `AK` and `SCC` cannot be rival classes beside it.
    undivided: set[str] = set()
    for names in by_table:
        divided = {broader for name in names for broader in lineage(name)[1:]}
        undivided |= {lineage(name)[0] for name in names} - divided
    undivided &= {lineage(name)[0] for name in present}
    renamed = {}
    for name in present:
        term = next((t for t in reversed(lineage(name)) if t in undivided), lineage(name)[0])
        renamed[name] = spelling[term]
    changed = [f"{a} as {b}" for a, b in renamed.items() if plain_name(a) != plain_name(b)]
    if changed:
        say(f"Counted {'; '.join(changed[:10])}{'; ...' if len(changed) > 10 else ''}.")
    return labels.map(renamed).astype("str")


def agreed_tags(claims: Sequence[Claims], paths: pd.Series, one_a_row: Sequence[bool]) -> pd.Series:
    """Lists of tags. Tables add to each other, and must agree on the tags that they share.

    `one_a_row` says of each table whether it gives an image a row for each of its tags.
    """
    spelling: dict[str, str] = {}

    @cache
    def spelled(tag: str) -> str:
        return spelling.setdefault(plain_name(tag), tag)

    def names(joined: str) -> list[str]:
        return list(map(spelled, filter(None, joined.split(TAG_SEPARATOR))))

    def union_unless_on(disputed: set[str]) -> Resolve:
        def resolve(first: str, second: str) -> str | None:
            if disputed & (set(names(first)) ^ set(names(second))):
                return None
            return TAG_SEPARATOR.join(names(first) + names(second))

        return resolve

    tables_with: Counter[str] = Counter()
    whole = []
    for claim, adds_up in zip(claims, one_a_row, strict=True):
        written = pc.split_pattern(pa.array(claim.values), TAG_SEPARATOR)
        vocabulary = set(names(TAG_SEPARATOR.join(pc.list_flatten(written).unique().to_pylist())))
        tables_with.update(vocabulary)
        tags = agreed("tags", [claim], paths, union_unless_on(set() if adds_up else vocabulary))
        if len(claims) == 1:
            return _as_lists(tags, spelled)
        rows = claim.values.index
        whole.append(Claims(claim.table, tags.take(claim.images).set_axis(rows), claim.images))
    shared = {tag for tag, tables in tables_with.items() if tables > 1}
    return _as_lists(agreed("tags", whole, paths, union_unless_on(shared)), spelled)


def _as_lists(joined: pd.Series, spelled: Callable[[str], str]) -> pd.Series:
    """Each image's distinct tags in order, or None where it was not annotated."""
    written = pc.split_pattern(pa.array(joined.mask(joined == "")), TAG_SEPARATOR)
    tags = pc.list_flatten(written)
    spellings = tags.unique()
    names, ranks = np.unique([spelled(tag) for tag in spellings.to_pylist()], return_inverse=True)
    images = pc.list_parent_indices(written).to_numpy()
    pairs = np.sort(images * len(names) + ranks[pc.index_in(tags, spellings).to_numpy()])
    images, places = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], len(names))
    flat = names.astype(object)[places].tolist()
    bounds = images.searchsorted(np.arange(len(joined) + 1)).tolist()
    lists = pd.Series([flat[start:end] for start, end in pairwise(bounds)], dtype=object)
    return lists.where(joined.notna(), None)


def agreed_ids(field: str, claims: Sequence[Claims], paths: pd.Series) -> list[pd.Series]:
    """Each table's ids for the images. Tables may have their own names for one lesion."""
    return [agreed(field, [claim], paths, _same_id) for claim in claims]


def _same_id(first: str, second: str) -> str | None:
    return first if id_key(first) == id_key(second) else None


def one_id(namings: Sequence[pd.Series], patients: pd.Series | None = None) -> pd.Series:
    """The first id of each lesion or patient, also for images that only a later table names."""
    first = reduce(pd.Series.fillna, namings)
    if not any((other.notna() & (other != first)).any() for other in namings[1:]):
        return first
    same = linked(len(first), (lesion_codes(ids, patients) for ids in namings))
    return reduce(pd.Series.fillna, (ids.groupby(same).transform("first") for ids in namings))
