"""Labels from one folder for each class."""

import re
from collections import Counter, defaultdict
from functools import lru_cache

import pandas as pd

from dermray.images.containers import SUFFIXES
from dermray.tables.cells import split_named
from dermray.vocabulary import words
from dermray.vocabulary.diagnoses import is_standard

# Folders that only hold files: `images`, `HAM10000_images_part_1`, `batch 2`, `shard-0007`.
_WRAPPER = re.compile(
    r"(images?|imgs?|photos|unlabell?ed)$|(^|.* )(part|batch|shard|chunk) ?\d+$|.*\b\d+ of \d+$"
)
_NUMBERED_SHARD = re.compile(r"(^|[-_])\d{4,}\.(tar|parquet)$")  # `skin-000012.tar`
_JOINT = re.compile(r"(?<=[a-z0-9])(?=Train|Test|Val)|(?i:(?<=train)|(?<=test)|(?<=val))(?=\d)")
_FILLER = re.compile(r"v?\d+|of|set|data|split|input|images?|imgs?|part|batch|shard")
_ARCHIVE = re.compile(rf"({'|'.join(map(re.escape, SUFFIXES))})(?=/|$)", re.IGNORECASE)


def read_folders(images: pd.DataFrame) -> pd.DataFrame:
    """Each image's `label` and `split`, where its folders give them.

    The class is the first folder in which a source's paths differ, leaving aside those named
    for a split, and those above standard diagnoses, as in `north/mel`. Folders below the class
    mean nothing. An archive is a folder too: `mel.zip` holds `mel`.
    """
    folders = images["path"].str.replace(r"(^|/)[^/]*$", "", n=1, regex=True)
    keyed = pd.DataFrame({"source": images["source"].fillna(""), "folder": folders})
    found = keyed.drop_duplicates(ignore_index=True)
    paths = [[source, *folder.split("/")] for source, folder in found.itertuples(index=False)]
    splits, paths = _take_splits(paths)
    names = pd.Series([list(filter(_may_be_class, path[1:])) for path in paths], dtype=object)
    levels = names.groupby(found["source"]).agg(_class_level)
    found["label"] = list(map(_class_at, names, found["source"].map(levels)))
    # A source's only folder wraps its images, unless other sources have a class of that name.
    is_only = found["source"].map(levels) < 0
    found["label"] = found["label"].where(found["label"].isin(found["label"][~is_only]))
    found["split"] = splits
    joined = keyed.merge(found, how="left", on=["source", "folder"])
    return joined[["label", "split"]].astype("str")


def _take_splits(paths: list[list[str]]) -> tuple[list[str | None], list[list[str]]]:
    """Each path's innermost split, and its folders' names without the words that gave a split.

    A longer name, such as `skin_train`, gives a split only beside a folder that names another.
    So `patch test` stays a class, and `mel_train` beside `mel_test` is the class `mel`.
    Where each split has one folder, as `train_sep` has beside `valid`, those name no class.
    """
    siblings = defaultdict(set)
    for path in paths:
        for depth, folder in enumerate(path):
            siblings[tuple(path[:depth])].add(_split_and_rest(folder))
    rivals = {
        parent: Counter(split for split, _ in folders if split)
        for parent, folders in siblings.items()
    }
    splits, names = [], []
    for path in paths:
        innermost, kept = None, []
        for depth, folder in enumerate(path):
            split, rest = _split_and_rest(folder)
            beside = rivals[tuple(path[:depth])]
            counts = split and (not rest or len(beside) > 1)
            rest = rest if beside.total() > len(beside) or is_standard(rest) else ""
            innermost = split if counts else innermost
            name = rest if counts else _ARCHIVE.sub("", folder)
            kept.append("" if _NUMBERED_SHARD.search(folder) else name)
        splits.append(innermost)
        names.append(kept)
    return splits, names


@lru_cache(4096)
def _split_and_rest(folder: str) -> tuple[str | None, str]:
    """`skin_train_part_1` is ("train", "skin"). A source's name may have several folders."""
    name = _ARCHIVE.sub("", folder)
    if split := next(filter(None, map(split_named, reversed(name.split("/")))), None):
        return split, ""
    tokens = re.findall(r"[^\W_]+", _JOINT.sub(" ", name))
    named = {split for token in tokens if (split := split_named(token))}
    if len(named) != 1:  # `train_test_split` is neither
        return None, name
    place = next(place for place, token in enumerate(tokens) if split_named(token))
    after = [token for token in tokens[place + 1 :] if not _FILLER.fullmatch(token.lower())]
    return named.pop(), " ".join([*tokens[:place], *after])


def _may_be_class(folder: str) -> bool:
    return bool(folder) and not _WRAPPER.match(" ".join(words(folder)))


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
