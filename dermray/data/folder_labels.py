"""Labels from one folder for each class."""

import pandas as pd

from dermray.data.cells import split_named
from dermray.data.vocabulary import is_unknown, name_key

_NOT_CLASSES = {"images", "image", "img", "imgs", "photos", "unlabeled", "unlabelled"}


def read_folders(images: pd.DataFrame) -> pd.DataFrame:
    """Each image's `label` and `split`, where its folders give them.

    The class is the first folder in which a source's paths differ, leaving aside those named
    train, val or test. Folders below it, such as one for each patient, mean nothing.
    """
    folders = images["path"].str.replace(r"/?[^/]*$", "", n=1, regex=True)
    keyed = pd.DataFrame({"source": images["source"].fillna(""), "folder": folders})
    meanings = []
    for source, distinct in keyed.drop_duplicates().groupby("source")["folder"]:
        parts = {folder: folder.split("/") if folder else [] for folder in distinct}
        names = {
            folder: [p for p in path if not split_named(p) and name_key(p) not in _NOT_CLASSES]
            for folder, path in parts.items()
        }
        level = _first_difference(list(names.values()))
        for folder, path in parts.items():
            label = None if level is None else next(iter(names[folder][level:]), None)
            splits = [split for split in map(split_named, path) if split]
            label = None if label is None or is_unknown(label) else label.strip()
            meanings.append((source, folder, label, splits[-1] if splits else None))
    found = pd.DataFrame(meanings, columns=["source", "folder", "label", "split"], dtype="str")
    if found["split"].nunique() < 2:  # a lone `train` folder only wraps the rest
        found["split"] = found["split"].where(found["split"] == "")
    return keyed.merge(found, how="left", on=["source", "folder"])[["label", "split"]]


def _first_difference(paths: list[list[str]]) -> int | None:
    for level in range(max(map(len, paths))):
        if len({path[level] for path in paths if len(path) > level}) > 1:
            return level
    return None
