"""The learning rate's schedule, with every blank filled."""

from dataclasses import dataclass

from jaxhp.base.config.settings import OptimizerSettings
from jaxhp.base.errors import InputError


@dataclass(frozen=True)
class Schedule:
    kind: str
    peak: float
    floor: float
    warmup: int
    decay: int
    decay_fraction: float = 0.2  # of `wsd`


def resolve_schedule(optimizer: OptimizerSettings, steps: int) -> Schedule:
    floor = optimizer.lr / 10 if optimizer.min_lr is None else optimizer.min_lr
    warmup = steps // 20 if optimizer.warmup_steps is None else optimizer.warmup_steps
    decay = optimizer.decay_steps or max(steps, warmup)
    if floor > optimizer.lr:
        raise InputError(f"optimizer.min_lr is {floor:g}, above optimizer.lr ({optimizer.lr:g}). Lower it.")
    if decay < warmup:
        raise InputError(
            f"optimizer.decay_steps is {decay}, but includes the {warmup} of optimizer.warmup_steps. Raise it."
        )
    return Schedule(optimizer.schedule, optimizer.lr, floor, warmup, decay, optimizer.decay_fraction)
