"""The agreement gate: the predictor against the plain fp32 reference, on held-out images.

python -m benchmarks.agreement MODEL IMAGES LABELS [IMAGES LABELS]... [--views auto 10]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import dermray
from benchmarks.paired import Paired
from dermray import metrics
from dermray.datasets.cases import read_cases
from dermray.images.sources import open_sources
from dermray.model.folder import open_model
from dermray.model.membership import Membership
from dermray.model.novelty import unit_length
from dermray.model.spec import sha256
from dermray.vocabulary.diagnoses import map_to_classes
from dermray.vocabulary.patient import Patient
from tests.model.reference import Reference


def held_out(model, sources):
    """The test and unseen images of each (folder, table), with truth and metadata."""
    seen, frames = Membership.unpack(model.read(model.spec.split_file)), []
    for folder, table in sources:
        with open_sources([folder]) as images:
            cases = read_cases(images, dermray.Tables(labels=table))
            cases["file"] = [Path(folder, path) for path in images["path"].to_pylist()]
        frames.append(cases.astype(object).where(cases.notna(), None))
    cases = pd.concat(frames, ignore_index=True)
    splits = [
        seen.split_of(
            sha256(case.file.read_bytes()), case.lesion_id, case.patient_id, case.file.stem
        )
        for case in cases.itertuples()
    ]
    cases = cases[np.isin(splits, ["test", "unseen"])]
    return cases.assign(label=map_to_classes(cases["label"], model.spec.classes)).dropna(
        subset="label"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--views", nargs="+", default=["auto"])
    parser.add_argument("--precision", nargs="+", default=["auto"])
    options = parser.parse_args()
    model = open_model(options.model)
    cases = held_out(model, zip(options.sources[::2], options.sources[1::2], strict=True))
    files, classes = cases["file"].tolist(), model.spec.classes
    patients = [Patient(case.age, case.sex, case.site) for case in cases.itertuples()]
    truth = pd.Index(classes).get_indexer(cases["label"])
    melanoma = classes.index(map_to_classes(pd.Series(["melanoma"]), classes)[0])

    reference = Reference(model)
    features = _reference_features(reference, model, files)
    by_view = np.array(
        [reference.judge(s, **vars(p)) for s, p in zip(features, patients, strict=True)]
    )
    expected = by_view.mean(axis=1)
    expected_embeddings = unit_length(np.array([seen[0][0].numpy() for seen in features]))
    called = expected.argmax(axis=1)
    paired = Paired(truth, cases["lesion_id"].fillna(cases["file"]).map(str))

    def gate(got):
        same = got.argmax(axis=1) == called
        return (
            f"same label {same.mean():.2%}, melanoma kept {same[called == melanoma].mean():.2%}, "
            f"{paired.change(got, expected)}"
        )

    print(f"{len(files)} images, {(called == melanoma).sum()} melanoma calls")
    print(f"reference: {paired.figures(expected)}")
    for count in range(1, by_view.shape[1]):
        print(f"reference, {count} views: {gate(by_view[:, :count].mean(axis=1))}")
    print(f"reference, no metadata: {gate(np.mean(list(map(reference.judge, features)), axis=1))}")
    for precision in options.precision:
        predictor = dermray.load(model, precision=precision)
        for views in options.views:
            predictions = predictor.predict(files, patients, views=views)
            got = np.array([list(p.probabilities.values()) for p in predictions])
            embeddings = unit_length(np.array([p.embedding for p in predictions]))
            cosines = (embeddings * expected_embeddings).sum(axis=1)
            print(
                f"{predictor.backend}, views {views}: "
                f"{np.mean([p.views for p in predictions]):.2f} spent, {gate(got)}, "
                f"calibration error {metrics.calibration_error(truth, got):.3f}, "
                f"unfamiliar {np.mean([p.unfamiliar for p in predictions]):.1%}, "
                f"cosine mean {cosines.mean():.5f} least {cosines.min():.5f}",
                flush=True,
            )


def _reference_features(reference, model, files):
    """They take minutes, so they are kept between runs."""
    key = sha256(repr((model.spec.embedding_fingerprint, files)).encode())[:16]
    kept = Path(tempfile.gettempdir(), f"reference-{key}.pt")
    if not kept.exists():
        torch.save(list(map(reference.look, files)), kept)
    return torch.load(kept)


if __name__ == "__main__":
    main()
