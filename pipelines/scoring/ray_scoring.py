"""Scoring on Ray Data. File lists go out to a pool of actors, and result rows stream back."""

import logging
import warnings
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa
import ray
import ray.data
from ray.data.exceptions import ExecutionTimeoutError

from dermray.cluster import Workers, plan_workers, resources
from dermray.console import duration, say
from dermray.errors import UserError
from dermray.feeders import Scorer
from dermray.model.folder import Model
from dermray.model.predictor import Predictor, Views
from dermray.model.runtimes import Backend

_MAX_ACTOR_CPUS = 8  # beyond this, one interpreter cannot feed its cores
# Ray's default is to run a shard that kills its actor for ever. Tries on a lost node count too,
# until Ray has noticed the loss, which may take a minute.
_CRASH_RETRIES = 30


def plan_pool(backend: Backend) -> Workers:
    """Actors read their own files, so no CPU is kept back for other tasks."""
    pool = plan_workers(resources(use_gpus=backend.device == "cuda"), max_cpus=_MAX_ACTOR_CPUS)
    return replace(pool, cpus=max(1, pool.cpus))  # a node may have more GPUs than CPUs


@dataclass
class _Actor:
    model: ray.ObjectRef[Model]
    backend: Backend
    cpus: int
    views: Views
    heatmaps: bool

    @cached_property
    def _scorer(self) -> Scorer:
        """Not made in `__init__`, whose errors reach the driver only as the actor's death."""
        model = ray.get(self.model)
        backend = self.backend.on_this_machine(model)
        return Scorer(Predictor(model, backend, self.cpus), self.views, self.heatmaps, self.cpus)

    def __call__(self, shard: pa.Table) -> pa.Table:
        return self._scorer(shard)


def score_on_ray(
    shards: Sequence[pa.Table],
    model: Model,
    backend: Backend,
    pool: Workers,
    views: Views,
    heatmaps: bool,
) -> Generator[pa.Table]:
    """Each shard's rows, as they are finished."""
    pool = replace(pool, count=min(pool.count, len(shards)))
    say(f"Running {backend}, on {pool.describe('Ray worker')}.")
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # its errors are raised here as well
    dataset = ray.data.from_blocks(list(shards))
    dataset.context.enable_progress_bars = False
    dataset.context.print_on_execution_start = False
    # Rows are committed as they come, so Ray must not hold small outputs back to join them.
    dataset.context.target_min_block_size = 0
    dataset.context.raise_original_map_exception = True
    model_ref = ray.put(backend.portable(model))  # each node fetches it once
    # Ray has no named argument yet for limiting retries.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    scored = dataset.map_batches(
        _Actor,
        fn_constructor_args=(model_ref, backend, pool.cpus, views, heatmaps),
        batch_size=len(shards[0]),  # a shard a task, as with None, which Ray refuses for GPUs
        batch_format="pyarrow",
        # No upper bound: the pool follows a cluster that grows.
        compute=ray.data.ActorPoolStrategy(
            min_size=1, initial_size=pool.count, max_tasks_in_flight_per_actor=2
        ),
        num_cpus=pool.cpus,
        num_gpus=pool.gpus,
        max_task_retries=_CRASH_RETRIES,
    )
    try:
        yield from scored.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, UserError) else error from None
    except ExecutionTimeoutError:
        idle = duration(dataset.context.execution_no_progress_timeout_s)
        raise UserError(
            f"No worker has answered for {idle}; see `ray status`. Finished rows are saved; run "
            "the command again."
        ) from None
    except ray.exceptions.RayActorError as error:
        raise UserError(
            f"A worker kept dying. Finished rows are saved; run the command again. {error}"
        ) from None
