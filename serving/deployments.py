"""The Ray Serve deployments: model replicas and, on a cluster, the ingress in front of them."""

import asyncio
from typing import Any

import ray
from fastapi import FastAPI
from pydantic import BaseModel
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from dermray.cluster import confine_replica
from dermray.console import warn
from dermray.errors import UserError
from dermray.model.folder import Model, open_model
from dermray.model.gpus import why_cuda_is_unusable
from dermray.model.predictor import Predictor
from dermray.model.runtimes import Backend, Precision, RuntimeName, choose_backend
from dermray.serving.access import configured_token
from dermray.serving.answering import Answer, Answerer, Question
from dermray.serving.app import create_app
from dermray.serving.backlog import unavailable
from dermray.serving.service import Service

QUIET = {"enable_access_log": False, "log_level": "WARNING"}


class Settings(BaseModel, extra="forbid"):
    """The `args` of a Serve config. Every node must be able to read both paths."""

    model: str
    index: str | None = None
    runtime: RuntimeName = "auto"
    precision: Precision = "auto"


# The ingress bounds the queue. Letting it form here spares the replica the router's back-off.
@serve.deployment(max_ongoing_requests=256, health_check_period_s=1, logging_config=QUIET)
class ModelReplica:
    """Takes as many threads as it was given CPUs, and a GPU if it was given a share of one."""

    def __init__(self, source: str | ray.ObjectRef[Model], how: Backend | Settings) -> None:
        confine_replica()
        model = open_model(source) if isinstance(source, str) else ray.get(source)
        given = ray.get_runtime_context().get_assigned_resources()
        if isinstance(how, Settings):
            how = choose_backend(model, how.runtime, how.precision, _device(given.get("GPU", 0)))
        how = how.on_this_machine(model)
        self._answerer = Answerer(Predictor(model, how, max(1, int(given.get("CPU", 1)))))

    async def __call__(self, question: Question) -> Answer | UserError:
        return await self._answerer(question)

    async def ping(self) -> None:
        await self._answerer.ping()


def _device(gpus: float) -> str:
    if gpus and (fault := why_cuda_is_unusable()):
        warn(f"This replica's GPU cannot be used: {fault}.")
        return "cpu"
    return "cuda" if gpus else "cpu"


class RayReplicas:
    """Whichever `ModelReplica` is free. While there is none, Serve holds a call for the next."""

    def __init__(self, handle: DeploymentHandle) -> None:
        self._handle = handle

    async def __call__(self, question: Question) -> Answer | UserError:
        return await _call(self._handle, question)

    async def ping(self) -> None:
        await _call(self._handle.ping)


async def _call(method: DeploymentHandle, *arguments: Any) -> Any:
    # A second try hides the loss of a replica. No third: this upload may be what kills them.
    for _ in range(2):
        response = method.remote(*arguments)
        try:
            return await response
        except asyncio.CancelledError:
            response.cancel()  # or the replica would work through what nobody waits for
            raise
        except RayTaskError:
            raise
        except RayError, RayServeException:
            continue
    raise unavailable("The model is restarting.", 5)


# One, so that metrics and the queue are whole, and on the head, which is never scaled away.
# It refuses overload itself, and in JSON.
@serve.deployment(
    num_replicas=1,
    max_ongoing_requests=10_000,
    ray_actor_options={"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}},
    logging_config=QUIET,
)
@serve.ingress()
class Ingress:
    def __init__(self, replicas: DeploymentHandle, settings: Settings) -> None:
        self._service = Service(open_model(settings.model), settings.index, RayReplicas(replicas))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._service, configured_token())


def build(settings: Settings) -> serve.Application:
    """The `import_path` of a Serve config."""
    replicas = ModelReplica.bind(settings.model, settings)  # type: ignore[attr-defined]
    return Ingress.bind(replicas, settings)  # type: ignore[attr-defined]
