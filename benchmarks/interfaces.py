"""Seconds for each feature through each interface, so that a slow corner shows.

    python -m benchmarks.interfaces PHOTOS [--models M...] [--megapixels 0 30] [--images N]

By default it takes a transformer (the starter) and a convolutional network (EfficientNet-B0), on
the photos as they are and at 30 megapixels. Python has its imports done, and keeps its model for
single photos; a command is timed from start to exit. S3 needs `make tools`.
"""

import argparse
import itertools
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pandas as pd
import requests

import dermray
from benchmarks.models import B0, timing_model
from benchmarks.serving import server
from benchmarks.timing import at_least, jpegs, processor, seconds_of
from dermray.console import console
from dermray.model.folder import open_model
from dermray.storage.locations import Location
from tests.s3 import WEED, SeaweedFS, new_bucket


def command(*arguments):
    words = [sys.executable, "-m", "dermray", *map(str, arguments)]
    if (run := subprocess.run(words, capture_output=True, text=True)).returncode:
        raise SystemExit(run.stderr)


def row(feature, python=None, words=(), http=None):
    ways = python, words and partial(command, *words), http
    cells = (f"{seconds_of(way):.3f}" if way else "" for way in ways)
    print(f"| {' | '.join([feature, *cells])} |", flush=True)


def write_archive(photos, count, classes, folder):
    """Photos that differ by a few bytes after their end, with labels given in turn."""
    (folder / "photos").mkdir()
    labels = {f"case{number}": classes[number % len(classes)] for number in range(count)}
    for name, photo in zip(labels, itertools.cycle(photos)):
        (folder / "photos" / f"{name}.jpg").write_bytes(photo.read_bytes() + name.encode())
    pd.DataFrame(labels.items(), columns=["image_id", "label"]).to_csv(
        folder / "labels.csv", index=False
    )
    return folder / "photos", folder / "labels.csv"


def time_archive(model, photos, labels, bucket, new):
    """The features that take a whole archive. `new()` names an output. Returns an index."""
    sources = {"a folder": photos, "a zip": shutil.make_archive(new(), "zip", photos)}
    if bucket:
        sources["S3"] = f"{bucket}/{photos.parent.name}"
        for photo in photos.iterdir():
            Location.of(f"{sources['S3']}/{photo.name}").upload(photo)
    for kind, source in sources.items():
        score = partial(dermray.score, source, model, results := new())
        words = ["score", source, "--model", model, "--out", new()]
        row(f"score {kind}", score, words)
        row("the same again", score, words)

    truth, given = dermray.Tables(labels=labels), ["--labels", labels]
    for name in ("evaluate", "audit"):
        python = partial(getattr(dermray, name), results, truth, report=new(".html"))
        row(name, python, [name, results, *given, "--report", new(".html")])
    export = partial(dermray.export, results, new(".csv"))
    row("export", export, ["export", results, "--out", new(".csv")])
    merge = partial(dermray.merge_labels, labels, labels, out=new(".csv"))
    row("labels merge", merge, ["labels", "merge", labels, "--reference", labels, "--out", new()])

    index, other = new(), new()
    build = partial(dermray.build_index, results, index, truth)
    row("index build", build, ["index", "build", results, *given, "--out", other])
    remove = partial(dermray.remove_from_index, index, images="case0")
    row("index remove", remove, ["index", "remove", other, "--image", "case0"])
    row(
        "index add", partial(dermray.add_to_index, index, results), ["index", "add", other, results]
    )

    settings = {"init": model, "epochs": 1}
    train = partial(dermray.train, photos, new(), truth, settings=settings, engine="local")
    changes = [f"--set={key}={value}" for key, value in settings.items()]
    row("train an epoch", train, ["train", photos, *given, *changes, "--out", new()])
    ensemble = partial(dermray.ensemble, [model, model], new())
    row("ensemble", ensemble, ["ensemble", model, model, "--out", new()])
    return index


def time_photo(model, photo, index, new):
    predictor, opened = dermray.load(model), dermray.open_index(index)
    predictor.predict(photo, views=1)  # starts its decoder
    with server("dermray", "serve", "--model", model, "--index", index) as (_, url):

        def post(route, **fields):
            files = {"image": photo.read_bytes()}
            return lambda: requests.post(
                f"{url}/v1/{route}", fields, files=files
            ).raise_for_status()

        score = ["score", photo, "--model", model, "--out"]
        row("classify", partial(predictor.predict, photo), [*score, new()], post("classify"))
        embed = partial(predictor.predict, photo, views=1)
        row("embed", embed, [*score, new(), "--views", "1"], post("embed"))
        search = partial(dermray.search, photo, opened, predictor=predictor)
        row("search", search, ["search", photo, "--index", index], post("similar"))
        explain = partial(dermray.explain, photo, predictor, out=new(".png"))
        words = ["explain", photo, "--model", model, "--out", new(".png")]
        row("explain", explain, words, post("explain", views=10))
        row("analyze", http=post("analyze"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs, repeated as needed")
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--megapixels", type=float, nargs="+", default=[0, 30])
    parser.add_argument("--images", type=int, default=42)
    options = parser.parse_args()
    models, console.quiet = options.models or ["starter", timing_model(B0)], True
    for name in dermray.__all__:
        getattr(dermray, name)
    print(processor())
    with ExitStack() as stack:
        scratch, bucket = Path(stack.enter_context(tempfile.TemporaryDirectory())), None
        numbers = itertools.count()

        def new(suffix=""):
            return scratch / f"{next(numbers)}{suffix}"

        if WEED:
            (store := new()).mkdir()
            stack.enter_context(stack.enter_context(SeaweedFS(store)).as_default())
            bucket = new_bucket()
        for model, megapixels in itertools.product(models, options.megapixels):
            dermray.load(model)  # converts it, the first time
            (folder := new()).mkdir()
            chosen = at_least(megapixels, jpegs(options.photos), new())
            classes = open_model(model).spec.classes
            photos, labels = write_archive(chosen, options.images, classes, folder)
            size = f"of {megapixels:g} megapixels" if megapixels else "as they are"
            print(f"\n{model}; {options.images} photos {size}, then one\n")
            print("| Feature | Python | Command line | HTTP |\n|---|---|---|---|")
            time_photo(model, chosen[0], time_archive(model, photos, labels, bucket, new), new)


if __name__ == "__main__":
    main()
