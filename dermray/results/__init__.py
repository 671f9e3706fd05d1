"""RESULTS: a Parquet dataset with one row for each image, read and written only here."""

from dermray.results.heatmap_files import heatmap_stem
from dermray.results.reader import Results, open_results
from dermray.results.schema import (
    EXTRAS,
    HEATMAP_FILES,
    METADATA,
    ResultsManifest,
    results_schema,
)
from dermray.results.writer import ResultsWriter, write_results

__all__ = [
    "EXTRAS",
    "HEATMAP_FILES",
    "METADATA",
    "Results",
    "ResultsManifest",
    "ResultsWriter",
    "heatmap_stem",
    "open_results",
    "results_schema",
    "write_results",
]
