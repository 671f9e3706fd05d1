"""What `audit` finds in a real archive, and how many planted wrong labels it finds.

python -m benchmarks.audit RESULTS [--labels TABLE]
"""

import argparse
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import dermray
from dermray.results import open_results
from dermray.retrieval.intake import scored_cases, scored_rows


def report_archive(results, tables):
    start = time.perf_counter()
    found = dermray.audit(results, tables)
    print(f"{found.images:,} images in {time.perf_counter() - start:.1f} s: {found.tally()}")
    for pair in found.identical:
        print(f"  identical: {pair.first.image_id} and {pair.second.image_id}")
    shared = Counter(pair.same_lesion for pair in found.near_identical)
    print(f"  near-identical: {shared[True]} share a lesion id, {shared[False]} do not")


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
    parser.add_argument("results", type=open_results)
    parser.add_argument("--labels")
    given = parser.parse_args()
    tables = dermray.Tables(labels=given.labels or ())
    with TemporaryDirectory() as scratch:
        report_archive(given.results, tables)
        if tables.has_rows:
            report_wrong_labels(given.results, tables, Path(scratch))
