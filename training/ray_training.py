"""Runs a job on Ray Train, and relays what its workers report."""

import logging
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from threading import Thread
from typing import Any

import ray
import ray.train
import torch
from ray import cloudpickle
from ray.train.v2.api.config import FailureConfig, RunConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dermray.cluster import has_cluster, plan_workers, require_visible, resources
from dermray.errors import OutageError, UserError
from dermray.training.fit import fit
from dermray.training.job import Epoch, Event, Job, Outcome, Progress, Report

_RESTARTS = 3  # after a lost worker or node, from the last checkpoint
_SECONDS_BETWEEN_PROGRESS = 1
# glibc would hand each step's activations back to the kernel, and fault them in again.
_KEEP_FREED_ACTIVATIONS = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(8 << 30),
}


class _Channel:
    """A queue from the workers to the driver.

    It holds bytes, because to unpickle an item, the queue's own process would have to import torch.
    """

    def __init__(self) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._queue = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})

    def put(self, item: object) -> None:
        self._queue.put(cloudpickle.dumps(item))

    def get(self, block: bool = True) -> Any:
        return cloudpickle.loads(self._queue.get(block))

    def empty(self) -> bool:
        return self._queue.empty()

    def close(self) -> None:
        self._queue.shutdown(force=True)


def scaling_for(workers: int | None) -> ray.train.ScalingConfig:
    """By default a worker on each GPU, or else one on all of a node's CPUs."""
    cluster = resources()
    plan = plan_workers(cluster, workers or max(1, cluster.gpus))
    return ray.train.ScalingConfig(
        num_workers=plan.count, use_gpu=plan.gpus > 0, resources_per_worker={"CPU": plan.cpus}
    )


def fit_on_ray(job: Job, workers: int | None, report: Report) -> Outcome:
    scaling = scaling_for(workers)
    require_visible([job.out, *(file.location for file in job.examples.files)])
    share: Any = scaling.resources_per_worker
    threads = max(1, share["CPU"])
    variables = _KEEP_FREED_ACTIVATIONS | {"OMP_NUM_THREADS": str(threads)}
    if not has_cluster() and os.uname().sysname == "Linux":
        variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    # A lone worker needs no process group, nor the port that one would open.
    trainer: Any = DataParallelTrainer
    if scaling.num_workers != 1:
        from ray.train.torch import TorchTrainer as trainer  # noqa: N813

    logging.getLogger("ray.train").setLevel(logging.ERROR)
    with ExitStack() as stack:
        events, outcomes = (stack.enter_context(closing(_Channel())) for _ in range(2))
        # The loop keeps its own checkpoint. Ray only needs a folder that every node can see.
        filesystem, storage = job.checkpoint.parent.arrow()
        if not has_cluster():
            filesystem, storage = None, stack.enter_context(tempfile.TemporaryDirectory())
        run = trainer(
            partial(_work, ray.put(job), events, outcomes),
            scaling_config=scaling,
            run_config=RunConfig(
                name=f"ray-{time.time_ns()}",
                storage_path=storage,
                storage_filesystem=filesystem,
                failure_config=FailureConfig(max_failures=_RESTARTS),
                worker_runtime_env={"env_vars": variables},
            ),
        )
        try:
            with _relayed(events, report), _interruptible():
                run.fit()
        except ray.train.WorkerGroupError as error:
            if outcomes.empty():
                cause = str(next(iter(error.worker_failures.values()))).strip().splitlines()[-1]
                raise UserError(f"A training worker kept failing: {cause}") from error
        if isinstance(outcome := outcomes.get(block=False), UserError):
            raise outcome
        return outcome


@contextmanager
def _interruptible() -> Iterator[None]:
    """Ray Train takes Ctrl-C over for good, and answers it by exiting as if all had gone well."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit:
        raise KeyboardInterrupt from None
    finally:
        if signal.getsignal(signal.SIGINT) is not handler:
            signal.signal(signal.SIGINT, handler)


@contextmanager
def _relayed(events: _Channel, report: Report) -> Iterator[None]:
    """Pass events on from a thread, as Ray needs the main one for handling Ctrl-C."""

    def relay() -> None:
        with suppress(ray.exceptions.RayError):  # the run's own end tells of a lost cluster
            for event in iter(events.get, None):
                report(event)

    (listener := Thread(target=relay, daemon=True)).start()
    yield
    events.put(None)
    listener.join()


def _work(job_ref: ray.ObjectRef, events: _Channel, outcomes: _Channel) -> None:
    """One worker's task. It ends by putting the outcome, or the user's mistake, in `outcomes`."""
    if not outcomes.empty():  # restarted after a mistake, which would only be made again
        return
    job: Job = ray.get(job_ref)
    context = ray.train.get_context()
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

    device = torch.device("cuda" if ray.get_gpu_ids() else "cpu")
    try:
        if outcome := fit(job, device, report):
            outcomes.put(outcome)
    except OutageError:  # it may pass, so Ray should try again
        raise
    except UserError as error:
        outcomes.put(error)
        if context.get_world_size() > 1:
            raise  # for Ray to stop the others, which may be waiting for this one
    finally:
        if context.get_local_rank() == 0 and not job.cache.is_the_drivers:
            job.cache.clear()
