"""Train, validation and test splits that never part a patient, a lesion or copies of a photo."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from dermray.console import counted, say, warn
from dermray.datasets import SPLITS
from dermray.datasets.groups import group_ids, photo_ids
from dermray.errors import UserError, suggestion
from dermray.images.copies import find_copies
from dermray.vocabulary.diagnoses import narrower_label

_FREE, _TRAIN, _VALIDATION, _TEST = -1, 0, 1, 2


def link_copies(cases: pd.DataFrame, thumbnails: Sequence[bytes]) -> pd.DataFrame:
    """Add `copy_group`, which keeps a photo's edited copies on its side of any split."""
    linked = cases.assign(copy_group=find_copies(thumbnails, len(cases)).groups)
    if joined := int(group_ids(cases).max(initial=0) - group_ids(linked).max(initial=0)):
        say(
            f"Found {counted(joined, 'near copy', 'near copies')} that no id had linked. "
            "Copies stay on one side of the split."
        )
    return linked


def drop_copies(cases: pd.DataFrame) -> pd.DataFrame:
    """Keep each photo's first file, with what its copies add, and add `group` and `copies`.

    The groups are found first, so the lesions and patients of all the copies stay linked.
    `copies` holds the other files' hashes, as the model has in effect seen those too.
    """
    cases = cases.assign(group=group_ids(cases), copies=[()] * len(cases))
    if "sha256" not in cases:
        return cases
    photos = pd.Series(photo_ids(cases), cases.index)
    copied = photos.duplicated(keep=False)
    if not copied.any():
        return cases
    copies = cases[copied]
    by_file = copies.groupby(photos[copied].to_numpy(), sort=False)
    merged = by_file.first()  # each column's first value that is not missing
    merged["copies"] = [tuple(hashes.dropna().iloc[1:]) for _, hashes in by_file["sha256"]]
    if "label" in cases:
        for photo in merged.index[by_file["label"].nunique() > 1]:
            merged.loc[photo, "label"] = _agreed_label(by_file.get_group(photo))
    if "split" in cases:
        strictest = _ranks(copies["split"]).groupby(photos[copied].to_numpy(), sort=False).max()
        merged["split"] = strictest.map(dict(enumerate(SPLITS))).to_numpy()
    if "listed" in cases:
        merged["listed"] = by_file["listed"].any().to_numpy()
    first = ~photos.duplicated()
    merged.index = pd.Index(np.flatnonzero(copied & first))
    kept = pd.concat([cases.reset_index(drop=True)[~copied.to_numpy()], merged]).sort_index()
    say(f"Left out {counted(len(cases) - len(kept), 'copy', 'copies')} of other photos.")
    return kept.astype(cases.dtypes).set_axis(cases.index[kept.index])


def _agreed_label(copies: pd.DataFrame) -> str:
    labelled = copies.dropna(subset="label")
    label = labelled["label"].iloc[0]
    for other in labelled["label"]:
        if (label := narrower_label(label, other)) is None:
            names = labelled.get("path", labelled.index)
            both = " and ".join(f"{n} ({x})" for n, x in zip(names, labelled["label"], strict=True))
            raise UserError(f"Copies of a photo have different labels: {both}. Mend or remove one.")
    return label


def drop_rare(cases: pd.DataFrame, min_class_images: int, min_tag_images: int) -> pd.DataFrame:
    """Drop classes and tags that have too few images, and images left with neither; say which."""
    cases = cases.copy()
    counts = cases["label"].value_counts()
    rare = counts[counts < min_class_images]
    _report(rare, "class", "classes", min_class_images)
    lost = cases["label"].isin(rare.index)
    cases["label"] = cases["label"].mask(lost)
    if "tags" in cases:
        counts = cases["tags"].explode().value_counts()
        rare = counts[counts < min_tag_images]
        _report(rare, "tag", "tags", min_tag_images)
        if len(rare):
            common = set(counts.index) - set(rare.index)
            lost |= cases["tags"].notna()
            cases["tags"] = [
                [tag for tag in tags if tag in common] if common and annotated else None
                for tags, annotated in zip(cases["tags"], cases["tags"].notna(), strict=True)
            ]
        lost &= cases["tags"].isna()
    return cases[~(lost & cases["label"].isna())]


