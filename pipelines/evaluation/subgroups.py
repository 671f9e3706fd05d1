"""Dividing cases by sex, age band, site and the columns that the user names."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from dermray.errors import UserError
from dermray.vocabulary.patient import site_lineage

MAX_SUBGROUPS = 200  # of one column
NOT_RECORDED = "not recorded"
_AGE_BANDS = {0: "under 30", 30: "30-44", 45: "45-59", 60: "60-74", 75: "75 and over"}


def subgroups(
    cases: pd.DataFrame, among: np.ndarray, by: Sequence[str]
) -> Iterator[tuple[str, str, np.ndarray]]:
    """Each subgroup's column, value and mask: by sex, age band and site, then as asked."""
    columns = {
        "sex": cases["sex"],
        "age": pd.cut(cases["age"], [*_AGE_BANDS, np.inf], False, list(_AGE_BANDS.values())),
        "site": cases["site"].map(
            {s: site_lineage(s)[-1] for s in cases["site"].dropna().unique()}
        ),
    }
    columns = {
        name: values for name, values in columns.items() if name in by or values[among].count()
    }
    columns |= {name: cases[name] for name in by if name != "age"}
    if "tags" in columns:
        raise UserError("--by cannot take tags, as an image has several. Use --where tags=NAME.")
    for name, values in columns.items():
        if (count := values[among].nunique()) > MAX_SUBGROUPS:
            raise UserError(
                f"--by {name} gives {count:,} subgroups, and the limit is {MAX_SUBGROUPS}. "
                "Add a column of bands to the table, and name that."
            )
    for name, values in columns.items():
        codes, distinct = values.where(among).factorize(sort=True)
        order = np.argsort(pd.to_numeric(distinct.astype(str), errors="coerce"), stable=True)
        for code in [*order, -1]:
            if (mask := among & (codes == code)).any():
                yield name, NOT_RECORDED if code < 0 else str(distinct[code]), mask
