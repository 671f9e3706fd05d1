"""The one place that starts or joins Ray. Importing this module does not import Ray."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from dermray.errors import UserError
from dermray.model.runtimes import usable_cores
from dermray.storage import Location

_OBJECT_STORE_BYTES = 1 << 30  # only file lists, models and result rows pass through it


@dataclass(frozen=True)
class Resources:
    """What the cluster has at this moment."""

    node_cpus: tuple[int, ...]  # of each node that has any
    gpus: int
    cpus_per_gpu: int  # on the GPU node that has the fewest


def has_cluster() -> bool:
    """Whether the user named a cluster. Ray's job server sets the same variable for its jobs."""
    return os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


@contextmanager
def ray_session() -> Iterator[None]:
    """Use the caller's Ray, or join the named cluster, or run a private one for the duration."""
    import ray

    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        # Below this level, Ray's core prints a false alarm about every Ray Data actor.
        level = os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")
        stack.enter_context(patch.dict(os.environ, RAY_BACKEND_LOG_LEVEL=level))
        with _native_stderr_muted():
            if has_cluster():
                _join()
            else:
                _start_embedded(stack)
        yield


def resources() -> Resources:
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return Resources(
        node_cpus=tuple(int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1),
        gpus=sum(int(node.get("GPU", 0)) for node in nodes),
        cpus_per_gpu=min(
            (int(n.get("CPU", 0) / n["GPU"]) for n in nodes if n.get("GPU")), default=0
        ),
    )


def require_visible(location: Location) -> None:
    """Refuse a local path that some node of the cluster does not have."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    if not location.is_local or not has_cluster():
        return
    exists: Any = ray.remote(num_cpus=0)(lambda path: path.exists())
    checks = {
        exists.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
        ).remote(location.path): node["NodeManagerAddress"]
        for node in ray.nodes()
        if node["Alive"]
    }
    if blind := [address for check, address in checks.items() if not ray.get(check)]:
        raise UserError(
            f"The node at {blind[0]} cannot see {location}. Use s3://, or a disk that all nodes "
            "share; a compressed tar must be unpacked or made a zip first."
        )


@contextmanager
def _native_stderr_muted() -> Iterator[None]:
    """Ray's core chatters as it starts, below Python's reach. Its failures are exceptions."""
    original = os.dup(2)
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


def _join() -> None:
    import ray

    try:
        ray.init(logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        address = os.environ["RAY_ADDRESS"]
        raise UserError(
            f"Could not join the Ray cluster at RAY_ADDRESS={address}: {error}"
        ) from None


def _start_embedded(stack: ExitStack) -> None:
    import ray
    from ray._private import node, ray_constants

    # Single-machine mode binds Ray to loopback. This process read the variable on import.
    stack.enter_context(patch.dict(os.environ, {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}))
    stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    # Even when turned off, the dashboard's process starts and probes cloud metadata addresses.
    with patch.object(node.Node, "start_api_server"):
        ray.init(
            address="local",
            num_cpus=usable_cores(),
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
