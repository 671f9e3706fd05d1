"""The `/v1` routes."""

import asyncio
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from fastapi import APIRouter, Depends, File, Request, Response
from fastapi.security import HTTPBearer

from dermray.errors import UserError
from dermray.model.heatmaps import find_target, require_head
from dermray.model.lesions import LesionPrediction, combine
from dermray.model.predictor import parse_views
from dermray.model.spec import sha256
from dermray.serving import schemas
from dermray.serving.answering import Answer, Drawing, Question
from dermray.serving.backlog import unavailable
from dermray.serving.service import Service
from dermray.vocabulary.diagnoses import display_name
from dermray.vocabulary.patient import SITES, Patient

if TYPE_CHECKING:
    from dermray.retrieval.index import Index

PROBLEMS = {
    400: "The form is malformed.",
    401: "The token is missing or wrong.",
    403: "Another site's page made the call.",
    408: "The upload took too long to arrive.",
    413: "The request or the image is too large.",
    415: "The request is not a multipart form, or the file is not an image.",
    422: "A field is wrong, the image is damaged, or the service has no index or head for this.",
    503: "Warming up, overloaded, or the model or index is out of reach. Wait `Retry-After` s.",
}

# The form's fields, by what they are for.
_FOR_DIAGNOSIS = {"age", "sex", "site", "views"}
_FOR_HEATMAP = _FOR_DIAGNOSIS | {"target"}
_FOR_SEARCH = {"k", "where", "lesion_id", "patient_id"}
_REPEATABLE = {"image", "where"}


class _Lesion(NamedTuple):
    """The answer for all of a request's photos, and the photo that counts most in it."""

    prediction: LesionPrediction
    leading: Answer
    upload: bytes


async def _service(request: Request) -> Service:
    return request.app.state.service


async def _upload(request: Request, form: Annotated[schemas.Upload, File()]) -> schemas.Upload:
    given = Counter(name for name, _ in (await request.form()).multi_items())
    if repeated := [name for name, n in given.items() if n > 1 and name not in _REPEATABLE]:
        raise UserError(f"`{repeated[0]}` is given more than once. A request is for one lesion.")
    if len(form.image) > schemas.MAX_PHOTOS:
        raise UserError(f"A request may hold at most {schemas.MAX_PHOTOS} photos of its lesion.")
    if misplaced := sorted(request.query_params.keys() & schemas.Upload.model_fields):
        raise UserError(f"`{misplaced[0]}` goes in the form (`curl -F`), not in the URL.")
    return form


Served = Annotated[Service, Depends(_service)]
Form = Annotated[schemas.Upload, Depends(_upload)]

router = APIRouter(
    prefix="/v1",
    dependencies=[Depends(HTTPBearer(auto_error=False))],  # for OpenAPI; the gate enforces it
    responses={
        status: {"model": schemas.Problem, "description": cause}
        for status, cause in PROBLEMS.items()
    },
)


@router.post("/classify")
async def classify(form: Form, service: Served) -> schemas.Classification:
    """The diagnosis and tags of one lesion, from one photo or several."""
    require_head(service.spec)
    lesion = await _ask(form, service, _settings(form, service))
    return schemas.Classification(**_predicted(lesion, form, _FOR_DIAGNOSIS))


@router.post("/embed")
async def embed(form: Form, service: Served) -> schemas.Embedding:
    """The photo's features, the same as in batch results."""
    lesion = await _ask(form, service, {"views": 1}, is_diagnosis=False)
    return schemas.Embedding(**_predicted(lesion, form, set()))


@router.post("/similar")
async def similar(form: Form, service: Served) -> schemas.Similar:
    """The index's most similar cases, with their recorded diagnoses."""
    if not service.has_index:
        raise UserError("This service has no index of cases. Start it with --index.")
    lesion = await _ask(form, service, {"views": 1}, is_diagnosis=False)
    found = await _found(form, lesion, service)
    if found["index"] is None:
        raise unavailable("The index cannot be used at present. The service's log says why.", 5)
    return schemas.Similar(**_predicted(lesion, form, _FOR_SEARCH), **found)


