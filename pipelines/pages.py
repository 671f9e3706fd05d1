"""Fills the HTML templates, which extend `templates/page.html`."""

from base64 import b64encode
from collections.abc import Iterable

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

import dermray
from dermray.console import counted
from dermray.results import Results


def render_page(template: str, **values: object) -> bytes:
    """Every value is escaped. The filter `jpeg_url` puts a picture's bytes into the page."""
    pages = Environment(
        loader=PackageLoader("dermray.pipelines"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"counted": counted, "jpeg_url": _jpeg_url}
    return pages.get_template(template).render(version=dermray.__version__, **values).encode()


def thumbnails(results: Results, rows: Iterable[int]) -> dict[str, bytes | None]:
    """Those of these rows, by path."""
    parts = results.scan_rows(["path", "thumbnail"], np.unique(np.fromiter(rows, int)))
    return {row["path"]: row["thumbnail"] for part in parts for row in part.to_pylist()}


def model_title(results: Results) -> str:
    """The model's name, without the folders above it."""
    return results.manifest.model_name.rstrip("/").rpartition("/")[2]


def _jpeg_url(picture: bytes | None) -> str:
    return f"data:image/jpeg;base64,{b64encode(picture or b'').decode()}"
