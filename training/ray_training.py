"""Runs a job on Ray Train, and relays what its workers report."""

import logging
import os
import tempfile
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, suppress
from queue import Empty
from threading import Thread
from typing import Any

import ray
import ray.train
from ray.train.v2.api.config import FailureConfig, RunConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.queue import Queue

from dermray.cluster import Resources, has_cluster, require_visible, resources
from dermray.console import counted
from dermray.errors import UserError
from dermray.training.job import Epoch, Event, Job, Progress, Report

_RESTARTS = 3  # after a lost worker or node, from the last checkpoint
_SECONDS_BETWEEN_PROGRESS = 1
# glibc would hand each step's activations back to the kernel, and fault them in again.
_KEEP_FREED_MEMORY = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(8 << 30),
}


def plan_workers(cluster: Resources, workers: int | None) -> ray.train.ScalingConfig:
    """A worker on each GPU, or else one on all of a node's CPUs."""
    available = cluster.gpus or sum(cluster.node_cpus)
    workers = workers or max(1, cluster.gpus)
    if workers > available:  # Ray would wait for them for ever
        have = counted(available, "GPU" if cluster.gpus else "CPU")
        raise UserError(f"Cannot train with {counted(workers, 'worker')} on {have}.")
    cpus = cluster.cpus_per_gpu
    if not cluster.gpus:
        sizes = range(1, max(cluster.node_cpus) + 1)
        cpus = max(n for n in sizes if sum(node // n for node in cluster.node_cpus) >= workers)
    return ray.train.ScalingConfig(
        num_workers=workers, use_gpu=cluster.gpus > 0, resources_per_worker={"CPU": cpus}
    )


def fit_on_ray(job: Job, workers: int | None, report: Report) -> Any:
    """The first worker's `Outcome`."""
    require_visible(job.examples.files[0].location)
    require_visible(job.out)
    scaling = plan_workers(resources(), workers)
    share: Any = scaling.resources_per_worker
    threads = max(1, share["CPU"])
    variables = _KEEP_FREED_MEMORY | {"OMP_NUM_THREADS": str(threads)}
    if not has_cluster() and os.uname().sysname == "Linux":
        variables["GLOO_SOCKET_IFNAME"] = "lo"
    # A lone worker needs no process group, nor the port that one would open.
    trainer: Any = DataParallelTrainer
    if scaling.num_workers != 1:
        from ray.train.torch import TorchTrainer as trainer  # noqa: N813

    logging.getLogger("ray.train").setLevel(logging.ERROR)
    events = Queue(actor_options={"num_cpus": 0})
    with ExitStack() as stack:
        stack.callback(events.shutdown, force=True)
        # The loop keeps its own checkpoint. Ray only needs a folder that every node can see.
        filesystem, storage = job.checkpoint.parent.arrow()
        if not has_cluster():
            filesystem, storage = None, stack.enter_context(tempfile.TemporaryDirectory())
        run = trainer(
            _worker,
            train_loop_config={"job": ray.put(job), "events": events, "gpu": scaling.use_gpu},
            scaling_config=scaling,
            run_config=RunConfig(
                name=f"ray-{time.time_ns()}",
                storage_path=storage,
                storage_filesystem=filesystem,
                failure_config=FailureConfig(max_failures=_RESTARTS),
                worker_runtime_env={"env_vars": variables},
            ),
        )
        return _relay(run, events, report)


def _relay(run: Any, events: Queue, report: Report) -> Any:
    """Pass events on while `run.fit` blocks this thread, which Ray needs for handling Ctrl-C."""
    from dermray.training.fit import Outcome

    outcome: Future[Outcome] = Future()

    def listen() -> None:
        try:
            while not outcome.done():
                with suppress(Empty):
                    event = events.get(timeout=1)
                    if isinstance(event, UserError):
                        raise event
                    if isinstance(event, Outcome):
                        outcome.set_result(event)
                    else:
                        report(event)
        except Exception as error:
            with suppress(InvalidStateError):  # the run was given up first
                outcome.set_exception(error)

    Thread(target=listen, daemon=True).start()
    try:
        run.fit()
        return outcome.result()
    except ray.train.WorkerGroupError as error:
        cause = str(next(iter(error.worker_failures.values()))).strip().splitlines()[-1]
        raise UserError(f"A training worker kept failing: {cause}") from error
    finally:
        outcome.cancel()


def _worker(config: dict[str, Any]) -> None:
    import torch

    from dermray.training.fit import fit

    job: Job = ray.get(config["job"])
    context, events = ray.train.get_context(), config["events"]
    is_first = context.get_world_rank() == 0
    last_progress = 0.0

    def report(event: Event) -> None:
        nonlocal last_progress
        if isinstance(event, Epoch):
            ray.train.report(
                {"epoch": event.number, "loss": event.validation_loss, **event.figures}
            )
        if isinstance(event, Progress):
            if time.monotonic() - last_progress < _SECONDS_BETWEEN_PROGRESS:
                return
            last_progress = time.monotonic()
        if is_first:
            events.put(event)

    device = (
        torch.device("cuda", torch.cuda.current_device()) if config["gpu"] else torch.device("cpu")
    )
    fills_own_cache = context.get_local_rank() == 0 and not job.cache.folder.exists()
    try:
        outcome: Any = fit(job, device, report)
    except UserError as error:  # trying again would not help, so Ray is not told
        outcome = error
    finally:
        if fills_own_cache:
            job.cache.clear()
    if outcome is not None:
        events.put(outcome)