@router.post("/explain", response_class=Response, responses={200: {"content": {"image/png": {}}}})
async def explain(form: Form, service: Served) -> Response:
    """The heat map over the photo, as PNG. The header `Dermray-Unused` lists unused fields."""
    require_head(service.spec)
    lesion = await _ask(form, service, _settings(form, service, "overlay"))
    unused = ", ".join(_unused(lesion, form, _FOR_HEATMAP))
    headers = {"Dermray-Unused": unused} if unused else None
    return Response(lesion.leading.heatmap, media_type="image/png", headers=headers)


@router.post("/analyze")
async def analyze(form: Form, service: Served) -> schemas.Analysis:
    """All of the above from one pass through the network. What the service lacks is left empty."""
    settings = _settings(form, service, "layers")
    lesion = await _ask(form, service, settings, is_diagnosis=service.spec.predicts)
    found = await _found(form, lesion, service)
    used = _FOR_HEATMAP if service.spec.predicts else set()
    return schemas.Analysis(
        **_predicted(lesion, form, used | _FOR_SEARCH if found["index"] else used),
        **found,
        target=lesion.leading.target,
        heatmap=schemas.data_url("png", lesion.leading.heatmap),
        photo=schemas.data_url("jpeg", lesion.leading.photo),
    )


@router.get("/model")
async def model(service: Served) -> schemas.ModelCard:
    """What is being served."""
    spec, index = service.spec, await service.current_index()
    labels = [*spec.classes, *(index.choices.get("label", ()) if index else ())]
    return schemas.ModelCard(
        model=spec.fingerprint,
        backend=service.backend,
        photos=spec.photos,
        classes=list(spec.classes),
        tags=list(spec.tags),
        names={label: display_name(label) for label in labels},
        fields=sorted({field for member in spec.members for field in member.metadata.fields}),
        sites=list(SITES),
        embedding_width=spec.embedding_width,
        card=service.card,
        index=None
        if index is None
        else schemas.IndexCard(version=index.version, cases=len(index), filters=index.choices),
    )


def _settings(
    form: schemas.Upload, service: Service, drawing: Drawing = "nothing"
) -> dict[str, Any]:
    """Mistakes in the form are found here, before the request takes a place in the queue."""
    patient = Patient.parse(form.age, form.sex, form.site)
    if form.target and drawing != "nothing":
        require_head(service.spec)
        find_target(service.spec, form.target)
    views = parse_views(form.views.strip() or "auto")
    return {"patient": patient, "views": views, "target": form.target or None, "drawing": drawing}


async def _ask(
    form: schemas.Upload, service: Service, settings: dict[str, Any], is_diagnosis: bool = True
) -> _Lesion:
    questions = [Question(await image.read(), **settings) for image in form.image]
    answers = await service.answer(questions, is_diagnosis)
    prediction = combine([answer.prediction for answer in answers], service.spec)
    return _Lesion(prediction, answers[prediction.leading], questions[prediction.leading].image)


def _predicted(lesion: _Lesion, form: schemas.Upload, used: set[str]) -> dict[str, Any]:
    prediction = lesion.prediction
    weighted = zip(prediction.photos, prediction.weights, strict=True)
    return vars(prediction) | {
        "embedding": prediction.embedding.tolist(),
        "unused": _unused(lesion, form, used),
        "photos": [vars(photo) | {"weight": weight} for photo, weight in weighted],
    }


def _unused(lesion: _Lesion, form: schemas.Upload, used: set[str]) -> list[str]:
    """What was given, and either the route or the model has no use for."""
    return [name for name in form.given() if name not in used or name in lesion.prediction.unused]


async def _found(form: schemas.Upload, lesion: _Lesion, service: Service) -> dict[str, Any]:
    def search(index: Index) -> dict[str, Any]:
        [neighbors] = index.search(
            lesion.prediction.embedding[None],
            form.k,
            where=[condition for condition in form.where if condition],
            lesion_ids=[form.lesion_id],
            patient_ids=[form.patient_id],
            sha256s=[sha256(lesion.upload)],
        )
        cases = [
            schemas.Case(
                **vars(neighbor),
                name=neighbor.label and display_name(neighbor.label),
                thumbnail=schemas.data_url("jpeg", index.thumbnail(neighbor)),
            )
            for neighbor in neighbors
        ]
        return {"neighbors": cases, "vote": index.vote(neighbors), "index": index.version}

    if (index := await service.current_index()) is None:
        return {"neighbors": [], "vote": None, "index": None}
    with service.metrics.stages.labels("search").time():
        return await asyncio.to_thread(search, index)
