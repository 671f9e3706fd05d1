"""The starter's figures on one split of its corpus, with default settings.

    python -m benchmarks.starter_figures CORPUS [--model M] [--split S] [--not-skin DIR]

CORPUS is laid out as for `benchmarks.starter`. It needs neither Ray nor FAISS.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

import dermray
from benchmarks.spoiling import SPOILINGS, as_jpeg
from benchmarks.starter import corpus_table
from dermray import metrics
from dermray.model.heatmaps import Explainer
from dermray.model.novelty import unit_length
from dermray.vocabulary.diagnoses import is_malignant
from dermray.vocabulary.patient import Patient

_KEPT = "label probabilities malignancy embedding unfamiliar photo_type problems outline views"
_NEIGHBOURS = 5


def patients(table):
    fields = table[["age", "sex", "site"]].itertuples(index=False)
    return [Patient.parse(*values) for values in fields]


def answers(predictor, images, metadata=None, **options):
    predictions = predictor.predict(images, metadata, **options)
    return pd.DataFrame({name: [getattr(p, name) for p in predictions] for name in _KEPT.split()})


def clean_answers(predictor, table, **options):
    return answers(predictor, list(table["file"]), patients(table), **options).set_axis(table.index)


def spoiled_answers(predictor, table):
    """For each kind of spoiling, the answers for the melanomas."""
    melanomas = table[table["diagnosis"] == "mel"]
    with ThreadPoolExecutor() as pool:
        photos = list(pool.map(lambda file: Image.open(file).convert("RGB"), melanomas["file"]))
        files = {
            name: list(pool.map(as_jpeg, pool.map(spoil, photos)))
            for name, spoil in SPOILINGS.items()
        }
    return {
        name: answers(predictor, spoiled, patients(melanomas)).set_axis(melanomas.index)
        for name, spoiled in files.items()
    }


def heat_shares(predictor, table):
    """The share of each heat map that lies on the lesion, beside maps that never saw the photo."""
    explainer, masked = Explainer(predictor), table.dropna(subset="mask")

    def shares(file, mask):
        heat = explainer.explain_photo(predictor.open(file), Patient()).heat
        inside = np.asarray(Image.open(mask).convert("L").resize(heat.shape[::-1])) / 255
        y, x = np.meshgrid(*(np.linspace(-0.5, 0.5, side) for side in heat.shape), indexing="ij")
        blobs = [np.exp(-(x**2 + y**2) / (2 * sigma**2)) for sigma in (1 / 4, 1 / 6)]
        return [(one * inside).sum() / (one.sum() or 1) for one in (heat, *blobs, heat * 0 + 1)]

    with ThreadPoolExecutor(predictor.concurrency) as pool:
        rows = list(pool.map(shares, masked["file"], masked["mask"]))
    return pd.DataFrame(rows, columns=["heat map", "wide blob", "narrow blob", "even heat"])


def dice(outline, mask_file):
    truth = Image.open(mask_file).convert("1")
    drawn = Image.new("1", truth.size)
    if len(outline) > 2:
        ImageDraw.Draw(drawn).polygon((np.multiply(outline, truth.size) - 0.5).tolist(), fill=1)
    truth, drawn = np.asarray(truth), np.asarray(drawn)
    return 2 * (truth & drawn).sum() / (truth.sum() + drawn.sum())


def print_diagnosis(table, found):
    for name, rows in table.groupby("part"):
        scores = pd.DataFrame(list(found["probabilities"][rows.index]), rows.index)
        if name.startswith("ham10000") and "scc" in scores:
            scores["akiec"] += scores.pop("scc")
        known = rows["diagnosis"].isin(scores.columns)
        truth, chosen = scores.columns.get_indexer(rows["diagnosis"][known]), scores[known].values
        malignant = rows["diagnosis"].map(is_malignant).to_numpy(bool)[:, None]
        auc = metrics.mean_auc(malignant, found["malignancy"][rows.index].to_numpy()[:, None])
        print(
            f"{name}: BMCA {metrics.bmca(truth, chosen):.3f} and top-1 "
            f"{metrics.top_k(truth, chosen, 1):.3f} of {len(truth)}; "
            f"malignancy AUC {auc:.3f} of {len(rows)}"
        )


def print_flags(table, found):
    flagged = found["problems"].map(bool)
    flags = pd.DataFrame({"unfamiliar": found["unfamiliar"], "with a problem": flagged})
    for column in ("diagnosis", "image_type", "skin_tone"):
        groups = flags.groupby(table[column])
        print(groups.mean().round(3).assign(photos=groups.size()).to_string())
    print(f"All: {flags.mean().round(4).to_dict()}; {found['views'].mean():.2f} views a photo")
    print(f"photo_type is right for {(found['photo_type'] == table['image_type']).mean():.3f}")


def print_outlines(table, found):
    masks = table["mask"].dropna()
    scores = [dice(found["outline"][row], mask) for row, mask in masks.items()]
    print(f"Mean Dice {np.mean(scores):.3f} of {len(scores)}")


def print_spoiling(found, spoiled):
    for name, after in spoiled.items():
        after = after[found["label"][after.index] == "mel"]
        benign = ~after["label"].map(is_malignant).astype(bool)
        flagged = after["unfamiliar"] | after["problems"].map(bool)
        print(
            f"{name}: of {len(after)} melanomas called right, {benign.mean():.1%} turn benign, "
            f"{(benign & ~flagged).mean():.1%} without a flag; {flagged.mean():.1%} are flagged"
        )


def print_retrieval(table, found, cases, indexed):
    """HAM10000's photos as queries, among the photos of `cases`."""
    table, cases = (rows[rows["collection"] == "ham10000"] for rows in (table, cases))
    queries, known = (
        unit_length(np.stack(frame["embedding"][rows.index]))
        for frame, rows in [(found, table), (indexed, cases)]
    )
    nearest = np.argsort(-queries @ known.T, axis=1)[:, :_NEIGHBOURS]
    hits = cases["diagnosis"].to_numpy()[nearest] == table["diagnosis"].to_numpy()[:, None]
    precision = pd.Series(hits.mean(axis=1), table.index).groupby(table["diagnosis"]).mean().mean()
    print(f"Class-balanced precision at {_NEIGHBOURS}: {precision:.3f} among {len(cases)} cases")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--model", default="starter")
    parser.add_argument("--split", default="test", choices=["validation", "test"])
    parser.add_argument("--not-skin", type=Path, help="a folder of pictures that show no skin")
    options = parser.parse_args()
    corpus, predictor = corpus_table(options.corpus), dermray.load(options.model)
    table = corpus[corpus["split"] == options.split]
    found = clean_answers(predictor, table)
    for show in (print_diagnosis, print_flags, print_outlines):
        show(table, found)
    print_spoiling(found, spoiled_answers(predictor, table))
    print(heat_shares(predictor, table).mean().round(3).to_string())
    cases = corpus[(corpus["split"] == "train") & (corpus["collection"] == "ham10000")]
    print_retrieval(table, found, cases, clean_answers(predictor, cases, views=1))
    if options.not_skin:
        others = answers(predictor, sorted(options.not_skin.iterdir()), views=1)
        print(f"No skin: {others['unfamiliar'].mean():.3f} of {len(others)} are unfamiliar")


if __name__ == "__main__":
    main()
