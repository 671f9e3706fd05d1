"""The one place that starts or joins Ray. Importing this module does not import Ray."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from dermray.console import counted, duration, say, warn
from dermray.errors import UserError
from dermray.model.gpus import why_cuda_is_unusable
from dermray.model.runtimes import usable_cores
from dermray.storage.locations import Location

_OBJECT_STORE_BYTES = 1 << 30  # only file lists, models and result rows pass through it
_NODE_WAIT_SECONDS = 1800  # a cloud's new node must first install its libraries
_PROBED_FILES = 1000

_cuda_faults: dict[str, str | None] = {}  # by node id, so that each node is asked once


@dataclass(frozen=True)
class Resources:
    """What the cluster has at this moment."""

    node_cpus: tuple[int, ...]  # of each node that has any
    gpus: int = 0
    cpus_per_gpu: int = 0  # on the GPU node that has the fewest


@dataclass(frozen=True)
class Workers:
    """How many workers a stage starts, and what each one holds."""

    count: int
    cpus: int
    gpus: int

    def describe(self, noun: str) -> str:
        each = f"{counted(self.cpus, 'CPU')}{' and a GPU' if self.gpus else ''}"
        return f"{counted(self.count, noun)} with {each}"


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
        if "RAY_BACKEND_LOG_LEVEL" not in os.environ:
            stack.enter_context(_variable_set("RAY_BACKEND_LOG_LEVEL", "fatal"))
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


def resources(use_gpus: bool = True) -> Resources:
    """A cluster with no CPUs is waited for: only its first worker tells whether it has GPUs."""
    if not _has_cpus():
        _await_worker()
    nodes = _live_nodes()
    cpus = [int(node["Resources"].get("CPU", 0)) for node in nodes]
    gpu_nodes = [node for node in nodes if use_gpus and node["Resources"].get("GPU")]
    offers = [node["Resources"] for node in gpu_nodes] if _torch_can_use(gpu_nodes) else []
    return Resources(
        node_cpus=tuple(filter(None, cpus)),
        gpus=sum(int(offer["GPU"]) for offer in offers),
        cpus_per_gpu=min((int(offer.get("CPU", 0) / offer["GPU"]) for offer in offers), default=0),
    )


def plan_workers(
    cluster: Resources, count: int | None = None, max_cpus: int | None = None
) -> Workers:
    """Give each worker a GPU if there are any, and otherwise as many CPUs as fit, to `max_cpus`.

    Without a `count`, the workers are the fewest that fill the cluster.
    """
    if count and count > (available := cluster.gpus or sum(cluster.node_cpus)):
        have = counted(available, "GPU" if cluster.gpus else "CPU")
        raise UserError(f"Cannot start {counted(count, 'worker')} on {have}.")  # Ray would wait
    if cluster.gpus:
        return Workers(count or cluster.gpus, cluster.cpus_per_gpu, gpus=1)

    def room_for(cpus: int) -> int:
        return sum(node // cpus for node in cluster.node_cpus)

    sizes = range(max_cpus or max(cluster.node_cpus), 0, -1)
    if count:
        return Workers(count, next(cpus for cpus in sizes if room_for(cpus) >= count), gpus=0)
    cpus = max(sizes, key=lambda cpus: cpus * room_for(cpus))
    return Workers(room_for(cpus), cpus, gpus=0)


def require_visible(locations: Iterable[Location]) -> None:
    """Refuse local paths that some node of the cluster cannot read."""
    if not has_cluster():
        return
    probes = _one_of_each_folder(each.url for each in locations if each.is_local)
    # What this machine cannot read either is a fault of that file alone.
    if not (paths := [path for path in probes if os.access(path, os.R_OK)]):
        return

    def first_hidden() -> str | None:
        return next((path for path in paths if not os.access(path, os.R_OK)), None)

    for node, hidden in _ask_each(_live_nodes(), first_hidden):
        if hidden:
            address = node["NodeManagerAddress"]
            raise UserError(
                f"The node at {address} cannot see {hidden}. Use s3://, or a disk that all nodes "
                "share; a compressed tar must be unpacked or made a zip first."
            )


def _ask_each(
    nodes: list[dict[str, Any]], question: Callable[[], str | None], **options: Any
) -> Iterator[tuple[dict[str, Any], str | None]]:
    """Each node with what `question` returns there."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task: Any = ray.remote(num_cpus=0, **options)(question)
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in nodes]
    answers = ray.get([task.options(scheduling_strategy=place).remote() for place in places])
    return zip(nodes, answers, strict=True)


def _torch_can_use(gpu_nodes: list[dict[str, Any]]) -> bool:
    """Ray counts every GPU that the driver lists, whether or not this build of torch runs on it."""
    unasked = [node for node in gpu_nodes if node["NodeID"] not in _cuda_faults]
    # With max_calls, the process that asked ends, and frees what torch has loaded.
    for node, fault in _ask_each(unasked, why_cuda_is_unusable, max_calls=1):
        _cuda_faults[node["NodeID"]] = fault
        if fault:
            warn(f"The GPU of the node at {node['NodeManagerAddress']} cannot be used: {fault}.")
    usable = {not _cuda_faults[node["NodeID"]] for node in gpu_nodes}
    if len(usable) > 1:
        raise UserError(
            "torch can use only some of the cluster's GPUs, and Ray may choose any. Mend the other "
            "nodes, or start Ray on them with --num-gpus=0."
        )
    return all(usable)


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
    """Ray's core announces its log level, below Python's reach. Its failures are exceptions."""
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
    stack.enter_context(_variable_set(ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, "0"))
    stack.enter_context(_replaced(ray_constants, "ENABLE_RAY_CLUSTER", False))
    # Even when turned off, the dashboard's process starts and probes cloud metadata addresses.
    with _replaced(node.Node, "start_api_server", lambda *_, **__: None):
        ray.init(
            address="local",
            num_cpus=usable_cores(),
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)  # which fails if Ray has renamed it
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def _variable_set(name: str, value: str) -> Iterator[None]:
    original = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if original is None:
            del os.environ[name]
        else:
            os.environ[name] = original
