"""One tick of the pipeline on one stage: what is due, what crosses between stages, and in which order."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxhp.core.protocols import Stream
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd.ordering import Order
from jaxhp.core.weights import Weights
from jaxhp.engine.pipeline.schedule import PipelineSchedule, Ticks, Work
from jaxhp.engine.pipeline.stages import Microbatch

Tree = TypeVar("Tree")


class Tick:
    """Each phase of a tick goes through a method here, which makes it wait for the phase before it.

    Args:
      table: the rows of all the ticks in this loop, known while tracing.
      row: this tick's row, traced.
      microbatches: all of this replica's, stacked.
    """

    def __init__(
        self, schedule: PipelineSchedule, table: Ticks, row: Ticks, microbatches: Microbatch, order: Order
    ) -> None:
        self._stages, self._chunks = schedule.stages, schedule.chunks
        self._table, self._row, self._microbatches, self._order = table, row, microbatches, order
        self._stage = c.index("pipe")
        self.forward_work = Work(*(column[self._stage] for column in row.forward))
        self.backward_work = Work(*(column[self._stage] for column in row.backward))
        self.ring_write = row.write

    @property
    def ring_read(self) -> Array:
        return self._row.read[self._stage]

    def microbatch(self, number: Array) -> Microbatch:
        return self._order.given(jax.tree.map(lambda leaf: leaf[number], self._microbatches))

    def at_entry(self, embed: Callable[[Weights, Microbatch], Stream], shared: Weights, otherwise: Stream) -> Stream:
        """This stage's input: `embed(shared, microbatch)` if a microbatch enters the pipeline here and now."""
        shared, microbatch = self.in_turn(shared), self.microbatch(self._row.forward.microbatch[0])
        x = self._order.done(_when(self._table.embeds, self._row.embeds, lambda: embed(shared, microbatch)))
        return self._on_stage(0, self._row.embeds, x, otherwise)

    def at_head(self, head: Callable[..., Tree], shared: object, y: Stream) -> Tree:
        """`head(shared, the last stage's y, microbatch)` if a microbatch leaves the last stage now, or else zeros."""
        return self._at_end(-1, self._table.heads, self._row.heads, self._row.forward, head, shared, y)

    def at_return(self, embed_gradient: Callable[..., Tree], shared: Weights, dx: Stream) -> Tree:
        """The same for a backward pass that leaves the first stage."""
        return self._at_end(0, self._table.returns, self._row.returns, self._row.backward, embed_gradient, shared, dx)

    def into_last_stage(self, dy: Stream, otherwise: Stream) -> Stream:
        """`dy` on the last stage if the head has just run."""
        return self._on_stage(-1, self._row.heads, dy, otherwise)

    def on_work(self, work: Work, phase: Callable[..., Tree], chunk: list[Weights], *inputs: Stream) -> Tree:
        """`phase(chunk, *inputs)`, or zeros if this stage is idle."""
        results = phase(self.in_turn(chunk), *self._order.next(inputs))
        return self.unless_idle(work, self._order.done(results))

    def send(self, x: Stream, by: int) -> Stream:
        """Sends `x` on by that many stages, and returns what arrives."""
        pairs = [(stage, (stage + by) % self._stages) for stage in range(self._stages)]
        return self._order.run(partial(_across_stages, lambda part: lax.ppermute(part, "pipe", pairs)), x)

    def in_turn(self, weights: Tree) -> Tree:
        """For a phase that uses these weights, so that ZeRO 3 gathers them no sooner than the phase begins."""
        return self._order.next_weights(weights)

    def to_be_summed(self, gradients: Tree) -> Tree:
        return self._order.next_gradients(gradients)

    def unless_idle(self, work: Work, results: Tree) -> Tree:
        # The results are masked, not the cotangent: an idle tick works on leftovers, and zero times NaN is NaN.
        if self._stages == 1:
            return results
        return jax.tree.map(lambda leaf: jnp.where(work.busy, leaf, 0), results)

    def among_chunks(self, work: Work, results: Tree) -> Tree:
        """Gives the results a leading dimension of all this stage's chunks, with zeros for the others."""
        if self._chunks == 1:
            return jax.tree.map(lambda leaf: leaf[None], results)
        here = jnp.arange(self._chunks) == work.chunk
        return jax.tree.map(lambda leaf: jnp.where(here.reshape(-1, *[1] * leaf.ndim), leaf[None], 0), results)

    def _at_end(
        self,
        stage: int,
        ticks: np.ndarray,
        now: Array,
        work: Work,
        phase: Callable[..., Tree],
        shared: object,
        x: Stream,
    ) -> Tree:
        """Runs a phase of the shared weights on every stage, on the `x` of the first or last one."""
        shared, x, microbatch = self.in_turn(shared), self._order.next(x), self.microbatch(work.microbatch[stage])
        source = self._stage == stage % self._stages

        def broadcast(part: Array) -> Array:
            return lax.psum(jnp.where(source, part, 0), "pipe")

        results = _when(ticks, now, lambda: phase(shared, _across_stages(broadcast, x), microbatch))
        return self._order.done(results)

    def _on_stage(self, stage: int, now: Array, x: Stream, otherwise: Stream) -> Stream:
        if self._stages == 1:
            return x
        return jax.tree.map(partial(jnp.where, now & (self._stage == stage % self._stages)), x, otherwise)


def _across_stages(send: Callable[[Array], Array], x: Stream) -> Stream:
    """Links between stages are slow, so devices that hold copies of an array each send a share, and gather after."""

    def send_array(array: Array) -> Array:
        if "tensor" in c.varying_axes(array):
            return send(array)
        flat = array.ravel()
        if padding := -flat.size % c.size("tensor"):
            flat = jnp.pad(flat, (0, padding))
        arrived = c.gather(send(c.own_part(flat, "tensor", 0)), "tensor", 0, to="invarying")
        return arrived[: array.size].reshape(array.shape)

    return jax.tree.map(send_array, x) if c.active("pipe") else x


def _when(ticks: np.ndarray, now: Array, compute: Callable[[], Tree]) -> Tree:
    """`compute()` if `now`, else zeros. `ticks` holds `now` for every tick of the loop.

    It depends on the tick alone, never on the stage, so all devices meet in its collectives.
    """

    def zeros() -> Tree:
        return jax.tree.map(jnp.zeros_like, compute())

    if ticks.all():
        return compute()
    return lax.cond(now, compute, zeros) if ticks.any() else zeros()
