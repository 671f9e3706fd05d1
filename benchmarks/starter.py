"""Trains a starter model on its corpus, with the split that the shipped starter records.

    python -m benchmarks.starter CORPUS OUT [--init MODEL]

CORPUS holds `images/`, `masks/` and `labels.csv`. With --init, it trains one round that a CPU can
afford, as the shipped starter was trained from release 0.3.0's. Without it, it runs the whole
`starter` recipe, which takes a GPU: a larger network, kept in OUT-teacher, teaches the small one.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd

import dermray
from dermray.model.folder import open_model
from dermray.model.membership import UNSEEN, Membership

NOTES = """\
**Licence: CC BY-NC 4.0, non-commercial use only**, like most of its data. It knows eight \
diagnoses, and will give one of them for anything. `scc` is invasive squamous cell carcinoma or \
keratoacanthoma, and `akiec` is actinic keratosis or intraepithelial carcinoma. Most of the photos \
show light skin; MILK10k's skin tones run from 0, the darkest, to 5. Outlines were learned from \
dermoscopy alone.

| Source | Credit | Licence |
| --- | --- | --- |
| HAM10000 and its masks | ViDIR Group, Medical University of Vienna; Tschandl, Rosendahl and \
Kittler, doi:10.1038/sdata.2018.161; masks, doi:10.1038/s41591-020-0942-0 | CC BY-NC 4.0 |
| MILK10k | MILK study team, doi:10.1016/j.jid.2025.06.1594 | CC BY-NC 4.0 |
| Part of ISIC 2020 | Rotemberg and others, doi:10.1038/s41597-021-00815-z | CC BY-NC 4.0 |
| Acral photos in the ISIC Archive | Hospital Clínic de Barcelona; International Dermoscopy \
Society | CC BY-NC |
| The same | Imperial College London; Hospital Italiano de Buenos Aires; The University of \
Queensland Diamantina Institute | CC BY |
| The same | Memorial Sloan Kettering Cancer Center | CC BY and CC0 |
| The same | an anonymous contributor | CC0 |
| The backbone | Meta's DINOv2, fetched from the model hub and checked by hash | Apache-2.0 |"""
SETTINGS = {
    "classes": "akiec, bcc, bkl, df, mel, nv, scc, vasc",
    "collection": "collection",
    "compact": True,
    "notes": NOTES,
    "photos": "dermoscopic or clinical photos of one lesion",
}
CPU_ROUND = {
    "image_size": 224,
    "frozen": 0.36,
    "patch_drop": 0.6,
    "drop_path": 0,
    "consistency": 0,
    "batch_size": 32,
    "learning_rate": 7e-5,
    "epochs": 2,
}
TEACHER = {"backbone": "vit_base_patch14_dinov2.lvd142m"}


def corpus_table(corpus):
    """The corpus's labels, with each photo's split, part, file and mask."""
    table = pd.read_csv(corpus / "labels.csv", dtype=str)
    stems = table["image"].str.removesuffix(".jpg")
    if "split" not in table:
        starter = open_model("starter")
        known = Membership.unpack(starter.read(starter.spec.split_file))
        splits = pd.Series([known.split_of(None, None, None, stem) for stem in stems])
        table["split"] = splits.mask(splits == UNSEEN)  # second files of one photo
    masks = [corpus / "masks" / f"{stem}_segmentation.png" for stem in stems]
    collection = table["collection"].str.partition(":")[0]
    return table.assign(
        part=collection.where(collection != "milk10k", collection + ", " + table["image_type"]),
        file=[corpus / "images" / name for name in table["image"]],
        mask=[mask if mask.exists() else None for mask in masks],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("out")
    parser.add_argument("--init")
    options = parser.parse_args()
    corpus, teacher = options.corpus, f"{options.out}-teacher"
    runs = {teacher: TEACHER, options.out: {"teacher": teacher}}
    if options.init:
        runs = {options.out: CPU_ROUND | {"init": options.init}}
    with tempfile.TemporaryDirectory() as scratch:
        labels = Path(scratch, "labels.csv")
        corpus_table(corpus).drop(columns=["part", "file", "mask"]).to_csv(labels, index=False)
        for folder, settings in runs.items():
            dermray.train(
                [corpus / "images", corpus / "masks"],
                folder,
                dermray.Tables(labels=labels),
                recipe="starter",
                settings=SETTINGS | settings,
                engine="local",
            )


if __name__ == "__main__":
    main()
