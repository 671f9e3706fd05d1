"""WebDataset's convention: in a tar, `a.cls` and `a.json` describe the image `a.jpg`."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from dermray.images.containers import Member, as_fields

MAX_BYTES = 10**6
_AFTER_KEY = re.compile(r"\.[^/]*$")  # from the first dot of the file's name
_SIDECAR = re.compile(r"(^|/)[^./][^/]*\.(cls|json)$", re.IGNORECASE)


def is_sidecar(name: str) -> bool:
    return bool(_SIDECAR.search(name))


class Sidecars:
    def __init__(self) -> None:
        self._by_name: dict[str, dict[str, Any]] = defaultdict(dict)
        self.unreadable: list[str] = []

    def add(self, name: str, data: bytes) -> None:
        stem, _, extension = name.rpartition(".")
        try:
            if extension.lower() == "cls":  # a `label` in the JSON wins, as it may be a name
                self._by_name[stem].setdefault("label", data.decode("utf-8-sig"))
            elif isinstance(record := json.loads(data), dict):
                self._by_name[stem].update(_flattened(record))
        except (ValueError, RecursionError):
            self.unreadable.append(name)

    def describe(self, members: list[Member]) -> list[Member]:
        """The members with their `fields`. Of two with one name, neither is known to be meant."""
        if not self._by_name:
            return members
        return [member._replace(fields=self._fields(member.name)) for member in members]

    def _fields(self, name: str) -> str | None:
        if re.search(r"#\d+$", name):
            return None
        stems = (name.rpartition(".")[0], name, _AFTER_KEY.sub("", name))
        return as_fields(next(filter(None, map(self._by_name.get, stems)), {}))


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    """A nested value goes by its own name, as in the ISIC Archive's `meta.clinical.sex`."""
    flat: dict[str, Any] = {}
    for path, value in sorted(_leaves(record, ()), key=lambda leaf: len(leaf[0])):
        flat[".".join(path) if path[-1] in flat else path[-1]] = value
    return flat


def _leaves(
    record: dict[str, Any], above: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*above, name))
        else:
            yield (*above, name), value
