"""What Hugging Face keeps in the schema of a Parquet file."""

import json

import pyarrow as pa


def class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The names of the classes, for each column that holds their numbers."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        kinds = {n: f.get("feature", f) for n, f in features.items() if isinstance(f, dict)}
        return {name: kind["names"] for name, kind in kinds.items() if "names" in kind}
    except (TypeError, KeyError, ValueError):
        return {}
