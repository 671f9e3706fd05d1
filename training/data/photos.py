"""Photos at their working size, colour-corrected and kept on disk for the length of a run."""

import io
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path
from threading import get_ident
from typing import NamedTuple

from PIL import Image

from dermray.console import progress
from dermray.errors import ImageError
from dermray.images.decoders import Decoders
from dermray.images.decoding import Photo, decode
from dermray.images.sources import ImageFile
from dermray.images.thumbnails import as_jpeg, shrink
from dermray.model.color_constancy import NO_GAINS, Gains, shades_of_gray
from dermray.model.runtimes import usable_cores
from dermray.model.spec import fingerprint, sha256
from dermray.model.views import decoding_side
from dermray.storage.locations import cache_folder, disk_faults
from dermray.training.data.masks import read_mask

_SURVEYED = "surveyed"
_JPEG_START = b"\xff\xd8"
_JPEG_QUALITY = 95
_MASK_SIDE = 256


class PhotoFacts(NamedTuple):
    sha256: str
    size: tuple[int, int]  # of the original
    gains: Gains
    thumbnail: bytes  # as RESULTS holds it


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
        return decode(self._path(facts.sha256).read_bytes()).image

    def mask(self, file: ImageFile, facts: PhotoFacts) -> Image.Image:
        """A small picture that is white on the lesion."""
        path = self._path(f"{facts.sha256}-mask")
        if not path.exists():
            mask = _shrunk(read_mask(file, facts.size), _MASK_SIDE)
            self._write(path, _encoded(mask, "PNG", compress_level=1))
        return Image.open(io.BytesIO(path.read_bytes()))

    def add_masks(self, files: list[ImageFile | None], photos: list[PhotoFacts]) -> None:
        """Read them all now, so that a bad one is named before training starts."""
        with ThreadPoolExecutor(usable_cores()) as pool:
            list(pool.map(lambda file, facts: file and self.mask(file, facts).size, files, photos))

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _add(self, file: ImageFile, decode: Callable[[bytes, int], Photo]) -> PhotoFacts:
        data = file.read()
        photo = decode(data, side := decoding_side(self.image_size))
        picture, gains = photo.image, NO_GAINS
        if self.color_constancy:
            picture, gains = shades_of_gray(picture)
        digest = sha256(data)
        # A small JPEG is kept as it is: saving it again could only make it larger and worse.
        if self.color_constancy or min(photo.size) > side or not data.startswith(_JPEG_START):
            data = _encoded(_shrunk(picture, side), "JPEG", quality=_JPEG_QUALITY, subsampling=0)
        self._write(self._path(digest), data)
        return PhotoFacts(digest, photo.size, gains, as_jpeg(shrink(photo.image)))

    def _write(self, path: Path, data: bytes) -> None:
        partial = path.with_suffix(f".{os.getpid()}-{get_ident()}")
        with disk_faults("write", self.folder):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            partial.write_bytes(data)
            partial.replace(path)

    def _path(self, name: str) -> Path:
        return self.folder / name


def _shrunk(picture: Image.Image, short_side: int) -> Image.Image:
    zoom = min(1, short_side / min(picture.size))
    size = round(picture.width * zoom), round(picture.height * zoom)
    return picture.resize(size, Image.Resampling.BICUBIC)


def _encoded(picture: Image.Image, kind: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()
