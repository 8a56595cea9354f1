"""The 1F1B schedule, plain and interleaved (Narayanan et al., 2021), as a table of ticks."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Column: TypeAlias = Any  # a NumPy array with a row for each tick or, inside a scan, one traced row of it


class Work(NamedTuple):
    """What each stage does in one direction; each field is `[tick, stage]`."""

    busy: Column
    microbatch: Column
    chunk: Column


class Ticks(NamedTuple):
    forward: Work
    backward: Work
    write: Column  # [tick]: the ring entry for this tick's forward pass
    read: Column  # [tick, stage]: the ring entry that this tick's backward pass needs
    embeds: Column  # [tick]: a microbatch enters the first stage
    heads: Column  # [tick]: a microbatch leaves the last stage, and its backward pass begins
    returns: Column  # [tick]: a microbatch's backward pass leaves the first stage


@dataclass(frozen=True)
class PipelineSchedule:
    """Stage `s` holds chunks `s`, `s + stages`, ... of the layers. A tick has a forward and a backward phase."""

    stages: int
    microbatches: int
    chunks: int = 1

    @property
    def lag(self) -> int:
        """Ticks until the first loss; as many backward-only ticks end the step."""
        return self.chunks * self.stages - 1

    @property
    def forward_ticks(self) -> int:
        return self.chunks * self.microbatches + self.stages - 1

    @property
    def ring_size(self) -> int:
        return 2 * self.lag + 1

    def ticks(self) -> Ticks:
        tick = np.arange(self.forward_ticks + self.lag, dtype=np.int32)[:, None]
        stage, last = np.arange(self.stages, dtype=np.int32), self.chunks - 1
        forward = self._work(tick - stage)
        backward = self._work(tick - self.lag - stage[::-1])
        backward = backward._replace(chunk=last - backward.chunk)
        waited = 2 * (self.lag - backward.chunk * self.stages - stage)
        return Ticks(
            forward,
            backward,
            write=tick[:, 0] % self.ring_size,
            read=(tick - waited) % self.ring_size,
            embeds=forward.busy[:, 0] & (forward.chunk[:, 0] == 0),
            heads=forward.busy[:, -1] & (forward.chunk[:, -1] == last),
            returns=backward.busy[:, 0] & (backward.chunk[:, 0] == 0),
        )

    def idle_share(self) -> float:
        """The share of the step's phases that are idle. A warm-up tick has no backward phase, and the reverse."""
        ticks = self.ticks()
        return 1 - float(np.mean([ticks.forward.busy[: self.forward_ticks], ticks.backward.busy[self.lag :]]))

    def _work(self, item: np.ndarray) -> Work:
        """A stage takes microbatches in groups of `stages`, and each group through all its chunks."""
        busy = (item >= 0) & (item < self.chunks * self.microbatches)
        turn, member = np.divmod(np.where(busy, item, 0), self.stages)
        group, chunk = np.divmod(turn, self.chunks)
        return Work(busy, group * self.stages + member, chunk)
