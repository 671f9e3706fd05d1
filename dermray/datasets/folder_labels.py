"""Labels from one folder for each class."""

import re

import pandas as pd

from dermray.images.archives import SUFFIXES
from dermray.tables.cells import split_named
from dermray.vocabulary import words
from dermray.vocabulary.diagnoses import is_standard

# Folders that only hold files: `images`, `HAM10000_images_part_1`, `batch 2`.
_CONTAINER = re.compile(r"(images?|imgs?|photos|unlabell?ed)$|(^|.* )(part|batch) ?\d+$")
_ARCHIVE = re.compile(rf"({'|'.join(map(re.escape, SUFFIXES))})(?=/|$)", re.IGNORECASE)


def read_folders(images: pd.DataFrame) -> pd.DataFrame:
    """Each image's `label` and `split`, where its folders give them.

    The class is the first folder in which a source's paths differ, leaving aside those named
    train, val or test, and those above standard diagnoses, as in `north/mel`. Folders below the
    class mean nothing. An archive is a folder too: `mel.zip` holds `mel`.
    """
    folders = images["path"].str.replace(r"(^|/)[^/]*$", "", n=1, regex=True)
    keyed = pd.DataFrame({"source": images["source"].fillna(""), "folder": folders})
    found = keyed.drop_duplicates(ignore_index=True)
    names = found["folder"].map(lambda folder: list(filter(_may_be_class, _parts(folder))))
    levels = names.groupby(found["source"]).agg(_class_level)
    found["label"] = list(map(_class_at, names, found["source"].map(levels)))
    # A source's only folder wraps its images, unless other sources have a class of that name.
    alone = found["source"].map(levels) < 0
    found["label"] = found["label"].where(found["label"].isin(found["label"][~alone]))
    found["split"] = (found["source"] + "/" + found["folder"]).map(_split_of)
    joined = keyed.merge(found, how="left", on=["source", "folder"])
    return joined[["label", "split"]].astype("str")


def _parts(folder: str) -> list[str]:
    return _ARCHIVE.sub("", folder).split("/")


def _may_be_class(folder: str) -> bool:
    is_container = _CONTAINER.match(" ".join(words(folder)))
    return bool(folder) and not is_container and not split_named(folder)


def _class_level(paths: pd.Series) -> int:
    """How deep the classes lie, or -1 where the paths never differ."""
    depths = range(max(map(len, paths)))
    names = {level: {path[level] for path in paths if len(path) > level} for level in depths}
    differing = [level for level in depths if len(names[level]) > 1]
    known = {level: sum(map(is_standard, names[level])) for level in differing}
    first = min(differing, default=-1)
    if first < 0 or known[first]:
        return first
    for level in differing[1:]:
        # A folder that ends sooner is a class, as `healthy` is beside `lesion/mel`.
        all_reach = {path[first] for path in paths if len(path) > level} == names[first]
        if all_reach and 2 * known[level] > len(names[level]):
            return level
    return first


def _class_at(path: list[str], level: int) -> str | None:
    return path[level].strip() if -len(path) <= level < len(path) else None


def _split_of(folder: str) -> str | None:
    return next(filter(None, map(split_named, reversed(_parts(folder)))), None)