def _report(rare: pd.Series, noun: str, plural: str, least: int) -> None:
    if len(rare):
        names = ", ".join(f"{name} ({count})" for name, count in rare.head(30).items())
        more = ", ..." if len(rare) > 30 else ""
        warn(f"Dropped {counted(len(rare), noun, plural)} with under {least} images: {names}{more}")


def split_cases(
    cases: pd.DataFrame,
    *,
    validation: float = 0.1,
    test: float = 0.1,
    seed: int = 0,
    hold_out: tuple[str, str] | None = None,
) -> pd.Series:
    """Give each image "train", "validation" or "test", in about these shares of each class.

    The rows of `hold_out` (column, value), or else the user's own `split` column, are taken as
    given, and only the parts that they lack are drawn. A group that they would part goes whole
    to the later of its parts, so that nothing held out is trained on. A `parent_split` column says
    how an earlier model saw each image, and no group is drawn for a later part than that.
    """
    if min(validation, test) < 0 or validation + test >= 1:
        raise UserError(
            f"validation={validation} and test={test} must be shares that leave some to train on."
        )
    asked = _ranks(cases["split"]).to_numpy() if "split" in cases else np.full(len(cases), _FREE)
    if hold_out:
        held = _held_out(cases, *hold_out)
        if freed := int((~held & (asked == _TEST)).sum()):
            warn(
                f"hold_out replaces your test split, so {counted(freed, 'image')} of it may train."
            )
        asked = np.where(held, _TEST, np.where(asked == _TEST, _FREE, asked))
    groups = _Groups(cases, seed)
    parts = np.full(len(groups.sizes), _FREE)
    np.maximum.at(parts, groups.of_image, asked)
    if moved := int(((asked != _FREE) & (asked != parts[groups.of_image])).sum()):
        warn(
            f"Moved {counted(moved, 'image')} to validation or test, to stay with others of the "
            "same patient, lesion or photo."
        )
    if (learned := (parts == _VALIDATION) & (groups.last_part == _TRAIN)).any():
        parts[learned] = _TRAIN
        warn(
            f"Moved {counted(int(groups.sizes[learned].sum()), 'image')} from validation to train, "
            "as the model that this run learns from was trained on them."
        )
    if len(parts) and (parts > _TRAIN).all():
        raise UserError("The split leaves no image to train on. Hold out fewer.")
    return groups.draw(parts, validation, test)


def fold_splits(
    cases: pd.DataFrame, folds: int, *, validation: float = 0.1, seed: int = 0
) -> list[pd.Series]:
    """One split for each fold. Each image is "test" in exactly one of them.

    The user's own test split is in none, nor is anything of the same patient, lesion or photo.
    """
    if "split" in cases and (is_test := _ranks(cases["split"]).to_numpy() == _TEST).any():
        of_image = group_ids(cases)
        is_test = np.isin(of_image, of_image[is_test])
        say(f"Keeping your test split out of the folds: {counted(int(is_test.sum()), 'image')}.")
        cases = cases[~is_test]
    groups = _Groups(cases, seed)
    if not 2 <= folds <= len(groups.sizes):
        raise UserError(
            f"folds={folds} must be from 2 to {len(groups.sizes)}, the number of separate "
            "patients or lesions."
        )
    # Largest first, each group joins the fold that has least of its class, then least in all.
    fold_of = np.empty(len(groups.sizes), int)
    by_stratum = [[0] * folds for _ in range(groups.strata.max() + 1)]
    totals = [0] * folds
    for group in np.lexsort((groups.shuffled, -groups.sizes)):
        held = by_stratum[groups.strata[group]]
        fold_of[group] = fold = min(zip(held, totals, range(folds), strict=True))[2]
        held[fold] += int(groups.sizes[group])
        totals[fold] += int(groups.sizes[group])
    return [groups.draw(np.where(fold_of == n, _TEST, _FREE), validation, 0) for n in range(folds)]


def _ranks(split: pd.Series) -> pd.Series:
    """Positions in SPLITS, and _FREE for anything else."""
    return pd.Series(pd.Index(SPLITS).get_indexer(split), index=split.index)


