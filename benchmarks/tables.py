"""Time to read a table, join it to its images and split it: `python -m benchmarks.tables`."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from dermray.console import console
from dermray.datasets.cases import Tables, read_cases
from dermray.datasets.splits import split_cases

CLASSES = ["MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC"]
TAGS = 48


def write_layouts(ids: pd.Series, folder: Path) -> Iterator[tuple[str, Tables]]:
    """Tables as the public sets lay them out, in another order than the images."""
    rng = np.random.default_rng(0)
    rows = len(ids)
    ids = ids.sample(frac=1, random_state=0, ignore_index=True)
    lesions = rng.integers(rows * 3 // 4, size=rows)
    labels = lesions % len(CLASSES)
    ham = pd.DataFrame(
        {
            "lesion_id": "HAM_" + pd.Series(lesions).astype("str"),
            "image_id": ids,
            "dx": pd.Series(CLASSES).str.lower().take(labels).array,
            "dx_type": "histo",
            "age": 5.0 * (lesions % 18),
            "sex": pd.Series(["male", "female"]).take(lesions % 2).array,
            "localization": pd.Series(["back", "face", "unknown"]).take(lesions % 3).array,
        }
    )
    one_hot = pd.DataFrame(np.eye(len(CLASSES))[labels], columns=CLASSES).assign(image=ids)
    tags = pd.DataFrame((rng.random((rows, TAGS)) < 0.07).astype("int8")).add_prefix("tag")

    def written(name: str, table: pd.DataFrame) -> Path:
        csv.write_csv(pa.table(table), folder / name, csv.WriteOptions(quoting_style="none"))
        return folder / name

    metadata = written("ham.csv", ham)
    yield "label column and metadata", Tables(labels=metadata)
    by_path = ham.assign(image_id="D:\\photos\\" + ids.str.lower() + ".png")
    yield "the same, keyed by old paths", Tables(labels=written("paths.csv", by_path))
    yield "one-hot, and metadata apart", Tables(written("hot.csv", one_hot), metadata=metadata)
    yield f"{TAGS} tag columns", Tables(tags=written("tags.csv", tags.assign(image=ids + ".jpg")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    console.quiet = True
    print(f"{'layout':30} {'rows':>10} {'read and join':>14} {'split':>8}")
    for rows in parser.parse_args().rows:
        ids = pd.Series([f"ISIC_{n:07}" for n in range(rows)])
        images = pa.table({"path": "images/" + ids + ".jpg", "image_id": ids})
        with TemporaryDirectory() as folder:
            for name, tables in write_layouts(ids, Path(folder)):
                start = time.perf_counter()
                cases = read_cases(images, tables)
                read = time.perf_counter()
                split_cases(cases)
                split = time.perf_counter()
                assert cases["listed"].all()
                print(f"{name:30} {rows:10,} {read - start:12.2f} s {split - read:6.2f} s")


if __name__ == "__main__":
    main()
