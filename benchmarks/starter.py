"""Rebuilds the starter model, which takes a GPU.

    python -m benchmarks.starter CORPUS OUT

CORPUS holds `images/`, `masks/` and `labels.csv`. A larger network is trained first, into
OUT-teacher, and then teaches the starter. The split is the one that the shipped starter records.
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd

import dermray
from dermray.model.folder import open_model
from dermray.model.membership import Membership

SETTINGS = {
    "classes": "akiec, bcc, bkl, df, mel, nv, scc, vasc",
    "collection": "collection",
    "compact": True,
    "photos": "dermoscopic or clinical photos of one lesion",
}
TEACHER = {"backbone": "vit_base_patch14_dinov2.lvd142m"}


def corpus_table(corpus):
    """The corpus's labels, with each photo's split, part, file and mask."""
    table = pd.read_csv(corpus / "labels.csv", dtype=str)
    stems = table["image"].str.removesuffix(".jpg")
    if "split" not in table:
        starter = open_model("starter")
        known = Membership.unpack(starter.read(starter.spec.split_file))
        table["split"] = [known.split_of(None, None, None, stem) for stem in stems]
    masks = [corpus / "masks" / f"{stem}_segmentation.png" for stem in stems]
    collection = table["collection"].str.partition(":")[0]
    return table.assign(
        part=collection.where(collection != "milk10k", collection + ", " + table["image_type"]),
        file=[corpus / "images" / name for name in table["image"]],
        mask=[mask if mask.exists() else None for mask in masks],
    )


def main(corpus, out):
    corpus, teacher = Path(corpus), f"{out}-teacher"
    with tempfile.TemporaryDirectory() as scratch:
        labels = Path(scratch, "labels.csv")
        corpus_table(corpus).drop(columns=["part", "file", "mask"]).to_csv(labels, index=False)
        for folder, settings in [(teacher, TEACHER), (out, {"teacher": teacher})]:
            dermray.train(
                [corpus / "images", corpus / "masks"],
                folder,
                dermray.Tables(labels=labels),
                recipe="starter",
                settings=SETTINGS | settings,
                engine="local",
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
