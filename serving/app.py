"""The HTTP application: the routes behind the gate, with probes, pages and errors as JSON."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.routing import Route

import dermray
from dermray.errors import (
    ImageError,
    NotAnImageError,
    OversizeImageError,
    StorageError,
    UserError,
    no_such,
)
from dermray.serving import schemas
from dermray.serving.gate import Gate
from dermray.serving.reference import reference_page
from dermray.serving.routes import Served, router
from dermray.serving.service import Service

_WEB = Path(__file__).with_name("web")
_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_STATUSES = {NotAnImageError: 415, OversizeImageError: 413, StorageError: 503}


def create_app(service: Service, token: str | None) -> FastAPI:
    app = FastAPI(
        title="dermray",
        version=dermray.__version__,
        description="For research and data curation. This is not a medical device.",
        lifespan=service.running,
        docs_url=None,  # FastAPI's own pages load their scripts from another host
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    app.include_router(router)
    app.get("/healthz")(healthz)
    app.get("/readyz", responses={503: {"model": schemas.Problem}})(readyz)
    app.get("/metrics", response_class=Response)(metrics)
    pages = {
        path: Response((_WEB / name).read_bytes(), media_type=kind)
        for path, (name, kind) in _FILES.items()
    }
    pages["/docs"] = HTMLResponse(reference_page(app.openapi()))
    app.routes.extend(Route(path, page, methods=["GET"]) for path, page in pages.items())
    app.exception_handler(UserError)(_mistake)
    app.exception_handler(RequestValidationError)(_invalid_form)
    app.exception_handler(404)(_no_route)
    app.exception_handler(Exception)(_fault)
    app.add_middleware(
        Gate,
        service=service,
        token=token,
        public={*pages, "/openapi.json", "/healthz", "/readyz"},
        guarded=set(app.openapi()["paths"]),
    )
    return app


async def healthz() -> schemas.Status:
    """Whether the process is alive. Needs no token."""
    return schemas.Status()


async def readyz(service: Served) -> schemas.Status:
    """Whether a warmed-up replica of the model is running. Needs no token."""
    await service.require_ready()
    return schemas.Status()


async def metrics(service: Served) -> Response:
    """For Prometheus."""
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _mistake(_request: Request, error: UserError) -> Response:
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 422)
    cause = f"The upload cannot be read: {error}." if isinstance(error, ImageError) else str(error)
    return JSONResponse({"detail": cause}, status, {"Retry-After": "5"} if status == 503 else None)


async def _invalid_form(_request: Request, error: RequestValidationError) -> Response:
    return JSONResponse({"detail": " ".join(map(_describe, error.errors()[:5]))}, 422)


def _describe(fault: dict[str, Any]) -> str:
    name = str(fault["loc"][1]) if len(fault["loc"]) > 1 else "image"
    if fault["type"] == "extra_forbidden":
        return str(no_such("field", name, schemas.Upload.model_fields))
    if name == "image":
        return "`image` must be an uploaded file, as in `curl -F image=@a.jpg`."
    return f"`{name}`: {fault['msg']}."


async def _no_route(_request: Request, _error: Exception) -> Response:
    return JSONResponse({"detail": "There is no such route. /docs lists them."}, 404)


async def _fault(_request: Request, _error: Exception) -> Response:
    return JSONResponse({"detail": "The service failed. Its log has the cause."}, 500)