def _held_out(cases: pd.DataFrame, column: str, value: str) -> np.ndarray:
    if column not in cases:
        raise UserError(f"No column {column!r} to hold out by. {suggestion(column, cases.columns)}")
    cells = cases[column].astype("str")
    held = (cells.str.casefold() == value.strip().casefold()).to_numpy()
    if not held.any():
        hint = suggestion(value, cells.dropna().unique())
        raise UserError(f"No image has {column}={value} to hold out. {hint}")
    return held


class _Groups:
    """The groups of a cases frame, each in the stratum of its rarest class, or else rarest tag."""

    def __init__(self, cases: pd.DataFrame, seed: int) -> None:
        self.index = cases.index
        self.of_image = group_ids(cases)
        self.sizes = np.bincount(self.of_image)
        self.last_part = np.full(len(self.sizes), _TEST)  # the last part that each may be drawn for
        if "parent_split" in cases:
            ranks = _ranks(cases["parent_split"]).replace(_FREE, _TEST)
            np.minimum.at(self.last_part, self.of_image, ranks.to_numpy())
        self.shuffled = np.random.default_rng(seed).permutation(len(self.sizes))
        labelled = cases.reindex(columns=["label", "tags"]).set_axis(self.of_image)
        self.labels = labelled["label"].dropna()
        tags = labelled["tags"].explode().dropna()
        self.strata = np.full(len(self.sizes), len(tags) + len(self.labels))
        for names, offset in ((tags, len(self.labels)), (self.labels, 0)):
            rarest_first = names.value_counts().sort_index().sort_values(kind="stable").index
            np.minimum.at(self.strata, names.index, rarest_first.get_indexer(names) + offset)
        self.strata = np.unique(self.strata, return_inverse=True)[1]

    def draw(self, given: np.ndarray, validation: float, test: float) -> pd.Series:
        """Fill in the parts that no group was given."""
        parts = given.copy()
        if _TEST not in given:
            # A class too small for all three parts needs validation more than test.
            parts[self._take(_TEST, parts == _FREE, test, spare=2 if validation else 1)] = _TEST
            validation /= 1 - (test if _TEST in parts else 0)
        if _VALIDATION not in given:
            pool = parts <= _TRAIN
            parts[self._take(_VALIDATION, pool, validation, spare=1)] = _VALIDATION
        parts[parts == _FREE] = _TRAIN
        self._keep_classes_in_train(parts, movable=given <= _TRAIN)
        return pd.Series(SPLITS, name="split").take(parts[self.of_image]).set_axis(self.index)

    def _take(self, part: int, pool: np.ndarray, share: float, spare: int) -> np.ndarray:
        """Groups with `share` of each stratum's images: at least one, but leaving `spare`."""
        if not share:
            return np.empty(0, int)
        groups = pd.DataFrame(
            {"stratum": self.strata, "size": self.sizes, "shuffled": self.shuffled}
        )[pool]
        wanted = share * groups.groupby("stratum")["size"].transform("sum")
        # A patient with more photos than the whole part wants is the last resort.
        groups["excess"] = groups["size"].where(groups["size"] > np.maximum(2 * wanted, 3), 0)
        groups["left"] = groups.groupby("stratum")["size"].transform("size")
        groups = groups.assign(wanted=wanted)[self.last_part[pool] >= part]
        groups = groups.sort_values(["excess", "shuffled"])
        strata = groups.groupby("stratum")["size"]
        fits = strata.cumsum() - groups["size"] / 2 <= groups["wanted"]
        taken = (fits | (strata.cumcount() == 0)) & (groups["left"] - strata.cumcount() > spare)
        return groups.index[taken].to_numpy()

    def _keep_classes_in_train(self, parts: np.ndarray, movable: np.ndarray) -> None:
        """A class can be drawn away whole where its patients have rarer classes too."""
        trained = self.labels[parts[self.labels.index] == _TRAIN].unique()
        absent = self.labels[~self.labels.isin(trained) & movable[self.labels.index]]
        parts[absent.drop_duplicates().index] = _TRAIN
