"""Fills the HTML templates, which extend `templates/page.html`."""

from base64 import b64encode

from jinja2 import Environment, PackageLoader, StrictUndefined

import dermray
from dermray.console import counted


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


def _jpeg_url(picture: bytes | None) -> str:
    return f"data:image/jpeg;base64,{b64encode(picture or b'').decode()}"
