"""The training loop, for one worker or many. It imports no Ray."""

import io
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from timm.layers import convert_sync_batchnorm
from torch import Tensor
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from dermray.errors import UserError
from dermray.model.runtimes.tensor_views import to_device
from dermray.model.runtimes.torch import arithmetic, cpu_precisions
from dermray.model.views import View
from dermray.training.data.augmentation import distort
from dermray.training.data.batches import Batch, Batches
from dermray.training.data.metadata import fit_encoding
from dermray.training.data.sampling import class_shares, draw_epoch, sampling_weights
from dermray.training.finishing.calibration import validate
from dermray.training.finishing.plan import Finishing, plan_finishing
from dermray.training.job import Epoch, Job, Progress, Report
from dermray.training.network import Network
from dermray.training.objective import Objective
from dermray.training.optimization import follow_schedule, make_optimizer

CHECKPOINT_SECONDS = 120
_ALL_PATCHES_FROM = 0.88  # the end of a run sees whole views, as inference will
_CPU_VIEW_PIXELS = 32 * 224**2  # at once; a larger batch is accumulated in pieces
_GPU_BYTES_A_PIXEL = 2500  # of activations, in EfficientNet-B4 with room to spare
_FINISHING_SHARE = 0.22  # of a time budget; past it, finishing is cut down
_LEAST_TRAINING_SHARE = 0.4  # however long even that takes
_WRITING_SECONDS = 15


@dataclass
class _State:
    step: int = 0
    done: float = 0.0  # share of the schedule
    seconds: float = 0.0
    budget: float = math.inf  # in seconds, from the first step
    best_loss: float = math.inf
    history: list[tuple] = field(default_factory=list)  # of Epoch, as plain tuples


