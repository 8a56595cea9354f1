"""A run's batches, as its data has them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from jaxhp.core.batches import Batch
from jaxhp.data.sampling.read_ahead import read_ahead
from jaxhp.data.sampling.source import Source
from jaxhp.run.loop.evaluate import Snapshot, Sums, sums_over
from jaxhp.run.setup.job import Job
from jaxhp.run.setup.program import Program
from jaxhp.run.store.metrics_file import Line


class Fed(NamedTuple):
    batch: Batch  # this process's rows
    metrics: Line  # for the step's line
    completions: Sequence[Line] = ()


class Feed:
    """All processes make the same calls. What needs no weights is read ahead, and the rest made just before a step."""

    def __init__(self, job: Job, program: Program) -> None:
        self.job, self.program = job, program

    def read(self, firsts: Iterable[int]) -> AbstractContextManager[Iterator[Any]]:
        """For the batches that begin at these samples."""
        return read_ahead(self.job.read_samples, (first + self.program.own_rows for first in firsts))

    def fed(self, read: Any, weights: Snapshot) -> Fed:
        """From what was read, for the step after those `weights`. If it raises, every process does."""
        return Fed(read, {})

    def at(self, first: int, weights: Snapshot) -> Fed:
        with self.read([first]) as batches:
            return self.fed(next(batches), weights)

    def trial(self, weights: Snapshot) -> Fed:
        """The first batch, for steps that are thrown away. It calls no code of the user's."""
        return self.at(0, weights)

    def held_out(self, weights: Snapshot, source: Source, batches: int) -> Sums:
        return sums_over(self.program, weights, source, batches)
