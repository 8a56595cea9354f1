"""The loss and metrics on held-out data."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxhp.base.errors import InputError, RunError
from jaxhp.base.runtime import cluster
from jaxhp.core.batches import Batch
from jaxhp.core.metrics import Max, Mean, Means
from jaxhp.core.weights import Arrays
from jaxhp.data.sampling.read_ahead import read_ahead
from jaxhp.data.sampling.source import Source
from jaxhp.engine.step.step import State
from jaxhp.run.setup.program import Program


class Snapshot(NamedTuple):
    """The weights to evaluate, in stored form, and the step that they are of."""

    params: Arrays
    frozen: Arrays
    step: int = 0
    second: Arrays = {}  # noqa: RUF012

    @classmethod
    def of(cls, state: State, step: int) -> "Snapshot":
        return cls(state.params, state.frozen, step, state.second)


Sums = dict[str, Any]  # each a `Metric` of Python's numbers


def evaluate(program: Program, weights: Snapshot, source: Source, batches: int = 0) -> tuple[dict[str, float], int]:
    """The mean "loss" and metrics, and the loss's count, over `batches` spread evenly through `source`, or over all.

    A mean of nothing is NaN.
    """
    return means_of(sums_over(program, weights, source, batches))


def means_of(sums: Sums) -> tuple[dict[str, float], int]:
    return _values(sums), round(sums["loss"].count)


def evaluate_parts(
    sums_of: Callable[[Source, int], Sums], parts: Mapping[str, Source], batches: int, size: int
) -> tuple[dict[str, float], int]:
    """As `evaluate` of them all, and with each one's "loss/NAME". They share the `batches` of that `size` equally.

    Each counts by its whole size in the pooled means, which so lie between those of the parts.
    """
    share, losses = math.ceil(batches / len(parts)), {}
    pooled: Sums = {}
    for name, source in parts.items():
        sums = sums_of(source, share)
        losses[f"loss/{name}"] = _values(sums)["loss"]
        add_to(pooled, sums, len(source) / _count(source, share, size))
    return _values(pooled) | losses, round(pooled["loss"].count)


def add_to(sums: Sums, more: Sums, weight: float = 1.0) -> None:
    for name, metric in more.items():
        value, count = map(float, metric)
        if isinstance(metric, Max):
            largest, counted = sums.get(name, (-math.inf, 0))
            sums[name] = Max(max(largest, value), counted + count)
        else:
            total, counted = sums.get(name, (0, 0))
            sums[name] = Mean(total + weight * value, counted + weight * count)


def _values(sums: Sums) -> dict[str, float]:
    def value(metric: Any) -> float:
        return metric.value if isinstance(metric, Max) else metric.total / metric.count

    return {name: value(metric) if metric.count else math.nan for name, metric in sums.items()}


def held_out_numbers(source: Source, batches: int, size: int) -> Iterator[tuple[int, np.ndarray]]:
    """How many examples come before each batch, and the numbers of its own. The last is padded with -1."""
    count = _count(source, batches, size)
    for first in range(0, count, size):
        yield first, np.array([n * len(source) // count if n < count else -1 for n in range(first, first + size)])


def sums_over(program: Program, weights: Snapshot, source: Source, batches: int) -> Sums:
    def read_or_pad(chosen: np.ndarray) -> Batch:
        """A process that cannot read must still take part in every collective. All then raise together."""
        try:
            return source.batch(chosen)
        except (InputError, RunError) as error:
            failures.append(error)
            return source.batch(np.full_like(chosen, -1))

    failures: list[Exception] = []
    sums: Sums = {}
    read = read_or_pad if cluster.size() > 1 else source.batch
    size = program.layout.batch
    chosen = (numbers[program.own_rows] for _, numbers in held_out_numbers(source, batches, size))
    with read_ahead(read, chosen) as upcoming:
        for number, batch in enumerate(upcoming):
            add_to(sums, measure(program, weights, batch, number * size))
            cluster.progressed()
    if reports := [report for report in cluster.exchange(str(failures[0]) if failures else None) if report]:
        raise failures[0] if failures else RunError(reports[0])
    return sums


def measure(program: Program, weights: Snapshot, batch: Batch, first: int = 0) -> Means:
    """Of one batch, from this process's rows of it."""
    inputs = program.place_batch(batch), np.int32(first), np.int32(weights.step)
    return jax.device_get(cluster.call(program.evaluate, weights.params, weights.frozen, weights.second, *inputs))


def evaluated_on(source: Source | None, batches: int, size: int) -> str:
    """Names what `evaluate` takes the mean of. Losses compare only where this is equal."""
    return f"{_count(source, batches, size)} of {source.fingerprint()}" if source else "nothing"


def _count(source: Source, batches: int, size: int) -> int:
    return min(len(source), batches * size or len(source))