class Loop:
    def __init__(self, job: Job, device: torch.device, report: Report) -> None:
        recipe, examples = job.recipe, job.examples
        self.job, self.device, self._report = job, device, report
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self._workers = dist.get_world_size() if dist.is_initialized() else 1
        torch.manual_seed(recipe.seed)
        self.encoding = fit_encoding(examples, recipe)
        self.network = Network(recipe, examples, self.encoding, job.parent)
        self.backbone_spec = self.network.backbone.describe(recipe.color_constancy)
        if device.type == "cuda":
            torch.backends.cudnn.benchmark = True
            if self._workers > 1:  # or each would normalise over its own few images
                convert_sync_batchnorm(self.network)
        self.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if device.type == "cpu":
            self.network.prefer_plain_attention()
        self.precision = _training_precision(device)
        self._optimizer = make_optimizer(self.network, recipe)
        self._scaler = torch.GradScaler(device.type, enabled=self.precision == "fp16")
        self.batches = Batches(examples, self.encoding, recipe, job.cache)
        self._weights = sampling_weights(examples, recipe)
        shares = class_shares(examples, self._weights)
        self._objective = Objective(job, self.encoding, shares, device)
        self._batch_size = max(recipe.batch_size, 2 * self._workers)
        self._epoch_steps = math.ceil(len(examples.rows("train")) / self._batch_size)
        self._piece = max(4, _pixels_at_once(device) // recipe.image_size**2)
        self._state = _State()
        self._seconds_a_view = 1e3  # the fastest seen, as a busy moment must not cut the run short
        self._best: dict[str, Any] = {}
        self.kept_halfway = False

    @property
    def history(self) -> list[Epoch]:
        return [Epoch(*epoch) for epoch in self._state.history]

    @property
    def finishing(self) -> Finishing:
        affordable = _FINISHING_SHARE * self._state.budget / self._seconds_a_view
        return plan_finishing(self.job.examples, affordable, self.device.type == "cuda")

    def run(self) -> None:
        """Train to the end of the schedule, and leave the best epoch's weights in the network."""
        # A new outline layer suits only the backbone that it was trained with.
        parent = self.job.parent
        may_average = parent and (not self.network.outline or parent.spec.sees_whole_photo)
        inherited = self.network.weights() if may_average else None
        self._resume()
        state, recipe = self._state, self.job.recipe
        model: torch.nn.Module = self.network
        if self._workers > 1:
            model = DistributedDataParallel(model, find_unused_parameters=True)
        torch.manual_seed(hash((recipe.seed, self.rank, state.step)))
        total_steps = recipe.epochs * self._epoch_steps
        if self.job.deadline:
            self._logits(self.job.examples.rows("train")[: self._piece])  # to time a view
            state.budget = min(state.budget, state.seconds + self.job.deadline - time.time())
        started = time.monotonic() - state.seconds
        saved, losses = state.seconds, []
        batches = self.batches.augmented(self._draws(state.step, total_steps), self.device)
        while state.done < 1:
            # Taken at the middle of the step, so that neither the first nor the last has no rate.
            follow_schedule(self._optimizer, recipe, min(state.done + 0.5 / total_steps, 1))
            self.network.train().drop_patches(recipe.patch_drop * (state.done < _ALL_PATCHES_FROM))
            loss = self._step(model, next(batches))
            loss, state.seconds, allowed = self._mean_over_workers(
                loss, time.monotonic() - started, self._seconds_allowed()
            )
            if not math.isfinite(loss):
                raise UserError(
                    f"The loss became {loss} at step {state.step + 1}. "
                    f"Try a learning_rate under {recipe.learning_rate:g}, or clip_gradients=1."
                )
            losses.append(loss)
            state.step += 1
            done = max(state.step / total_steps, state.seconds / allowed, state.done)
            state.done = min(done, 1.0)
            self._report(Progress("Training", state.done))
            if state.step % self._epoch_steps == 0 or state.done == 1:
                self._end_epoch(float(np.mean(losses)))
                losses = []
            if state.seconds - saved > CHECKPOINT_SECONDS or (state.done == 1 and saved):
                self._save()
                saved = state.seconds
        batches.close()
        self.network.load_state_dict(self._best)
        if inherited:
            self._try_halfway(inherited)

    def _logits(self, rows: np.ndarray) -> np.ndarray:
        """Of each row's centre view, as (rows, 1, outputs). The workers share the work."""
        self.network.eval()
        outputs = []
        share = np.array_split(rows, self._workers)[self.rank]
        size = (
            self._piece // 4 if self.device.type == "cpu" else min(self._piece, 128)
        )  # to stay in cache
        for batch in self.batches.plain(share, [View()], size):
            started = time.monotonic()
            with torch.no_grad(), arithmetic(self.device.type, self.precision):
                logits = self.network(*map(self._placed, (batch.views, batch.metadata))).logits
            outputs.append(logits.cpu().numpy())
            seconds = (time.monotonic() - started) / len(logits)
            self._seconds_a_view = min(self._seconds_a_view, seconds)
        if self._workers > 1:
            gathered: list[Any] = [None] * self._workers
            dist.all_gather_object(gathered, outputs)
            outputs = [part for worker in gathered for part in worker]
        return np.concatenate(outputs)[:, None]

    def _draws(self, first_step: int, total_steps: int) -> Iterator[list[tuple[int, int]]]:
        size, steps = self._batch_size, self._epoch_steps
        for step in range(first_step, total_steps):
            epoch, position = divmod(step, steps)
            if position == 0 or step == first_step:
                rows = draw_epoch(self._weights, steps * size, self.job.recipe.seed, epoch)
            places = range(self.rank, size, self._workers)
            yield [(rows[position * size + place], step * size + place) for place in places]

    def _step(self, model: torch.nn.Module, batch: Batch) -> float:
        recipe = self.job.recipe
        rows, views, metadata, masks = self._distorted(batch)
        repeats = recipe.views_of_a_photo
        # Counted from the largest share of a batch, so that all workers make as many passes.
        pieces = math.ceil(repeats * self._batch_size / self._workers / self._piece)
        total = torch.zeros((), device=self.device)
        for photos in np.array_split(np.arange(len(rows) // repeats), pieces):
            piece = slice(repeats * photos[0], repeats * (photos[-1] + 1))
            with arithmetic(self.device.type, self.precision):
                taught = self._objective.teach(views[piece], metadata[piece])
                outputs = model(views[piece], metadata[piece])
            loss = self._objective(outputs, rows[piece], masks[piece], taught)
            loss = loss * self._workers / (repeats * self._batch_size)
            self._scaler.scale(loss).backward()
            total += loss.detach()
        if recipe.clip_gradients:
            self._scaler.unscale_(self._optimizer)
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), recipe.clip_gradients)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return total.item()

    def _distorted(self, batch: Batch) -> tuple[np.ndarray, Tensor, Tensor, Tensor]:
        """The batch's rows, and on the device its views, metadata and masks."""
        assert batch.distortion
        assert batch.masks is not None
        views, metadata, masks = map(self._placed, (batch.views, batch.metadata, batch.masks))
        seed = hash((self.job.recipe.seed, self.rank, self._state.step))
        changes = tuple(map(self._placed, batch.distortion))
        views, visible = distort(views, changes, self.job.recipe, seed)
        masks = masks[:, None] / 255 * functional.interpolate(visible, masks.shape[1:])
        return np.asarray(batch.rows), views, metadata, masks

    def _placed(self, array: np.ndarray) -> Tensor:
        return to_device(array, self.device.type)

    def _mean_over_workers(self, *values: float) -> list[float]:
        """Workers must agree on the time too, or they would stop at different steps."""
        if self._workers == 1:
            return list(values)
        summed = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(summed)
        return (summed / self._workers).tolist()

    def _seconds_allowed(self) -> float:
        """The time for the schedule: the budget, less what calibrating and testing will take."""
        finishing = self._seconds_a_view * self.finishing.views + _WRITING_SECONDS
        budget = self._state.budget
        return max(budget - finishing, _LEAST_TRAINING_SHARE * budget, 1e-3)

    def _validate(self) -> tuple[float, dict[str, float]]:
        rows = self.job.examples.rows("validation")
        logits = self._logits(rows)
        if not np.isfinite(logits).all():
            raise UserError("The network's outputs became nan. Try a lower learning_rate.")
        return validate(logits, rows, self.job.examples, self.job.recipe)

    def _try_halfway(self, inherited: dict[str, torch.Tensor]) -> None:
        """The mean of a model and its parent often beats both, as their errors partly cancel."""
        self.network.average_with(inherited)
        loss, _ = self._validate()
        self.kept_halfway = loss < self._state.best_loss
        if self.kept_halfway:
            self._report(
                f"Keeping the mean of these weights and init's: validation loss {loss:.3f}"
            )
        else:
            self.network.load_state_dict(self._best)

    def _end_epoch(self, training_loss: float) -> None:
        state, (loss, figures) = self._state, self._validate()
        if loss <= state.best_loss:
            state.best_loss = loss
            self._best = self.network.weights()
        epoch = Epoch(len(state.history) + 1, state.seconds / 60, training_loss, loss, figures)
        state.history.append(tuple(epoch))
        self._report(epoch)

    def _stateful(self) -> dict[str, Any]:
        return {"network": self.network, "optimizer": self._optimizer, "scaler": self._scaler}

    def _save(self) -> None:
        if self.rank == 0:
            parts = {name: part.state_dict() for name, part in self._stateful().items()}
            buffer = io.BytesIO()
            torch.save(parts | {"state": asdict(self._state), "best": self._best}, buffer)
            self.job.checkpoint.write_bytes(buffer.getvalue())

    def _resume(self) -> None:
        if not self.job.checkpoint.exists():
            return
        saved = torch.load(io.BytesIO(self.job.checkpoint.read_bytes()), "cpu", weights_only=True)
        for name, part in self._stateful().items():
            if saved[name]:  # a scaler that was off has no state
                part.load_state_dict(saved[name])
        self._state, self._best = _State(**saved["state"]), saved["best"]
        self._report(f"Resuming at step {self._state.step:,}, {self._state.done:.0%} of the way.")


def _training_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return cpu_precisions()[0] if device.type == "cpu" else "fp32"


def _pixels_at_once(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_A_PIXEL
    return _CPU_VIEW_PIXELS
