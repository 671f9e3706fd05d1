"""Which images belong together: those of one patient, of one lesion, or of one photo."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from dermray.vocabulary.ids import id_keys
from dermray.vocabulary.isic_ids import AUGMENTED_SUFFIX, isic_ids


def group_ids(cases: pd.DataFrame) -> np.ndarray:
    """Number the groups from 0, in order of appearance. Images that anything links share one.

    The links are `patient_id`, `lesion_id`, `sha256`, an `image_id` that names the original, the
    `copy_group` that `find_copies` gave, and an earlier `group`. Any may be absent.
    """
    keys = [_codes(cases[name]) for name in ("copy_group", "group") if name in cases]
    if "patient_id" in cases:
        keys.append(id_codes(cases["patient_id"]))
    if "lesion_id" in cases:
        keys.append(lesion_codes(cases["lesion_id"], cases.get("patient_id")))
    if "image_id" in cases:
        keys.append(original_codes(cases["image_id"]))
    return linked(len(cases), [*keys, *_photo_keys(cases)])


def original_codes(image_ids: pd.Series) -> np.ndarray:
    """A number for each photo that augmented copies are named after, or -1."""
    names = image_ids.astype("str")
    is_copy = names.str.contains(AUGMENTED_SUFFIX).to_numpy(bool)
    if not is_copy.any():
        return np.full(len(names), -1)
    codes = _codes(names.str.replace(AUGMENTED_SUFFIX, "", regex=True))
    return np.where(np.isin(codes, codes[is_copy]), codes, -1)


def photo_ids(cases: pd.DataFrame) -> np.ndarray:
    """Number the photos from 0. Files with the same bytes or the same ISIC id are one photo."""
    return linked(len(cases), _photo_keys(cases))


def _photo_keys(cases: pd.DataFrame) -> list[np.ndarray]:
    keys = [_codes(cases["sha256"])] if "sha256" in cases else []
    if "image_id" in cases:
        keys.append(_codes(isic_ids(cases["image_id"])))
    return keys


def lesion_codes(lesions: pd.Series, patients: pd.Series | None) -> np.ndarray:
    """A number for each lesion, or -1. Two patients' "lesion 1" are two lesions.

    Where an image's patient is unknown it may be any of them, so there the id alone counts.
    """
    lesion = id_codes(lesions)
    if patients is None:
        return lesion
    patient = id_codes(patients)
    patient[np.isin(lesion, lesion[patient < 0])] = -1
    return np.where(lesion < 0, -1, pd.factorize(lesion * (len(patient) + 1) + patient + 1)[0])


def linked(count: int, keys: Iterable[np.ndarray]) -> np.ndarray:
    """Connected components of `count` rows, where rows with an equal code (not -1) are linked."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = [np.empty((2, 0), int)]
    for codes in keys:
        rows = np.flatnonzero(codes >= 0)
        anchor = np.empty(codes.max(initial=-1) + 1, int)
        anchor[codes[rows]] = rows
        edges.append(np.stack([rows, anchor[codes[rows]]]))
    ends = np.concatenate(edges, axis=1)
    graph = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), shape=(count, count))
    return pd.factorize(connected_components(graph, directed=False)[1])[0]


def id_codes(ids: pd.Series) -> np.ndarray:
    """A number for each patient or lesion, however its id is spelled, or -1."""
    return _codes(id_keys(ids))


def _codes(values: pd.Series) -> np.ndarray:
    return values.factorize()[0].astype(np.int64)
