"""What `audit` finds in a real archive, and how many planted copies and wrong labels it finds.

    python -m benchmarks.audit FOLDER RESULTS [--labels TABLE] [--copies 600]

RESULTS is that of FOLDER. Only the copies are scored here, with the same model.
"""

import argparse
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import dermray
from dermray.images.decoding import decode
from dermray.results import open_results
from dermray.retrieval.intake import scored_cases, scored_rows


def resize(image, random):
    side = random.integers(128, 1025)
    size = [round(length * side / max(image.size)) for length in image.size]
    squashed = random.random() < 0.25
    return image.resize((224, 224) if squashed else size, int(random.integers(0, 4)))


def flip(image, random):
    return image.transpose(int(random.integers(7)))


# Each gives a picture and the JPEG quality to save it at.
CHANGES = {
    "resized": lambda image, random: (resize(image, random), 90),
    "recompressed": lambda image, random: (image, random.integers(20, 96)),
    "flipped or turned": lambda image, random: (flip(image, random), 90),
    "all three": lambda i, random: (flip(resize(i, random), random), random.integers(40, 96)),
}


def report_archive(results, tables):
    start = time.perf_counter()
    found = dermray.audit(results, tables)
    print(f"{found.images:,} images in {time.perf_counter() - start:.1f} s: {found.tally()}")
    for pair in found.identical:
        print(f"  identical: {pair.first.image_id} and {pair.second.image_id}")
    shared = Counter(pair.same_lesion for pair in found.near_identical)
    print(f"  near-identical: {shared[True]} share a lesion id, {shared[False]} do not")


def report_copies(folder, results, count, scratch):
    random = np.random.default_rng(2027)
    rows = results.read(["path", "sha256", "phash"]).drop_null().to_pandas().sort_values("path")
    originals = random.choice(rows.drop_duplicates("sha256", keep=False)["path"], count, False)
    (scratch / "copies").mkdir()
    kinds = [list(CHANGES)[number % len(CHANGES)] for number in range(count)]
    for number, (path, kind) in enumerate(zip(originals, kinds, strict=True)):
        image = decode((folder / path).read_bytes()).image
        copy, quality = CHANGES[kind](image, random)
        copy.save(scratch / "copies" / f"{number}.jpg", quality=int(quality))
    model = results.manifest.model_name
    dermray.score(scratch / "copies", model, scratch / "results", views=1, engine="local")
    found = dermray.audit(scratch / "results", against=results)
    pairs = {(p.first.image_id, p.second.path) for p in found.identical + found.near_identical}
    hits = np.array([(str(number), path) in pairs for number, path in enumerate(originals)])
    print(f"Copies paired with their original: {hits.sum()} of {count}")
    for kind in CHANGES:
        print(f"  {kind}: {hits[np.equal(kinds, kind)].sum()} of {kinds.count(kind)}")


def report_wrong_labels(results, tables, scratch):
    """The model has learned the right labels of its training images, so only others count."""
    random = np.random.default_rng(2027)
    cases = scored_cases(scored_rows(results), tables, results.spec.classes).to_pandas()
    cases = cases[["path", "label", "lesion_id", "patient_id", "split"]].dropna(subset="label")
    lesions = cases["lesion_id"].fillna(cases["path"])
    held_out = (cases["split"] != "train").to_numpy()
    chosen = random.permutation(lesions[held_out].unique())[: max(1, lesions.nunique() // 50)]
    for lesion in chosen:
        own = cases["label"][lesions == lesion].iloc[0]
        cases.loc[lesions == lesion, "label"] = random.choice(sorted({*cases["label"]} - {own}))
    table = cases.drop(columns="split").dropna(axis=1, how="all")
    table.to_parquet(scratch / "wrong.parquet", index=False)
    found = dermray.audit(results, dermray.Tables(labels=scratch / "wrong.parquet"))
    doubted = cases["path"].isin([doubt.image.path for doubt in found.doubtful_labels])
    for name, rows in [("given a wrong label", True), ("left as they were", False)]:
        among = doubted[held_out & (lesions.isin(chosen) == rows)]
        print(f"Doubted, of images not trained on and {name}: {among.sum()} of {len(among):,}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("results", type=open_results)
    parser.add_argument("--labels")
    parser.add_argument("--copies", type=int, default=600)
    given = parser.parse_args()
    tables = dermray.Tables(labels=given.labels or ())
    with TemporaryDirectory() as scratch:
        report_archive(given.results, tables)
        report_copies(given.folder, given.results, given.copies, Path(scratch))
        if tables.has_rows:
            report_wrong_labels(given.results, tables, Path(scratch))
