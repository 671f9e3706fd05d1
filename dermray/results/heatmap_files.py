"""The files under `_heatmaps/`. They are pictures of patients, so none may outlive its row."""

import hashlib
import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from dermray.results.reader import Results
from dermray.results.schema import HEATMAP_FILES
from dermray.storage.locations import Location

_FOLDER = "_heatmaps"
_OURS = re.compile(r"\.?[\w-]*-[0-9a-f]{12}\.(jpg|npy)(\.[0-9a-f]{8}\.tmp)?")


def heatmap_stem(path: str) -> str:
    """Where an image's heat map is kept. A path is users' text, so it never becomes a file name."""
    readable = re.sub(r"[^\w-]+", "_", path.rpartition("/")[2].rsplit(".", 1)[0])[:50]
    return f"{_FOLDER}/{readable}-{hashlib.sha256(path.encode()).hexdigest()[:12]}"


def write(folder: Location, scored: pa.Table) -> None:
    for column in HEATMAP_FILES.keys() & scored.column_names:
        for path, data in zip(scored["path"].to_pylist(), scored[column].to_pylist(), strict=True):
            if data is not None:
                (folder / (heatmap_stem(path) + HEATMAP_FILES[column])).write_bytes(data)


def delete(folder: Location, paths: Iterable[str]) -> None:
    for path in paths:
        for name in _names(path):
            (folder / name).delete()


def sweep(results: Results) -> list[str]:
    """Delete the heat maps that have no row, and return the paths whose rows lack theirs."""
    entries = (results.folder / _FOLDER).walk()
    found = {f"{_FOLDER}/{entry.path}" for entry in entries if _OURS.fullmatch(entry.path)}
    lacking = []
    if results.manifest.heatmaps:
        rows = results.read(["path", "status"])
        for path in rows["path"].filter(pc.equal(rows["status"], "ok")).to_pylist():
            if not found >= (names := _names(path)):
                lacking.append(path)
            found -= names
    for name in found:
        (results.folder / name).delete()
    return lacking


def _names(path: str) -> set[str]:
    stem = heatmap_stem(path)
    return {stem + extension for extension in HEATMAP_FILES.values()}
