"""Prompts waiting for the rows of the compiled loop. A row that ends is given the next one."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxhp.base.errors import RunError
from jaxhp.engine.generate.decoder import Cache, Rows
from jaxhp.engine.generate.generator import Generator
from jaxhp.engine.generate.sampling import NO_TOKEN, Rules

# `Generator.advance`, with its parameters and step.
Advance = Callable[[Cache, Rows, Rules, np.int32], tuple[Cache, Rows]]


class Drawn(NamedTuple):
    """What one turn has added to a prompt."""

    sample: int  # the prompt's place among all
    tokens: list[int]  # a stop token is among them
    is_last: bool
    checksum: int = 0  # as in `Rows`


class Queue:
    """Continues each prompt by `count` tokens, or to a stop token. A row that is full goes on from its latter half.

    Args:
      rules: a prompt's noise comes from their seed and its place among the `prompts`.
      rows: on each replica.
    """

    def __init__(
        self,
        generator: Generator,
        advance: Advance,
        rows: int,
        capacity: int,
        prompts: Sequence[Sequence[int]],
        count: int,
        rules: Rules,
    ) -> None:
        self._advance, self._capacity, self._count, self._rules = advance, capacity, count, rules
        self._cache, self._waiting = generator.empty_cache(rows, capacity), deque(enumerate(prompts))
        self._group, _ = generator.decoder.chunk_shape(rows, capacity)
        self._rows = Rows.idle(rows * generator.replicas, capacity)
        self._in_rounds = generator.decoder.partition.layout.exact  # a prompt then has the same companions on any mesh
        self._left: dict[int, int] = {}  # the tokens still to draw, in each row that has a prompt

    def turns(self, tokens: int) -> Iterator[Drawn]:
        """The devices draw up to that many `tokens` in a turn, without the host."""
        while self._waiting or self._left:
            self._refill()
            before = self._rows.length
            self._cache, rows = self._advance(self._cache, self._rows, self._rules, np.int32(tokens))
            self._rows = jax.tree.map(np.array, rows)
            yield from [self._collect(row, before[row]) for row in list(self._left)]

    def skip(self, prompts: int) -> None:
        """Leaves out that many of the first. The others keep their numbers, and so their noise."""
        for _ in range(prompts):
            self._waiting.popleft()

    def end(self, sample: int) -> None:
        """Draws no more for that prompt."""
        for row in [row for row in self._left if self._rows.sample[row] == sample]:
            self._rows.limit[row] = 0
            del self._left[row]

    def _refill(self) -> None:
        if self._in_rounds and self._left:
            return
        free = [row for row in range(len(self._rows.length)) if row not in self._left]
        if len(free) < min(self._group, len(self._waiting)):  # it costs as much to read fewer prompts than a group
            return
        for row in free[: len(self._waiting)]:
            self._rows.sample[row], prompt = self._waiting.popleft()
            self._left[row], self._rows.dropped[row], self._rows.checksum[row] = self._count, 0, 0
            self._start(row, np.asarray(prompt), self._capacity)

    def _start(self, row: int, tokens: np.ndarray, kept: int) -> None:
        """From the last `kept` of these tokens."""
        rows, kept = self._rows, min(kept, len(tokens))
        rows.tokens[row, :kept], rows.length[row], rows.cached[row] = tokens[-kept:].copy(), kept, 0
        rows.limit[row] = min(kept + self._left[row], self._capacity + 1)
        rows.dropped[row] += len(tokens) - kept

    def _collect(self, row: int, before: int) -> Drawn:
        sample, tokens = int(self._rows.sample[row]), self._rows.tokens[row, : self._rows.length[row]]
        if tokens[-1] == NO_TOKEN:
            raise RunError(
                f"the logits for prompt {sample + 1:,} are not finite. If the model computes in half precision, try "
                "--compute float32."
            )
        new = tokens[before:].tolist()
        self._left[row] -= len(new)
        if is_last := not self._left[row] or bool(self._rules.stops[new[-1]]):
            del self._left[row]
        elif len(tokens) > self._capacity:
            self._start(row, tokens, max(self._capacity // 2, 1))
        return Drawn(sample, new, is_last, int(self._rows.checksum[row]))
