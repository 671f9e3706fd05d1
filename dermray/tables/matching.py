"""Which images each row of a table is about."""

import re
from collections.abc import Callable, Iterator
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dermray.errors import UserError
from dermray.tables.headers import IMAGE_SUFFIX
from dermray.vocabulary import words
from dermray.vocabulary.ids import id_keys
from dermray.vocabulary.isic_ids import isic_ids

Pairs = tuple[np.ndarray, np.ndarray]  # positions of rows, and of the image that each is about

_DECORATION = rf"(_downsampled)?({IMAGE_SUFFIX})?$"
# Label Studio's names: `/data/upload/1/93b885ad-a.jpg` and `/data/local-files/?d=photos/a.jpg`.
_UPLOADED = r"^(.*upload.*/)?[0-9a-f]{8}-([^/]+)$"
_URL = r"^(?:.*[?&]d=([^&]*).*|https?://([^?]*).*)$"


def match_names(
    names: pd.Series,
    images: pd.DataFrame,
    table: str,
    sources: pd.Series | None = None,
    folders: pd.Categorical | None = None,
) -> Pairs:
    """Match ids, file names or paths to images: as written first, then more and more loosely.

    Args:
        sources: the table's own source column, which tells equal names in two sources apart.
        folders: where each row's table lies. A name is looked up in that folder first.
    """
    match = _Match(names, images, table, sources)
    if folders is not None and sources is None:
        match.join_beside(folders)
    bare = ~match.names.str.contains("/", regex=False)
    match.join(match.names[bare], images["image_id"])
    match.join_paths(_as_written)
    match.exclusive = True
    if match.is_open:
        match.names = _without_urls(match.names)
        match.join_paths(_loosely)
    if match.is_open and len(uploads := match.waiting[match.waiting.str.match(_UPLOADED)]):
        originals = _as_uploaded(uploads.str.replace(_UPLOADED, r"\2", regex=True))
        match.join(originals, _as_uploaded(_tails(images["path"], 1)), shortened=True)
    if match.is_open and not match.names.str.match(r"0\d").any():
        # A spreadsheet has turned the id 007 into 7, or 7.0.
        numbers = match.waiting[match.waiting.str.fullmatch(r"\d+(\.0)?")]
        if len(numbers):
            match.join(id_keys(numbers), id_keys(images["image_id"]))
    return match.pairs()


def file_stems(names: pd.Series) -> pd.Series:
    """What all ways to write an image's name share. Different images may share it too."""
    files = _tails(_without_urls(names.str.replace("\\", "/", regex=False)), 1)
    return _as_uploaded(files.str.replace(_UPLOADED, r"\2", regex=True))


def match_ids(ids: pd.Series, image_ids: pd.Series) -> Pairs:
    """Match a lesion's or a patient's row to each of its images."""
    rows, images = (
        pd.DataFrame({"id": id_keys(values).array, name: np.arange(len(values))}).dropna()
        for name, values in (("row", ids), ("image", image_ids))
    )
    pairs = rows.merge(images, on="id")
    return pairs["row"].to_numpy(), pairs["image"].to_numpy()


def _as_written(names: pd.Series) -> pd.Series:
    return names


def _loosely(names: pd.Series) -> pd.Series:
    composed = pd.Series(pc.utf8_normalize(pa.array(names), "NFC"), dtype="str")
    bare = composed.str.lower().str.replace(_DECORATION, "", n=1, regex=True)
    return bare.set_axis(names.index)


def _without_urls(names: pd.Series) -> pd.Series:
    if not (is_url := names.str.contains(r"^https?:|[?&]d=")).any():
        return names
    return names.mask(is_url, names[is_url].str.replace(_URL, r"\1\2", regex=True).map(unquote))


def _as_uploaded(names: pd.Series) -> pd.Series:
    """A web server keeps only a file name's letters, digits and a few signs."""
    return _loosely(names).str.replace(" ", "_").str.replace(r"[ -,/:-@\[-^`{-~]", "", regex=True)


def _folders_among(urls: pd.Index, paths: pd.Series) -> list[str | None]:
    """Each table's folder as the images' paths spell it, or None where no image lies beneath it."""
    if len(urls) == 1 and not paths.str.contains(urls[0].rpartition("/")[2], regex=False).any():
        return [None]
    known = {folder for parent in _parents(paths).unique() for folder in _upwards(parent)}
    tails = ((url[at + 1 :] for at, sign in enumerate(url) if sign == "/") for url in urls)
    return [next((tail for tail in each if tail in known), None) for each in tails]


