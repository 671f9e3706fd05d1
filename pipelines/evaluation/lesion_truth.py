"""A row of truth for each lesion, out of the rows of its photos."""

from functools import cache

import numpy as np
import pandas as pd

from dermray.pipelines.lesions import Lesions
from dermray.vocabulary.diagnoses import narrower_label


def lesion_cases(photos: pd.DataFrame, lesions: Lesions) -> pd.DataFrame:
    """It adds `_conflict`, for a lesion whose photos have diagnoses that cannot all be true."""
    cases = lesions.described(photos.drop(columns=["sha256", "patient_id"]))
    labels, conflict = cases["label"], np.zeros(len(cases), bool)
    leading = labels.take(lesions.numbers).set_axis(photos.index)
    others = (photos["label"].notna() & photos["label"].ne(leading)).to_numpy(bool)
    narrower, agreed = cache(narrower_label), dict[int, str]()
    differing = zip(lesions.numbers[others], leading[others], photos["label"][others], strict=True)
    for lesion, first, label in differing:
        agreed[lesion] = narrower(agreed.get(lesion, first), label) or ""
        conflict[lesion] |= not agreed[lesion]
    if agreed:
        labels = pd.Series(agreed, dtype="str").reindex(labels.index).fillna(labels)
    benign, malignant = (
        lesions.count(photos["malignant"].eq(verdict).fillna(False)) > 0
        for verdict in (False, True)
    )
    conflict |= benign & malignant
    return cases.assign(
        label=labels.mask(conflict),
        malignant=cases["malignant"].mask(benign & malignant),
        _conflict=conflict,
        _chosen=lesions.count(photos["_chosen"]) > 0,
        _scored=lesions.count(lesions.weights > 0) > 0,
    )
