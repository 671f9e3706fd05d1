"""Optimisers, and schedules over the share of the run that is done, be it in steps or in time."""

import math

import torch

from dermray.training.network import Network
from dermray.training.recipe import Recipe

_MOMENTUM = 0.9
_WARM_UP = 0.05
_ONE_CYCLE_PEAK = 0.3


def make_optimizer(network: Network, recipe: Recipe) -> torch.optim.Optimizer:
    layers = network.layers()
    factors = [
        recipe.layer_decay ** max(0, len(layers) - 2 - depth) for depth in range(len(layers))
    ]
    heads = filter(None, [network.hidden, network.output, network.outline])
    layers.append([parameter for head in heads for parameter in head.parameters()])
    factors.append(recipe.head_rate_factor)
    groups = [
        {"params": chosen, "peak": recipe.learning_rate * factor, "weight_decay": decay}
        for layer, factor in zip(layers, factors, strict=True)
        for is_matrix, decay in [(True, recipe.weight_decay), (False, 0.0)]
        if (chosen := [p for p in layer if p.requires_grad and (p.ndim in (2, 4)) == is_matrix])
    ]
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=_MOMENTUM)
    return torch.optim.AdamW(groups, fused=True)


def follow_schedule(optimizer: torch.optim.Optimizer, recipe: Recipe, done: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["peak"] * rate_factor(recipe.schedule, done)
        if recipe.schedule == "one-cycle" and "momentum" in group:
            group["momentum"] = _cycle(0.95, 0.85, 0.95, done)


def rate_factor(schedule: str, done: float) -> float:
    if schedule == "one-cycle":  # as torch's OneCycleLR does by default
        return _cycle(1 / 25, 1, 1 / 25e4, done)
    if schedule == "step":  # AlexNet's: a tenth at each third of the run
        return 0.1 ** min(int(3 * done), 2)
    return min(done / _WARM_UP, 1) * _ease(1, 0, done)


def _cycle(start: float, peak: float, end: float, done: float) -> float:
    if done < _ONE_CYCLE_PEAK:
        return _ease(start, peak, done / _ONE_CYCLE_PEAK)
    return _ease(peak, end, (done - _ONE_CYCLE_PEAK) / (1 - _ONE_CYCLE_PEAK))


def _ease(start: float, end: float, done: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2
