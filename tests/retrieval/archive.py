"""RESULTS written straight from vectors, so that no network has to run."""

import hashlib

import numpy as np
import pandas as pd
import pyarrow as pa

from dermray import Tables
from dermray.model.folder import Model
from dermray.model.spec import BackboneSpec, Member, ModelSpec
from dermray.model.views import standard_views
from dermray.results import ResultsManifest, open_results, write_results
from dermray.storage.locations import Location


def sha256_of(name):
    return hashlib.sha256(name.encode()).hexdigest()


def thumbnail_of(name):
    return f"<picture of {name}>".encode()


class Archive:
    """A RESULTS folder and a model without weights, both under `folder`."""

    def __init__(self, folder, width=8, model="plain", **settings):
        self.folder = Location.of(folder)
        self.results = self.folder / "results"
        backbone = BackboneSpec(
            name=model,
            image_size=32,
            color_constancy=False,
            mean=(0, 0, 0),
            std=(1, 1, 1),
            width=width,
            pooled=True,
            gflops=0,
        )
        self.spec = ModelSpec(
            members=[Member(backbone=backbone)],
            views=standard_views()[:1],
            classes=["guess"],
            **settings,
        )
        Model(self.spec).save(self.folder / "model")
        self._settings = ResultsManifest(
            model=self.spec, model_name=str(self.folder / "model"), views=1, precision="fp32"
        )

    def score(self, names, vectors, **columns):
        """Add or replace rows. An image's bytes are its name, unless `sha256` says otherwise."""
        vectors = np.asarray(vectors, np.float32)
        offsets = np.arange(len(names) + 1) * vectors.shape[1]
        columns = {
            "path": [f"{name}.jpg" for name in names],
            "image_id": [name.rpartition("/")[2] for name in names],
            "sha256": [sha256_of(name) for name in names],
            "status": ["ok"] * len(names),
            "label": ["guess"] * len(names),
            "split": ["unseen"] * len(names),
            "embedding": pa.ListArray.from_arrays(offsets, vectors.ravel()),
            "thumbnail": [thumbnail_of(name) for name in names],
        } | columns
        with write_results(self.results, self._settings) as writer:
            schema = writer.results.schema
            arrays = [columns.get(field.name, pa.nulls(len(names), field.type)) for field in schema]
            rows = pa.table(arrays, schema)
            writer.expect_changes(rows["path"])
            writer.add(rows)
        return self

    def prune(self, names):
        paths = [f"{name}.jpg" for name in names]
        with write_results(self.results, self._settings) as writer:
            writer.remove(pa.array(paths, pa.string()))

    def open(self):
        return open_results(self.results)

    def tables(self, names, **columns):
        """A table of labels, and of tags if it has a column `tags`."""
        file = self.folder / "table.csv"
        file.write_bytes(pd.DataFrame({"image": names, **columns}).to_csv(index=False).encode())
        kinds = [
            kind for kind, column in [("labels", "label"), ("tags", "tags")] if column in columns
        ]
        return Tables(**dict.fromkeys(kinds or ["metadata"], str(file)))
