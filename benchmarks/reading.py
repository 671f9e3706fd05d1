"""How listing and reading grow with the number of files, and what decoding adds to Pillow's cost.

Run `python -m benchmarks.reading [PHOTOS]`. PHOTOS is a folder of JPEGs to time decoding on.
"""

import gc
import io
import random
import sys
import tarfile
import tempfile
import timeit
import zipfile
from collections.abc import Callable
from pathlib import Path

from PIL import Image

from dermray.images.decoding import decode
from dermray.images.sources import image_files, open_sources

COUNTS = (10_000, 100_000)
FILE_BYTES = 2_000  # small, so that the cost of each file is what shows
SHORT_SIDE = 224


def best_of(repeats: int, work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, gc.enable, number=1, repeat=repeats))


def make_sources(root: Path, count: int) -> dict[str, Path]:
    sources = {"folder": root / "images", "zip": root / "a.zip", "tar": root / "a.tar"}
    generator = random.Random(0)
    with (
        zipfile.ZipFile(sources["zip"], "w") as as_zip,
        tarfile.open(sources["tar"], "w") as as_tar,
    ):
        sources["folder"].mkdir()
        for number in range(count):
            name, data = f"ISIC_{number:07}.jpg", generator.randbytes(FILE_BYTES)
            (sources["folder"] / name).write_bytes(data)
            as_zip.writestr(name, data, zipfile.ZIP_DEFLATED)
            member = tarfile.TarInfo(name)
            member.size = len(data)
            as_tar.addfile(member, io.BytesIO(data))
    return sources


def time_source(source: Path, count: int) -> tuple[float, float]:
    """Seconds to list it, and to read every file on one thread."""

    def list_only() -> None:
        with open_sources([source]) as table:
            assert len(table) == count

    def read_all() -> None:
        shards = (table.slice(start, 256) for start in range(0, count, 256))
        total = sum(len(file.read()) for shard in shards for file in image_files(shard))
        assert total == count * FILE_BYTES

    with open_sources([source]) as table:
        return best_of(3, list_only), best_of(3, read_all)


def time_decoding(photos: Path) -> None:
    files = [path.read_bytes() for path in sorted(photos.glob("*.jpg"))]

    def pillow(data: bytes) -> None:
        image = Image.open(io.BytesIO(data))
        image.draft(None, (SHORT_SIDE, SHORT_SIDE))
        image.load()

    for name, one in {
        "Pillow, whole": lambda data: Image.open(io.BytesIO(data)).load(),
        "Pillow, draft": pillow,
        "dermray": lambda data: decode(data, SHORT_SIDE),
    }.items():
        seconds = best_of(15, lambda one=one: [one(data) for data in files])
        print(f"{name:14} {1000 * seconds / len(files):8.3f} ms a photo")


def main() -> None:
    print(f"{'source':8}{'files':>9}{'list, s':>10}{'read, s':>10}")
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as root:
            for kind, source in make_sources(Path(root), count).items():
                listing, reading = time_source(source, count)
                print(f"{kind:8}{count:9,}{listing:10.3f}{reading:10.3f}", flush=True)
    if sys.argv[1:]:
        time_decoding(Path(sys.argv[1]))


if __name__ == "__main__":
    main()
