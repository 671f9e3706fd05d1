"""The one place that starts or joins Ray. Importing this module does not import Ray."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from dermray.console import duration, say
from dermray.errors import UserError
from dermray.model.runtimes import usable_cores
from dermray.storage.locations import Location

_OBJECT_STORE_BYTES = 1 << 30  # only file lists, models and result rows pass through it
_NODE_WAIT_SECONDS = 1800  # a cloud's new node must first install its libraries
_PROBED_FILES = 1000


@dataclass(frozen=True)
class Resources:
    """What the cluster has at this moment."""

    node_cpus: tuple[int, ...]  # of each node that has any
    gpus: int
    cpus_per_gpu: int  # on the GPU node that has the fewest


def has_cluster() -> bool:
    """Whether the user named a cluster, as Ray's job server does too, or has joined one."""
    if os.environ.get("RAY_ADDRESS", "local") not in ("", "local"):
        return True
    ray = sys.modules.get("ray")
    return ray is not None and ray.is_initialized() and len(_live_nodes()) > 1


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


def confine_replica() -> None:
    """In a replica's constructor: on a Ray that is bound to loopback, listen only there too.

    Once the constructor returns, Serve opens a gRPC port on all interfaces, and no option stops it.
    """
    import ray
    from ray._common import network_utils, tls_utils
    from ray._private import ray_constants
    from ray.serve._private import replica

    if not ray_constants.ENABLE_RAY_CLUSTER:
        own = network_utils.build_address(ray.util.get_node_ip_address(), 0)
        replica.add_port_to_grpc_server = lambda server, address: tls_utils.add_port_to_grpc_server(
            server, own
        )


def resources() -> Resources:
    """A cluster with no CPUs is waited for: only its first worker tells whether it has GPUs."""
    if not _has_cpus():
        _await_worker()
    nodes = [node["Resources"] for node in _live_nodes()]
    return Resources(
        node_cpus=tuple(int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1),
        gpus=sum(int(node.get("GPU", 0)) for node in nodes),
        cpus_per_gpu=min(
            (int(n.get("CPU", 0) / n["GPU"]) for n in nodes if n.get("GPU")), default=0
        ),
    )


def require_visible(locations: Iterable[Location]) -> None:
    """Refuse local paths that some node of the cluster cannot read."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    if not has_cluster():
        return
    probes = _one_of_each_folder(each.url for each in locations if each.is_local)
    # What this machine cannot read either is a fault of that file alone.
    if not (paths := [path for path in probes if os.access(path, os.R_OK)]):
        return
    first_hidden: Any = ray.remote(num_cpus=0)(
        lambda paths: next((path for path in paths if not os.access(path, os.R_OK)), None)
    )
    checks = {
        first_hidden.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
        ).remote(paths): node["NodeManagerAddress"]
        for node in _live_nodes()
    }
    for check, address in checks.items():
        if hidden := ray.get(check):
            raise UserError(
                f"The node at {address} cannot see {hidden}. Use s3://, or a disk that all nodes "
                "share; a compressed tar must be unpacked or made a zip first."
            )


def _one_of_each_folder(paths: Iterable[str]) -> list[str]:
    """Where folders are too many, the deepest give way: disks are mounted near the root."""
    chosen = {path.rpartition("/")[0]: path for path in paths}
    while len(chosen) > _PROBED_FILES:
        depth = max(folder.count("/") for folder in chosen)
        chosen = {"/".join(folder.split("/")[:depth]): path for folder, path in chosen.items()}
    return list(chosen.values())


def _live_nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def _has_cpus() -> bool:
    return any(node["Resources"].get("CPU", 0) >= 1 for node in _live_nodes())


def _await_worker() -> None:
    import ray

    say(f"The cluster has no worker yet. Waiting up to {duration(_NODE_WAIT_SECONDS)} for one.")
    # A task that has nowhere to run is also what makes an autoscaler start a node.
    ray.wait([ray.remote(num_cpus=1)(lambda: None).remote()], timeout=_NODE_WAIT_SECONDS)
    if not _has_cpus():
        raise UserError("No worker joined the cluster. `ray status` tells why.")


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
