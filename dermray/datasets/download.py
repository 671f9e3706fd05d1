"""Fetches a public data set, resuming where it stopped, and checks what arrived."""

import os
import shlex
import time
import zipfile
import zlib
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException, IncompleteRead
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from dermray.console import progress, say
from dermray.errors import StorageError, UserError, no_such, require_known
from dermray.storage.locations import Location, cache_folder, disk_faults

ISIC_2018 = "https://isic-archive.s3.amazonaws.com/challenges/2018"
LICENCE = (
    "Licence: CC BY-NC 4.0, which allows no commercial use and asks for credit.\n"
    "Credit: HAM10000, ViDIR Group, Medical University of Vienna (Tschandl, Rosendahl and "
    "Kittler, doi:10.1038/sdata.2018.161), published by ISIC."
)

_PARTS = {"train": "Training", "val": "Validation", "test": "Test"}
_PAUSES = (0.5, 2, 5, 15)  # seconds before each retry; one that gains bytes starts them afresh
_CHUNK = 2**18


@dataclass(frozen=True)
class Download:
    images: Location  # a zip, which every command reads in place
    labels: Location
    lesions: Location | None  # only the training part says which images show one lesion

    def commands(self) -> list[str]:
        """What to run next. The held-out parts are for scoring, not for training on."""
        images, labels = shlex.quote(str(self.images)), shlex.quote(str(self.labels))
        if self.lesions:
            lesions = shlex.quote(str(self.lesions))
            return [f"dermray train {images} --labels {labels} --metadata {lesions} --out model"]
        return [
            f"dermray score {images} --model model --out results",
            f"dermray evaluate results --labels {labels}",
        ]


def download(
    dataset: str,
    out: str | os.PathLike[str] | Location,
    part: str = "train",
    *,
    mirror: str | None = None,
) -> Download:
    """Fetch one part of "isic2018" ("train", "val" or "test") into the folder `out`.

    Files that are already there are kept. `mirror` is a URL that serves the same file names.
    """
    if dataset.lower() != "isic2018":
        raise no_such("data set", dataset, ["isic2018"])
    require_known("part", part, _PARTS)
    base = (mirror or ISIC_2018).rstrip("/")
    if not base.startswith(("http://", "https://")):
        raise UserError(f"The mirror {mirror!r} must start with https:// or http://.")
    folder, stem = Location.of(out), f"ISIC2018_Task3_{_PARTS[part]}"

    labels = folder / f"{stem}_GroundTruth.csv"
    _obtain(f"{base}/{stem}_GroundTruth.zip", labels)
    lesions = folder / f"{stem}_LesionGroupings.csv" if part == "train" else None
    images = folder / f"{stem}_Input.zip"
    for file in filter(None, (lesions, images)):
        _obtain(f"{base}/{file.name}", file)
    return Download(images, labels, lesions)


def _obtain(url: str, target: Location) -> None:
    """Put the file at `url` in `target`; or the table inside, if a zip is to become a CSV."""
    if target.exists():
        if not _is_intact(target, target.name):
            raise UserError(f"{target} exists, but is not the data set's file. Move it away.")
        say(f"{target.name} is already there.")
        return
    name = url.rpartition("/")[2]
    staging = target.parent if target.is_local else cache_folder() / "downloads"
    partial, validator = staging / f".{name}.part", staging / f".{name}.version"
    _fetch_with_retries(url, partial.path, validator)
    if not _is_intact(partial, name, check_crcs=True):
        partial.delete()
        validator.delete()
        raise UserError(
            f"What {url} sent is not {name}: it is damaged, or is a web page such as a "
            "proxy's. Run again, or give another address with --mirror."
        )
    if name != target.name:
        target.write_bytes(_only_table(partial.path, url))
    elif target.is_local:
        with disk_faults("write", target):
            partial.path.replace(target.path)
    else:
        target.upload(partial.path)
    partial.delete()
    validator.delete()


def _fetch_with_retries(url: str, partial: Path, validator: Location) -> None:
    with disk_faults("write", partial):
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
    failures, furthest = 0, partial.stat().st_size
    while True:
        try:
            return _fetch(url, partial, validator)
        except (OSError, HTTPException) as error:
            if isinstance(error, HTTPError) and error.code < 500 and error.code not in (408, 429):
                raise UserError(
                    f"{url} answered {error.code} {error.reason}. "
                    "If the file has moved, give its folder's address with --mirror."
                ) from error
            if (size := partial.stat().st_size) > furthest:
                failures, furthest = 0, size
            if failures == len(_PAUSES):
                raise StorageError(
                    f"Cannot download {url}: {getattr(error, 'reason', error)}. "
                    "Run the same command again to resume."
                ) from error
            time.sleep(_PAUSES[failures])
            failures += 1


def _fetch(url: str, partial: Path, validator: Location) -> None:
    headers = {}
    if (have := partial.stat().st_size) and validator.exists():
        # With If-Range, a file that has changed comes whole, and is never spliced. One byte is
        # asked for again so that the range is valid even when nothing is missing.
        have -= 1
        headers = {"Range": f"bytes={have}-", "If-Range": validator.read_bytes().decode()}
    with urlopen(Request(url, headers=headers), timeout=30) as reply:
        start = have if reply.status == HTTPStatus.PARTIAL_CONTENT else 0
        os.truncate(partial, start)
        if version := reply.headers["ETag"] or reply.headers["Last-Modified"]:
            validator.write_bytes(version.encode())
        else:
            validator.delete()
        name, left = url.rpartition("/")[2], reply.length or 0
        say(f"{'Resuming' if start else 'Downloading'} {name} ({left / 1e6:,.1f} MB to go).")
        with progress(name, left / 1e6, "MB") as advance, partial.open("ab") as file:
            while chunk := reply.read(_CHUNK):
                with disk_faults("write", partial):
                    file.write(chunk)
                    file.flush()
                advance(len(chunk) / 1e6)
        if reply.length:  # read() does not tell a broken connection from the end
            raise IncompleteRead(b"", reply.length)


def _is_intact(file: Location, name: str, *, check_crcs: bool = False) -> bool:
    with file.open() as content:
        if name.endswith(".csv"):
            return content.read(64).lstrip(b'\xef\xbb\xbf"').startswith(b"image")
        try:
            with zipfile.ZipFile(content) as archive:
                return not (check_crcs and archive.testzip())
        except (zipfile.BadZipFile, zlib.error, EOFError):
            return False


def _only_table(file: Path, url: str) -> bytes:
    with zipfile.ZipFile(file) as archive:
        names = [n for n in archive.namelist() if n.endswith(".csv") and "/." not in f"/{n}"]
        if len(names) != 1:
            raise UserError(f"{url} should hold one CSV table, but holds {len(names)}.")
        return archive.read(names[0])
