"""RESULTS written by hand, so that a test chooses the model's answers."""

import numpy as np
import pandas as pd
import pyarrow as pa

from dermray.model.spec import BackboneSpec, Member, ModelSpec
from dermray.model.views import View
from dermray.results import ResultsManifest, write_results
from dermray.storage.locations import Location

HAM = ("akiec", "bcc", "bkl", "df", "mel", "nv", "vasc")
_BACKBONE = BackboneSpec(
    name="none",
    image_size=8,
    color_constancy=False,
    mean=(),
    std=(),
    width=2,
    pooled=True,
    gflops=0,
)


def image_ids(count):
    return [f"ISIC_{n:07}" for n in range(count)]


def write_answers(folder, classes, probabilities, tag_scores=None, malignant=None, **columns):
    """`tag_scores` is a column of confidences for each tag. Other columns replace the defaults."""
    tag_scores, ids = tag_scores or {}, image_ids(len(probabilities))
    spec = ModelSpec(
        members=[Member(backbone=_BACKBONE)],
        views=[View()],
        classes=classes,
        tags=list(tag_scores),
        malignant=malignant or {},
    )
    columns = {
        "path": [f"{name}.jpg" for name in columns.get("image_id", ids)],
        "image_id": ids,
        "status": ["ok"] * len(ids),
        "split": ["unseen"] * len(ids),
        **{f"prob_{c}": p for c, p in zip(classes, np.transpose(probabilities), strict=True)},
        **{f"tag_{name}": scores for name, scores in tag_scores.items()},
        **columns,
    }
    settings = ResultsManifest(model=spec, model_name="by-hand", views=1, precision="fp32")
    with write_results(Location.of(folder), settings) as writer:
        schema = writer.results.schema
        cells = [
            pa.array(columns.get(name, [None] * len(ids)), from_pandas=True)
            for name in schema.names
        ]
        writer.add(pa.table(cells, schema.names).cast(schema))
    return folder


def write_table(path, count=None, **columns):
    ids = image_ids(count or len(next(iter(columns.values()))))
    pd.DataFrame({"image": ids, **columns}).to_csv(path, index=False)
    return path


def answers_that_are(right, truth, classes=2):
    """Probabilities of 0.8 for the true class where `right`, and else for the next class."""
    top = (np.asarray(truth) + ~np.asarray(right, bool)) % classes
    return np.where(np.eye(classes, dtype=bool)[top], 0.8, 0.2 / (classes - 1))
