"""Time and peak memory of evaluate, export and triage: `python -m benchmarks.evaluation`."""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

CLASSES = ("akiec", "bcc", "bkl", "df", "mel", "nv", "vasc")
SHARES = (0.03, 0.05, 0.11, 0.01, 0.11, 0.675, 0.015)
SITES = ("back", "face", "abdomen", "hand", "thigh", "genital", "acral", None)
PART_ROWS = 4096
_EVALUATE = "evaluate results --labels truth.csv --by fitzpatrick --json --report report.html"
COMMANDS = {
    "evaluate": _EVALUATE,
    "per-lesion": f"{_EVALUATE} --per lesion --threshold 0.2",
    "against": f"{_EVALUATE} --against results",  # which costs what any other results would
    "export": "export results --per lesion --metadata truth.csv --out lesions.csv",
    "triage": "triage results --metadata truth.csv --json --report triage.html",
}


def write_inputs(folder: Path, rows: int, tags: int) -> None:
    """Made-up RESULTS in parts of the usual size, and their truth in another order."""
    import numpy as np
    import pandas as pd
    import pyarrow as pa
    from pyarrow import csv

    from dermray.model.membership import Membership, SplitImage
    from dermray.model.spec import BackboneSpec, Member, ModelSpec, sha256
    from dermray.results import ResultsManifest, write_results
    from dermray.storage.locations import Location

    random = np.random.default_rng(0)
    lesions = random.integers(rows * 3 // 4, size=rows)
    labels = random.choice(len(CLASSES), rows, p=SHARES)[lesions]
    ids = pd.Series([f"photo_{n:07}" for n in range(rows)])
    odds = np.exp(2 * random.normal(size=(rows, len(CLASSES))) + 4 * np.eye(len(CLASSES))[labels])
    names = [f"tag{n}" for n in range(tags)]
    tagged = random.random((rows, tags), np.float32) < 0.07
    confidences = 0.4 * tagged + 0.6 * random.random((rows, tags), np.float32)
    on = confidences > 0.58
    known = pa.table(
        {
            "path": "images/" + ids + ".jpg",
            "image_id": ids,
            "sha256": [random.bytes(32).hex() for _ in range(rows)],
            "status": ["ok"] * rows,
            "split": ["unseen"] * rows,
            "tags": pa.ListArray.from_arrays(
                np.r_[0, on.sum(axis=1).cumsum()],
                pa.array(names, pa.string()).take(on.nonzero()[1]),
            ),
            **{f"prob_{c}": odds[:, n] / odds.sum(axis=1) for n, c in enumerate(CLASSES)},
            **{f"tag_{name}": confidences[:, n] for n, name in enumerate(names)},
        }
    )
    backbone = BackboneSpec.model_validate(
        {"name": "none", "color_constancy": False, "mean": (), "std": (), "pooled": True}
        | {"image_size": 1, "width": 1, "gflops": 0}
    )
    # RESULTS has no ids, so each lesion of the truth must be looked up in the model's split.
    split = Membership.of(
        SplitImage("train", f"image {n}", f"lesion {n}") for n in range(10_000)
    ).pack()
    spec = ModelSpec(
        members=(Member(backbone=backbone),),
        views=(),
        classes=CLASSES,
        tags=names,
        split_sha256=sha256(split),
    )
    (folder / spec.split_file).write_bytes(split)
    settings = ResultsManifest(model=spec, model_name=str(folder), views=1, precision="fp32")
    with write_results(Location.of(folder / "results"), settings) as writer:
        schema = writer.results.schema
        blank = dict.fromkeys(schema.names, pa.nulls(rows))
        table = pa.table(blank | dict(zip(known.column_names, known.columns, strict=True))).cast(
            schema
        )
        for start in range(0, rows, PART_ROWS):
            writer.add(table.slice(start, PART_ROWS))
    truth = pa.table(
        {
            "image": ids,
            "dx": np.take(CLASSES, labels),
            "lesion_id": "L" + pd.Series(lesions).astype("str"),
            "patient_id": "P" + pd.Series(lesions // 3).astype("str"),
            "age": 5 * (lesions // 3 % 18),
            "sex": np.take(["male", "female"], lesions // 3 % 2),
            "site": np.take(SITES, lesions % len(SITES)),
            "fitzpatrick": 1 + lesions // 6 % 6,
            **{name: tagged[:, n].astype("int8") for n, name in enumerate(names)},
        }
    )
    csv.write_csv(truth.take(random.permutation(rows)), folder / "truth.csv")


def measure(folder: Path, name: str, rows: int, tags: int) -> str:
    arguments = COMMANDS[name].split()
    arguments += ["--tags", "truth.csv"] if tags and arguments[0] == "evaluate" else []
    command, printed = [sys.executable, "-m", "dermray", *arguments, "--quiet"], folder / "printed"
    start = time.perf_counter()
    with printed.open("w") as out, subprocess.Popen(command, cwd=folder, stdout=out) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    assert status == 0
    if arguments[0] == "evaluate":
        found = json.loads(printed.read_text())
        assert (found["n"], found["notes"]) == (found["lesions"] if "lesion" in name else rows, [])
        assert found["intervals"]["tag_map" if tags else "bmca"]
    busy, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9
    return f"{name:12} {rows:10,} {tags:5} {seconds:7.1f} s {busy:7.1f} s {peak:6.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--tags", type=int, nargs="+", default=[0, 23])
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    arguments = parser.parse_args()
    print(f"{'':12} {'rows':>10} {'tags':>5} {'time':>9} {'CPU':>9} {'memory':>9}")
    for tags, rows in product(arguments.tags, arguments.rows):
        with TemporaryDirectory() as scratch:
            with ProcessPoolExecutor(1) as apart:  # a child's peak memory starts from its parent's
                apart.submit(write_inputs, Path(scratch), rows, tags).result()
            for name in arguments.commands:
                print(measure(Path(scratch), name, rows, tags), flush=True)


if __name__ == "__main__":
    main()
