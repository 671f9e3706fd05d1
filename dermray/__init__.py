"""Train skin-lesion classifiers, score image archives, find similar cases and serve them.

For research and data curation. This is not a medical device.
"""

import os

import lazy_loader

__version__ = "0.3.0"

# These libraries read their settings on import, so this comes before any of them.
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# The public names are listed in `__init__.pyi`, and imported on first use: `import dermray` must
# not cost torch, Ray or FAISS.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
