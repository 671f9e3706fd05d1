"""Decoded, colour-corrected photos kept on disk, so that no epoch repeats that work."""

import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path
from threading import get_ident
from typing import NamedTuple

import numpy as np
from PIL import Image

from dermray.console import progress
from dermray.errors import ImageError
from dermray.images.decoders import Decoders
from dermray.images.decoding import Photo, decode
from dermray.images.sources import ImageFile
from dermray.model.color_constancy import NO_GAINS, Gains, shades_of_gray
from dermray.model.runtimes import usable_cores
from dermray.model.spec import fingerprint, sha256
from dermray.model.views import decoding_side
from dermray.storage.locations import cache_folder, disk_faults

_SURVEYED = "surveyed"


class PhotoFacts(NamedTuple):
    sha256: str
    size: tuple[int, int]  # of the original
    gains: Gains


@dataclass(frozen=True)
class PhotoCache:
    """One run's photos on this machine. A worker on another machine fills its own as it goes."""

    run: str
    image_size: int
    color_constancy: bool

    @property
    def folder(self) -> Path:
        return cache_folder().path / "photos" / fingerprint(*astuple(self))

    def survey(self, files: list[ImageFile]) -> list[PhotoFacts | ImageError]:
        """Add every file, and return its facts or why it cannot be used."""
        decoders = Decoders(usable_cores())

        def attempt(file: ImageFile) -> PhotoFacts | ImageError:
            try:
                return self._add(file, decoders.decode)
            except ImageError as error:
                return error

        outcomes = []
        with (
            progress("Reading", len(files)) as advance,
            ThreadPoolExecutor(2 * usable_cores()) as pool,
        ):
            for outcome in pool.map(attempt, files):
                outcomes.append(outcome)
                advance(1)
        if self.folder.exists():
            (self.folder / _SURVEYED).touch()
        return outcomes

    @property
    def is_the_drivers(self) -> bool:
        return (self.folder / _SURVEYED).exists()

    def get(self, file: ImageFile, facts: PhotoFacts) -> Image.Image:
        if not self._path(facts.sha256).exists():
            facts = self._add(file, decode)  # the survey has shown it to be harmless
        return Image.fromarray(np.load(self._path(facts.sha256)))

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _add(self, file: ImageFile, decode: Callable[[bytes, int], Photo]) -> PhotoFacts:
        data = file.read()
        photo = decode(data, decoding_side(self.image_size))
        picture, gains = photo.image, NO_GAINS
        if self.color_constancy:
            picture, gains = shades_of_gray(picture)
        path = self._path(digest := sha256(data))
        partial = path.with_suffix(f".{os.getpid()}-{get_ident()}.npy")
        with disk_faults("write", self.folder):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            np.save(partial, np.asarray(picture))
            partial.replace(path)
        return PhotoFacts(digest, photo.size, gains)

    def _path(self, digest: str) -> Path:
        return self.folder / f"{digest}.npy"
