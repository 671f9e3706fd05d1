"""JSON as rows of text: JSON Lines, a list of records, and annotation tools' exports."""

import json
import re
from collections.abc import Iterator
from typing import Any

from dermray.errors import UserError
from dermray.tables.headers import IMAGE_SUFFIX

Record = dict[str, Any]

_MOST_COLUMNS = 2000
_IMAGE_NAME = re.compile(f"{IMAGE_SUFFIX}$", re.IGNORECASE)
# Numbers stay as they are written, so that a long id keeps its digits.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


def read_json(text: str, name: str) -> dict[str, list[str | None]]:
    """The cells of each column."""
    try:
        rows = [text_cells(record) for value in _values(text) for record in _records(value)]
    except json.JSONDecodeError as error:
        raise UserError(f"{name}, line {error.lineno}: this is not JSON ({error.msg}).") from error
    except (AttributeError, KeyError, TypeError, RecursionError) as error:
        raise UserError(
            f"{name} is JSON, but no table. It needs an object for each image, such as "
            '{"image": "a.jpg", "label": "nevus"}.'
        ) from error
    names = dict.fromkeys(column for row in rows for column in row)
    if len(names) > _MOST_COLUMNS:
        raise UserError(f"{name} has {len(names):,} distinct keys. The limit is {_MOST_COLUMNS:,}.")
    return {column: [row.get(column) for row in rows] for column in names}


def text_cells(record: Record) -> dict[str, str | None]:
    """A nested object's fields become columns under their own names, unless those are taken."""
    cells: dict[str, str | None] = {}
    nested = {}
    for name, value in record.items():
        if value is None or isinstance(value, str):
            cells[name] = value
        elif isinstance(value, dict) and "choices" not in value:
            nested[name] = value
        else:
            cells[name] = json.dumps(value, ensure_ascii=False)
    for parent, value in nested.items():
        for name, cell in text_cells(value).items():
            cells[f"{parent}.{name}" if name in cells else name] = cell
    return cells


def _values(text: str) -> Iterator[Any]:
    position = 0
    while position < len(text):
        if text[position].isspace():
            position += 1
        else:
            value, position = _DECODER.raw_decode(text, position)
            yield value


def _records(value: Any) -> Iterator[Record]:
    match value:
        case list():
            for record in value:
                yield from _records(record)
        case {"data": dict() as task, "annotations": list() as annotations}:
            yield from _label_studio(task, annotations)
        case {"images": list(), "annotations": list(), "categories": list()}:
            yield from _coco(value)
        case dict() if value and all(map(_IMAGE_NAME.search, value)):  # {"a.jpg": "nevus"}
            for image, about in value.items():
                yield {"image": image} | (about if isinstance(about, dict) else {"label": about})
        case _:
            yield value


def _label_studio(task: Record, annotations: list[Record]) -> Iterator[Record]:
    """A row for each annotator's choices. A model's `predictions` are no truth, and stay out."""
    for annotation in [a for a in annotations if not a.get("was_cancelled")] or [{"result": []}]:
        answers = (answer for answer in annotation["result"] if answer["type"] == "choices")
        yield task | {answer["from_name"]: answer["value"]["choices"] for answer in answers}


def _coco(dataset: Record) -> Iterator[Record]:
    names = {category["id"]: category["name"] for category in dataset["categories"]}
    labels: dict[str, list[str]] = {}
    for annotation in dataset["annotations"]:
        labels.setdefault(annotation["image_id"], []).append(names[annotation["category_id"]])
    for image in dataset["images"]:
        yield {"file_name": image["file_name"], "label": labels.get(image["id"])}
