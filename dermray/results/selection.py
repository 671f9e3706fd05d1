"""Where each column of a filter comes from: the user's tables, or else RESULTS."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

import numpy as np
import pandas as pd
import pyarrow as pa

from dermray.datasets.cases import CASE_COLUMNS, read_cases
from dermray.datasets.inner_fields import read_tables_or_shards
from dermray.errors import UserError, suggestion
from dermray.model.problems import PROBLEMS
from dermray.results.details import Cells, with_columns
from dermray.results.filters import OF_RESULTS, Filter, Where
from dermray.results.reader import Results
from dermray.results.schema import IDS, results_schema
from dermray.tables.options import KINDS, Tables
from dermray.vocabulary import name_key

_PREDICTIONS = {"predicted": "label", "predictedtag": "tags", "predictedtags": "tags"}
_DESCRIBED = ("age", "sex", "site")
_TYPES = {"age": pa.float64(), "malignant": pa.bool_(), "tags": pa.list_(pa.string())}


def resolve_filter(where: Where | Filter, results: Results, tables: Tables | None = None) -> Filter:
    """The filter with `results.` before each column that RESULTS must give, as no table has it."""
    where = Filter.parse(where)
    if not (asked := [name for name in where.columns if name not in CASE_COLUMNS]):
        return where
    stored = results_schema(results.spec).names
    by_key = {name_key(name): name for name in stored} | _PREDICTIONS | {"problem": "problems"}
    in_tables = _column_names(tables or Tables())
    keys_in_tables = set(map(name_key, in_tables))
    renamed = {}
    for name in (name for name in asked if name_key(name) not in keys_in_tables):
        bare = name.removeprefix(OF_RESULTS)
        column = bare if bare in stored else by_key.get(name_key(bare))
        if column is None:
            known = dict.fromkeys([*in_tables, *CASE_COLUMNS, "predicted", *stored])
            raise UserError(
                f"No table has a column {bare!r}, and nor has RESULTS. {suggestion(bare, known)}"
            )
        if column in ("embedding", "outline"):
            raise UserError(f"Cannot filter on {column!r}, which is a list of numbers.")
        renamed[name] = OF_RESULTS + column
    return where.renamed(renamed)


def matching_rows(
    results: Results,
    where: Where | Filter,
    tables: Tables | None = None,
    cases: pd.DataFrame | None = None,
) -> np.ndarray:
    """Whether each row of RESULTS passes.

    Args:
        cases: the tables joined to those rows, if the caller has them. `where` must then come from
            `resolve_filter`, and `cases` must have its `table_columns`.
    """
    if cases is None:
        where = resolve_filter(where, results, tables)
        cases = _recorded(results, tables or Tables(), where.table_columns)
    where = Filter.parse(where)
    for name, predicted in [("label", "predicted"), ("tags", "predicted_tag")]:
        if name in where.columns and len(cases) and cases[name].isna().all():
            raise UserError(
                f"--where {name}= asks what the tables record, and they record none. For the "
                f"model's answer, give --where {predicted}=."
            )
    return matching_cases(where, filter_cells(where, cases), results)


def matching_cases(
    where: Filter,
    cases: pa.Table,
    results: Results,
    rows: Cells | None = None,
    unchanged: Mapping[str, np.ndarray] = MappingProxyType({}),
    may_be_typo: bool = True,
) -> np.ndarray:
    """As `Filter.matches`, for cases that are these `rows` of RESULTS, or else all of them."""
    if asked := [name for name in where.columns if name not in where.table_columns]:
        columns = [name.removeprefix(OF_RESULTS) for name in asked]
        if lacking := [name for name in columns if name not in results.schema.names]:
            raise UserError(f"{results.folder} has no column {lacking[0]!r} to filter on.")
        stored = results.read(columns).rename_columns(asked)
        cases = with_columns(cases, stored if rows is None else stored.take(rows))
    known = {
        "label": results.spec.classes,
        "tags": results.spec.tags,
        "problems": PROBLEMS,
        "photo_type": ("dermoscopic", "clinical", "other"),
        "status": ("ok", "error"),
    }
    by_column = {OF_RESULTS + name: values for name, values in known.items()}
    return where.matches(cases, unchanged, may_be_typo, by_column)


def filter_cells(where: Filter, cases: pd.DataFrame) -> pa.Table:
    """The filter's columns of the tables, out of what `read_cases` gives."""
    columns = {"": pa.nulls(len(cases))}  # which keeps the length where there is no other
    for name in where.table_columns:
        cells = pa.array(cases[name], _TYPES.get(name), from_pandas=True)
        columns[name] = cells if name in _TYPES else cells.cast(pa.string())
    return pa.table(columns)


def _column_names(tables: Tables) -> list[str]:
    paths = dict.fromkeys(str(path) for kind in KINDS for path in tables.paths(kind))
    return [name for path in paths for part in read_tables_or_shards(path) for name in part.rows]


def _recorded(results: Results, tables: Tables, columns: Sequence[str]) -> pd.DataFrame:
    """The tables' account of each row, and where they have no cell, that of RESULTS."""
    if not columns:
        return pd.DataFrame(index=pd.RangeIndex(len(results)))
    images = results.read(["path", "image_id", "sha256", *IDS])
    folders_matter = bool({"label", "malignant", "split"} & set(columns))
    cases = read_cases(
        images, tables, folder_labels=folders_matter, extra=columns, listed_for=_DESCRIBED
    )
    stored = results.read([*_DESCRIBED, "split"]).to_pandas()
    for name in _DESCRIBED:
        cases[name] = cases[name].where(cases[f"listed_{name}"], stored[name])
    return cases.assign(split=stored["split"]) if cases["split"].isna().all() else cases
