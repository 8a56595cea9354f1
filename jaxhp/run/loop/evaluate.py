"""The loss and metrics on held-out data."""

import math
from collections import defaultdict
from collections.abc import Mapping

import jax
import numpy as np

from jaxhp.base.errors import InputError, RunError
from jaxhp.base.runtime import cluster
from jaxhp.core.weights import Arrays
from jaxhp.data.sampling.read_ahead import read_ahead
from jaxhp.data.sampling.source import Batch, Source
from jaxhp.engine.step.program import Program

Sums = defaultdict[str, float]


def evaluate(
    program: Program, params: Arrays, frozen: Arrays, source: Source, batches: int = 0
) -> tuple[dict[str, float], int]:
    """The mean "loss" and metrics, and the loss's count, over `batches` spread evenly through `source`, or over all.

    A mean of nothing is NaN.
    """
    totals, counts = _sums(program, params, frozen, source, batches)
    return _means(totals, counts), round(counts["loss"])


def evaluate_parts(
    program: Program, params: Arrays, frozen: Arrays, parts: Mapping[str, Source], batches: int = 0
) -> tuple[dict[str, float], int]:
    """As `evaluate` of them all, and with each one's "loss/NAME". They share the `batches` equally.

    Each counts by its whole size in the pooled means, which so lie between those of the parts.
    """
    share, losses = math.ceil(batches / len(parts)), {}
    totals: Sums = defaultdict(float)
    counts: Sums = defaultdict(float)
    for name, source in parts.items():
        own_totals, own_counts = _sums(program, params, frozen, source, share)
        losses[f"loss/{name}"] = _means(own_totals, own_counts).get("loss", math.nan)
        for key in own_totals:
            weight = len(source) / _count(source, share, program.recipe.layout.batch)
            totals[key] += weight * own_totals[key]
            counts[key] += weight * own_counts[key]
    return _means(totals, counts) | losses, round(counts["loss"])


def _means(totals: Sums, counts: Sums) -> dict[str, float]:
    return {name: totals[name] / counts[name] if counts[name] else math.nan for name in totals}


def _sums(program: Program, params: Arrays, frozen: Arrays, source: Source, batches: int) -> tuple[Sums, Sums]:
    """Each mean's total and count."""
    size = program.recipe.layout.batch
    count = _count(source, batches, size)

    def choose(first: int) -> np.ndarray:
        """This process's examples in the batch that starts at `first`. The last batch is padded with -1."""
        return np.array([n * len(source) // count if n < count else -1 for n in (first + program.own_rows).tolist()])

    def read_or_pad(chosen: np.ndarray) -> Batch:
        """A process that cannot read must still take part in every collective. All then raise together."""
        try:
            return source.batch(chosen)
        except (InputError, RunError) as error:
            failures.append(error)
            return source.batch(np.full_like(chosen, -1))

    failures: list[Exception] = []
    totals: Sums = defaultdict(float)
    counts: Sums = defaultdict(float)
    read = read_or_pad if cluster.size() > 1 else source.batch
    firsts = range(0, count, size)
    with read_ahead(read, map(choose, firsts)) as upcoming:
        for first, batch in zip(firsts, upcoming, strict=True):
            means = cluster.call(program.evaluate, params, frozen, program.place_batch(batch), np.int32(first))
            for name, mean in jax.device_get(means).items():
                totals[name] += float(mean.total)
                counts[name] += float(mean.count)
            cluster.progressed()
    if reports := [report for report in cluster.exchange(str(failures[0]) if failures else None) if report]:
        raise failures[0] if failures else RunError(reports[0])
    return totals, counts


def evaluated_on(source: Source | None, batches: int, size: int) -> str:
    """Names what `evaluate` takes the mean of. Losses compare only where this is equal."""
    return f"{_count(source, batches, size)} of {source.fingerprint()}" if source else "nothing"


def _count(source: Source, batches: int, size: int) -> int:
    return min(len(source), batches * size or len(source))
