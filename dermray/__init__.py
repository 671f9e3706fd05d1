"""Train skin-lesion classifiers, score image archives, find similar cases and serve them.

For research and data curation. This is not a medical device.
"""

import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# These libraries read their settings on import, so this comes before any of them.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
    OPENVINO_TELEMETRY_OPTOUT="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)

# The stages are imported as `dermray.training` and so on, so that a user's own `training.py`
# cannot shadow one. A wheel holds them inside this package; a checkout keeps them beside it.
if not (Path(__file__).parent / "training").exists():
    __path__.append(str(Path(__file__).parent.parent))

# Imported on first use: `import dermray` must not cost torch, Ray or FAISS.
_PUBLIC = {
    "demo": "walkthrough",
    "train": "training.train",
    "ensemble": "training.ensemble",
    "Explanation": "model.heatmaps",
    "explain": "model.explain",
    "Prediction": "model.predictor",
    "Predictor": "model.predictor",
    "load": "model.predictor",
    "ScoreSummary": "pipelines.score",
    "score": "pipelines.score",
    "Evaluation": "pipelines.evaluation.record",
    "evaluate": "pipelines.evaluate",
    "export": "pipelines.export",
    "Audit": "pipelines.audit_findings",
    "audit": "pipelines.audit",
    "Index": "retrieval.index",
    "IndexSummary": "retrieval.update",
    "Neighbor": "retrieval.neighbors",
    "Similar": "retrieval.query",
    "Vote": "retrieval.neighbors",
    "add_to_index": "retrieval.update",
    "build_index": "retrieval.update",
    "open_index": "retrieval.index",
    "remove_from_index": "retrieval.update",
    "search": "retrieval.query",
    "serve": "serving.server",
    "ImageError": "errors",
    "Tables": "data.table_options",
    "UserError": "errors",
    "download": "data.download",
    "merge_labels": "data.label_names",
}
__all__ = sorted(_PUBLIC)

if TYPE_CHECKING:
    from dermray.data.download import download as download
    from dermray.data.label_names import merge_labels as merge_labels
    from dermray.data.table_options import Tables as Tables
    from dermray.errors import ImageError as ImageError
    from dermray.errors import UserError as UserError
    from dermray.model.explain import explain as explain
    from dermray.model.heatmaps import Explanation as Explanation
    from dermray.model.predictor import Prediction as Prediction
    from dermray.model.predictor import Predictor as Predictor
    from dermray.model.predictor import load as load
    from dermray.pipelines.audit import audit as audit
    from dermray.pipelines.audit_findings import Audit as Audit
    from dermray.pipelines.evaluate import evaluate as evaluate
    from dermray.pipelines.evaluation.record import Evaluation as Evaluation
    from dermray.pipelines.export import export as export
    from dermray.pipelines.score import ScoreSummary as ScoreSummary
    from dermray.pipelines.score import score as score
    from dermray.retrieval.index import Index as Index
    from dermray.retrieval.index import open_index as open_index
    from dermray.retrieval.neighbors import Neighbor as Neighbor
    from dermray.retrieval.neighbors import Vote as Vote
    from dermray.retrieval.query import Similar as Similar
    from dermray.retrieval.query import search as search
    from dermray.retrieval.update import IndexSummary as IndexSummary
    from dermray.retrieval.update import add_to_index as add_to_index
    from dermray.retrieval.update import build_index as build_index
    from dermray.retrieval.update import remove_from_index as remove_from_index
    from dermray.serving.server import serve as serve
    from dermray.training.ensemble import ensemble as ensemble
    from dermray.training.train import train as train
    from dermray.walkthrough import demo as demo


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'dermray' has no attribute {name!r}")
    return getattr(import_module(f"dermray.{_PUBLIC[name]}"), name)


def __dir__() -> list[str]:
    return __all__