def _parents(paths: pd.Series) -> pd.Series:
    return paths.str.replace(r"/?[^/]*$", "", n=1, regex=True)


def _upwards(folder: str) -> Iterator[str]:
    """`a/b`, then `a`."""
    while folder:
        yield folder
        folder = folder.rpartition("/")[0]


def _depths(paths: pd.Series) -> pd.Series:
    return pd.Series(pc.count_substring(pa.array(paths), "/").to_numpy() + 1, index=paths.index)


def _tails(paths: pd.Series, depth: int) -> pd.Series:
    """Each path's last `depth` parts."""
    parts = pc.split_pattern(pa.array(paths), "/", max_splits=depth, reverse=True)
    rest = pc.binary_join(pc.list_slice(parts, 1), pa.scalar("/", pa.large_string()))
    tails = pd.Series(rest, dtype="str").set_axis(paths.index)
    return tails.where(_depths(paths) > depth, paths)


class _Match:
    """The pairs found so far. Each join takes only the rows that are still waiting."""

    def __init__(
        self, names: pd.Series, images: pd.DataFrame, table: str, sources: pd.Series | None
    ) -> None:
        self.written, self.images, self.table, self.sources = names, images, table, sources
        names = names.reset_index(drop=True).dropna().str.replace("\\", "/", regex=False)
        self.names = names.str.removeprefix("./")
        self.row_done = np.zeros(len(self.written), bool)
        self.image_done = np.zeros(len(images), bool)
        self.found = [(np.empty(0, int), np.empty(0, int))]
        # A loose match may not take an image that another row names exactly.
        self.exclusive = False
        self.by_source = False

    @property
    def waiting(self) -> pd.Series:
        return self.names[~self.row_done[self.names.index]]

    @property
    def is_open(self) -> bool:
        return len(self.waiting) > 0 and not (self.exclusive and self.image_done.all())

    def pairs(self) -> Pairs:
        rows, images = (np.concatenate(side) for side in zip(*self.found, strict=True))
        if self.by_source:  # then a row whose file is missing may not take another source's
            own = self.images["source"].iloc[images].to_numpy() == self._sources_of(rows)
            rows, images = rows[own], images[own]
        order = np.argsort(rows, kind="stable")
        return rows[order], images[order]

    def join_beside(self, folders: pd.Categorical) -> None:
        """Match each row among the images in its own table's folder, or in a folder within that."""
        paths = self.images["path"]
        own = _folders_among(folders.categories, paths)
        if len(own) > 1 and not any(own):  # each table may lie in a source of its own
            paths = (self.images["source"] + "/" + paths).fillna(paths)
            own = _folders_among(folders.categories, paths)
        if not any(own):
            return
        of_rows = pd.Series(pd.array(own, "str").take(folders.codes))[self.names.index].dropna()
        parents, tables = _parents(paths), set(own)
        nearest = {
            parent: next((folder for folder in _upwards(parent) if folder in tables), None)
            for parent in parents.unique()
        }
        names = of_rows + "/" + self.names[of_rows.index]
        for known in (paths, parents.map(nearest).astype("str") + "/" + _tails(paths, 1)):
            self.join(names, known)
            self.exclusive = True
            if self.is_open:
                self.join(_loosely(names), _loosely(known))
        # Where names repeat from folder to folder, one whose file is missing takes no other.
        self.exclusive = bool(self.images["image_id"].duplicated(keep=False)[self.image_done].any())
        self.row_done[of_rows.index] |= self.exclusive

    def join_paths(self, spell: Callable[[pd.Series], pd.Series]) -> None:
        """A row's path may start above the image's own, or below it."""
        if not self.is_open:
            return
        names, paths = spell(self.waiting), spell(self.images["path"])
        full = (spell(self.images["source"]) + "/" + paths).fillna(paths)
        depths = _depths(names)
        if spell is _as_written:
            self.join(names, paths)
        for depth in depths.unique():
            self.join(names[depths == depth], _tails(full, depth))
        nested = names[depths > 1]
        if spell is _as_written or nested.empty:
            return
        is_nested = self.names.index[_depths(self.names) > 1]
        for known in (full, paths, _tails(paths, 1)):
            known_depths = _depths(known)
            for depth in sorted(known_depths.unique(), reverse=True):
                self.join(_tails(nested, depth), known.where(known_depths == depth), shortened=True)
            if self.row_done[is_nested].any():
                break  # the table's folders are real, so a row in another folder is another image

    def join(self, keys: pd.Series, image_keys: pd.Series, shortened: bool = False) -> None:
        # Comparing lengths first is cheap, and often spares hashing every name to find no match.
        fits = keys.str.len().isin(image_keys.str.len().unique())
        keys = keys[fits & ~self.row_done[keys.index]]
        if keys.empty or (self.exclusive and self.image_done.all()):
            return
        both = pd.concat([image_keys, keys]).factorize()[0]
        image_codes, codes = both[: len(self.images)], both[len(self.images) :]
        named = np.flatnonzero(image_codes >= 0)
        files = np.bincount(image_codes[named], minlength=both.max() + 1)
        image_of = np.zeros(len(files), int)
        image_of[image_codes[named]] = named
        rows, single, several = keys.index.to_numpy(), files[codes] == 1, files[codes] > 1
        found = rows[single], image_of[codes[single]]
        if several.any():
            more = self._among_namesakes(rows[several], codes[several], image_codes)
            found = np.append(found[0], more[0]), np.append(found[1], more[1])
        if self.exclusive:
            free = ~self.image_done[found[1]]
            found = found[0][free], found[1][free]
        if shortened:
            self._check_one_path_each(*found)
        self.found.append(found)
        self.row_done[found[0]] = self.image_done[found[1]] = True

    def _check_one_path_each(self, rows: np.ndarray, images: np.ndarray) -> None:
        named = pd.DataFrame({"name": self.names[rows].array, "image": images}).drop_duplicates()
        twice = named[named.duplicated("image", keep=False)].sort_values("image", kind="stable")
        if len(twice):
            path = self.images["path"].iloc[twice["image"].iloc[0]]
            raise UserError(
                f"{self.table}: both {' and '.join(twice['name'].head(2))} could be the image "
                f"{path}. Give the folder above it as the source."
            )

    def _among_namesakes(self, rows: np.ndarray, codes: np.ndarray, of_image: np.ndarray) -> Pairs:
        """A name that fits several files is for them all if they are one photo, else for the one
        in the row's own source. Anything else is an error."""
        files = self.images.assign(code=of_image, image=np.arange(len(of_image)))
        files = files[np.isin(of_image, codes)]
        alone = ~files.duplicated(["code", "source"], keep=False)
        one_photo = alone & isic_ids(files["image_id"]).notna()
        if "sha256" in files:
            one_photo |= files["sha256"] == files.groupby("code")["sha256"].transform("first")
        one_photo = one_photo.groupby(files["code"]).transform("all")
        asking = pd.DataFrame({"row": rows, "code": codes, "source": self._sources_of(rows)})
        in_own_source = files[alone & ~one_photo].dropna(subset="source")
        in_own_source = asking.astype({"source": "str"}).merge(in_own_source, on=["code", "source"])
        self.by_source |= not in_own_source.empty
        pairs = pd.concat([asking.merge(files[one_photo], on="code"), in_own_source])
        unsettled = asking[~asking["row"].isin(pairs["row"])]
        if len(unsettled):
            row, code = unsettled["row"].iloc[0], unsettled["code"].iloc[0]
            fits = files[files["code"] == code]
            paths = fits["path"]
            if fits["source"].nunique() > 1:
                paths = fits["source"] + "/" + paths
            raise UserError(
                f"{self.table}, row {self.written.index[row]}: {self.written.iloc[row]!r} fits "
                f"{len(fits)} files ({', '.join(paths.head(3))}). Name the image by its path."
            )
        return pairs["row"].to_numpy(), pairs["image"].to_numpy()

    def _sources_of(self, rows: np.ndarray) -> np.ndarray | str | None:
        """The rows' own source, or else the one source that the table's path names."""
        if self.sources is not None:
            return self.sources.iloc[rows].to_numpy()
        path = f" {' '.join(words(self.table))} "
        named = [
            source
            for source in self.images["source"].dropna().unique()
            # A source has its parents in its name only where they tell it from another.
            if f" {' '.join(words(re.split('[/.]', source)[0]))} " in path
        ]
        return named[0] if len(named) == 1 else None
