"""Writes the graph, the settings that its inputs are made from, and a program that makes them."""

import json
import os
from importlib.resources import files
from typing import Any

from dermray.console import say
from dermray.model.folder import ModelSource, open_model
from dermray.model.metadata import AGE_THRESHOLDS
from dermray.model.spec import ModelSpec
from dermray.model.views import FULL_VIEWS, decoding_side
from dermray.pipelines.onnx_export.graph import input_names, onnx_graph
from dermray.pipelines.outputs import output_folder
from dermray.storage.locations import Location
from dermray.storage.outputs import check_output, write_output
from dermray.vocabulary.patient import SITES, site_lineage

_GRAPH_FILE = "model.onnx"


def export_onnx(model: ModelSource, out: str | os.PathLike[str]) -> Location:
    opened = open_model(model)
    folder = output_folder(out, opened.folder)
    written = {
        "settings.json": json.dumps(_settings(opened.spec), indent=1).encode(),
        "example.py": (files(__package__) / "example.py").read_bytes(),
    }
    if card := opened.card():  # which has the weights' licence
        written["model_card.md"] = card.encode()
    for name in (*written, _GRAPH_FILE):
        check_output(folder / name)
    say("Converting the model to ONNX.")
    written[_GRAPH_FILE] = onnx_graph(opened)
    for name, data in written.items():
        write_output(folder / name, data)
    say(f"Wrote {folder / _GRAPH_FILE}. The example.py beside it runs it on a photo.")
    return folder


def _settings(spec: ModelSpec) -> dict[str, Any]:
    return {
        "model": spec.fingerprint,
        "classes": spec.classes,
        "malignant_classes": spec.malignant_classes,
        "tags": spec.tags,
        "tag_threshold": spec.tag_threshold and spec.tag_threshold.model_dump(),
        "decoding_side": max(decoding_side(m.backbone.image_size) for m in spec.members),
        "views": [view._asdict() for view in spec.views[: FULL_VIEWS if spec.predicts else 1]],
        "age_thresholds": AGE_THRESHOLDS.tolist(),
        "sites": {site: site_lineage(site) for site in SITES},
        "members": [
            {
                "inputs": input_names(spec, index),
                "image_size": member.backbone.image_size,
                "color_constancy": member.backbone.color_constancy,
                **member.metadata.model_dump(),
            }
            for index, member in enumerate(spec.members)
        ],
    }
