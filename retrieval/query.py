"""`search`: from photos to their similar cases."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, overload

from PIL import Image

from dermray.errors import UserError
from dermray.images.thumbnails import shrink
from dermray.model.overlays import as_png
from dermray.model.predictor import ImageInput, Prediction, Predictor, load
from dermray.model.spec import sha256
from dermray.results.filters import Where
from dermray.retrieval.index import Ids, IndexSource, open_index
from dermray.retrieval.neighbors import Neighbor, Vote
from dermray.retrieval.picture import draw_neighbors
from dermray.storage.locations import Location
from dermray.storage.outputs import check_output, write_output
from dermray.vocabulary.patient import Patient


@dataclass(frozen=True)
class Similar:
    neighbors: list[Neighbor]
    vote: Vote | None  # None where no neighbour has a recorded diagnosis
    unfamiliar: bool | None  # the query is unlike the training data, so distances mean little


@overload
def search(images: ImageInput, index: IndexSource, k: int = 5, **options: Any) -> Similar: ...


@overload
def search(
    images: list[ImageInput], index: IndexSource, k: int = 5, **options: Any
) -> list[Similar]: ...


def search(  # type: ignore[misc]
    images: Any,
    index: IndexSource,
    k: int = 5,
    *,
    where: Where = None,
    lesion_id: str | Ids = None,
    patient_id: str | Ids = None,
    distinct: bool = True,
    out: str | os.PathLike[str] | None = None,
    predictor: Predictor | None = None,
) -> Any:
    """The most similar cases to one image, or a list of them for a list of images.

    Args:
        where, distinct: as for `Index.search`.
        lesion_id, patient_id: the query's own, which are left out. One for all, or one each.
        out: a PNG to draw the queries beside their neighbours in.
        predictor: from `load`, to save opening the index's model for each call.
    """
    queries = list(images) if isinstance(images, list | tuple) else [images]
    if out and check_output(out).name[-4:].lower() != ".png":
        raise UserError(f"{out} must end in .png.")
    opened = open_index(index)
    opened.search([], k, where=where)  # refuses a bad option before the model is loaded
    model = predictor or load(opened.model)
    opened.require_model(model.spec, "the predictor's")

    def embed_query(image: ImageInput) -> tuple[Prediction, Image.Image, str | None]:
        photo = model.open(image)
        data = Location.of(image).read_bytes() if isinstance(image, str | os.PathLike) else image
        digest = sha256(data) if isinstance(data, bytes) else None
        return model.predict_photo(photo, Patient(), 1), shrink(photo.image), digest

    with ThreadPoolExecutor(model.concurrency) as pool:
        embedded = list(pool.map(embed_query, queries))
    found = opened.search(
        [prediction.embedding for prediction, _, _ in embedded],
        k,
        where=where,
        lesion_ids=_each(lesion_id, len(queries)),
        patient_ids=_each(patient_id, len(queries)),
        sha256s=[digest for _, _, digest in embedded],
        distinct=distinct,
    )
    if out:
        pictures = [picture for _, picture, _ in embedded]
        write_output(out, as_png(draw_neighbors(opened, pictures, found)))
    answers = [
        Similar(neighbors, opened.vote(neighbors), prediction.unfamiliar)
        for neighbors, (prediction, _, _) in zip(found, embedded, strict=True)
    ]
    return answers if isinstance(images, list | tuple) else answers[0]


def _each(ids: str | Ids, count: int) -> Sequence[str | None] | None:
    return [ids] * count if isinstance(ids, str | int) else ids
