"""Queries drawn beside their neighbours."""

import io
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from dermray.images.thumbnails import THUMBNAIL_SIDE
from dermray.retrieval.index import Index
from dermray.retrieval.neighbors import Neighbor
from dermray.vocabulary.diagnoses import display_name

_ACROSS = 5  # neighbours in a row
_PHOTO = THUMBNAIL_SIDE, THUMBNAIL_SIDE * 3 // 4
_GAP, _LINE, _LINES = 16, 17, 5
_CELL = _PHOTO[0] + _GAP, _PHOTO[1] + _LINES * _LINE + _GAP
_INK, _SOFT, _WASH, _ACCENT = "#1b2430", "#5b6675", "#f5f7f9", "#1c5fa8"
_FOOTER = "Diagnoses under the cases are recorded ones. For research: not a medical device."


def draw_neighbors(
    index: Index, queries: Sequence[Image.Image], found: Sequence[Sequence[Neighbor]]
) -> Image.Image:
    """Each query in the first column, and its neighbours to the right, nearest first."""
    heights = [max(1, -(-len(neighbors) // _ACROSS)) for neighbors in found]
    size = (_ACROSS + 1) * _CELL[0] + _GAP, sum(heights) * _CELL[1] + 2 * _GAP + _LINE
    sheet = Image.new("RGB", size, "white")
    row = 0
    for query, neighbors, height in zip(queries, found, heights, strict=True):
        lines = ["Query"]
        if vote := index.vote(neighbors):
            shares = list(vote.shares.items())[: _LINES - 2]
            lines += ["The neighbours' vote:", *(f"{s:.0%} {display_name(n)}" for n, s in shares)]
        _draw_cell(sheet, 0, row, query, lines, _ACCENT)
        for rank, neighbor in enumerate(neighbors):
            data = index.thumbnail(neighbor)
            photo = Image.open(io.BytesIO(data), formats=["JPEG"]) if data else None
            down, across = divmod(rank, _ACROSS)
            _draw_cell(sheet, 1 + across, row + down, photo, _caption(neighbor), _INK)
        row += height
    ImageDraw.Draw(sheet).text((_GAP, size[1] - _GAP - _LINE), _FOOTER, _SOFT, _font(False))
    return sheet


def _caption(neighbor: Neighbor) -> list[str]:
    lines = [
        display_name(neighbor.label) if neighbor.label else "No recorded diagnosis",
        neighbor.confirmation,
        neighbor.patient_summary,
        ", ".join(neighbor.tags or ()),
        f"{neighbor.distance:.3f} · {neighbor.image_id}",
    ]
    return [line for line in lines if line]


def _draw_cell(
    sheet: Image.Image, column: int, row: int, photo: Image.Image | None, lines: list[str], ink: str
) -> None:
    left, top = _GAP + column * _CELL[0], _GAP + row * _CELL[1]
    blank = Image.new("RGB", _PHOTO, _WASH)
    sheet.paste(
        ImageOps.pad(photo.convert("RGB"), _PHOTO, color=_WASH) if photo else blank, (left, top)
    )
    pen = ImageDraw.Draw(sheet)
    for number, line in enumerate(lines):
        font, text = _font(bold=number == 0), " ".join(line.split())[:60]
        while font.getlength(text) > _PHOTO[0]:
            text = text[:-2] + "…"
        pen.text((left, top + _PHOTO[1] + 4 + number * _LINE), text, _SOFT if number else ink, font)


@cache
def _font(bold: bool) -> ImageFont.FreeTypeFont:
    """Matplotlib's, which has more than Latin letters. It is found without the slow import."""
    spec = find_spec("matplotlib")
    assert spec is not None
    fonts = Path(spec.origin or "").parent / "mpl-data" / "fonts" / "ttf"
    return ImageFont.truetype(fonts / f"DejaVuSans{'-Bold' if bold else ''}.ttf", 12)
