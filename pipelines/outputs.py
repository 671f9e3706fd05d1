"""Checks on a table or a page that is about to be made from RESULTS."""

import os
from pathlib import PurePosixPath

from dermray.errors import UserError
from dermray.results import Results
from dermray.storage.locations import Location
from dermray.storage.outputs import check_output


def check_output_of(results: Results, out: str | os.PathLike[str], *suffixes: str) -> None:
    """Refuse now, before the work is done. A name without a suffix may be a pipe."""
    location = check_output(out)
    if location.url.startswith(f"{results.folder}/"):
        raise UserError(
            f"{out} is inside {results.folder}, which pandas and other Parquet readers could then "
            "not open. Name a file outside it."
        )
    if PurePosixPath(location.name).suffix.lower() not in ("", *suffixes):
        raise UserError(f"{out} must end in {' or '.join(suffixes)}.")


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not 0 <= threshold <= 1:
        raise UserError(f"--threshold is a malignancy from 0 to 1, such as 0.2, not {threshold:g}.")


def require_rows(results: Results) -> None:
    if not len(results):
        raise UserError(f"{results.folder} has no rows yet. Run `dermray score` to its end.")


def output_folder(out: str | os.PathLike[str], source: Location | None) -> Location:
    """The folder for an export of several files, made from what is in the folder `source`."""
    folder = Location.of(out)
    if folder.entry():
        raise UserError(f"{out} is a file. Name a folder to write to.")
    if source and f"{folder}/".startswith(f"{source}/"):
        raise UserError(f"{out} is inside {source}. Name a folder outside it.")
    return folder
