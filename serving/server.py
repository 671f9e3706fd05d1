"""`serve`: HTTP in this process, and the model in Ray Serve replicas.

A cluster puts the same app behind Serve's proxy (`deployments.py`). Going without it here saves
a hop, opens the probes before Ray is up, and keeps a refused upload out of memory.
"""

import logging
import math
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import uvicorn

from dermray.cluster import Resources, Workers, has_cluster, plan_workers, ray_session, resources
from dermray.console import say
from dermray.errors import UserError
from dermray.model.folder import Model, ModelSource, open_model
from dermray.model.runtimes import Backend, Precision, RuntimeName, choose_backend
from dermray.serving.access import TOKEN_VARIABLE, configured_token, is_loopback
from dermray.serving.app import create_app
from dermray.serving.service import Replicas, Service

_MAX_REPLICA_CPUS = 12  # enough for a lone photo's ten views; one interpreter feeds few more
_DRAIN_SECONDS = 15


def serve(
    model: ModelSource,
    index: str | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    runtime: RuntimeName = "auto",
    precision: Precision = "auto",
) -> None:
    """Serve a model, and similar cases if there is an index, until interrupted."""
    token = configured_token()
    if not token and not is_loopback(host):
        raise UserError(
            f"Other machines can reach {host!r}, so set {TOKEN_VARIABLE} to a long secret first. "
            "Callers then send it as a bearer token."
        )
    opened = open_model(model)
    service = Service(opened, index)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        listener = stack.enter_context(_listen(host, port))
        # Entered before the HTTP server, so that requests in progress finish before Ray stops.
        ray_stack = stack.enter_context(ExitStack())
        stack.enter_context(answering_http(service, token, listener))
        import ray  # slow, so after the probes have opened

        device = None
        if is_shared := has_cluster() or ray.is_initialized():
            ray_stack.enter_context(ray_session())
            device = "cuda" if resources().gpus else "cpu"
        backend = choose_backend(opened, runtime, precision, device)
        ray_stack.enter_context(ray_session())  # a private Ray starts only once the options hold
        if threading.current_thread() is threading.main_thread():  # after Ray has set its own
            earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
            ray_stack.callback(signal.signal, signal.SIGTERM, earlier)
        address, port = listener.getsockname()[:2]
        name = f"dermray-{port}"
        if is_shared:  # a private Ray takes its replicas with it
            ray_stack.callback(_withdraw, name)
        service.replicas = _deploy(opened, backend, name)
        while service.backend is None:
            if service.warm_up_failure:
                raise UserError(f"The model did not start. {service.warm_up_failure}")
            time.sleep(0.05)
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        say(f"Ready at {url} (Ctrl-C stops). Open it in a browser, or see /docs for the API.")
        while True:
            time.sleep(1)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen: {error}. Choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def answering_http(service: Service, token: str | None, listener: socket.socket) -> Iterator[None]:
    config = uvicorn.Config(
        create_app(service, token),
        log_level="error",
        access_log=False,
        timeout_keep_alive=90,  # longer than clients and load balancers keep a connection
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def _plan_replicas(cluster: Resources) -> Workers:
    """A replica for each GPU, or as few as use one machine's cores."""
    if cluster.gpus:
        return plan_workers(cluster)
    cores = max(cluster.node_cpus)
    return plan_workers(Resources((cores,)), math.ceil(cores / _MAX_REPLICA_CPUS))


def _deploy(model: Model, backend: Backend, name: str) -> Replicas:
    import ray
    from ray import serve

    from dermray.serving.deployments import QUIET, ModelReplica, RayReplicas

    plan = _plan_replicas(resources(use_gpus=backend.device == "cuda"))
    say(f"Running {backend}, on {plan.describe('replica')}.")
    deployment = ModelReplica.options(  # type: ignore[attr-defined]
        num_replicas=plan.count,
        ray_actor_options={"num_cpus": plan.cpus, "num_gpus": plan.gpus},
        max_constructor_retry_count=1,  # only at the start: a lost replica is retried without end
    )
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    serve.start(proxy_location="Disabled", logging_config=QUIET)
    application = deployment.bind(ray.put(backend.portable(model)), backend)
    try:
        return RayReplicas(serve.run(application, name=name, route_prefix=None))
    except RuntimeError as error:  # which names no cause
        failed = serve.status().applications[name].deployments["ModelReplica"]
        cause = failed.message.strip().rpartition("\n")[2] or str(error)
        raise UserError(f"The model did not start. {cause}") from None


def _withdraw(name: str) -> None:
    from ray import serve

    if name in serve.status().applications:
        serve.delete(name)
    # Left running without proxies, Serve would give a later `serve deploy` no HTTP.
    if not (status := serve.status()).applications and not status.proxies:
        serve.shutdown()
