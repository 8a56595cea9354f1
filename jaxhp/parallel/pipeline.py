"""Runs microbatches through the stages, inside `shard_map`. With one stage it is plain accumulation."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhp.parallel import collectives as c
from jaxhp.parallel.ordering import Order
from jaxhp.parallel.pullbacks import SavedPasses
from jaxhp.parallel.schedule import PipelineSchedule, Ticks, Work
from jaxhp.parallel.weights import masters


class Stages(Protocol):
    """A model cut for a pipeline. All stages share `embed` and `head`, whose weights are the `ends`."""

    def embed(self, ends: Any, microbatch: Array) -> Array: ...

    def stage(self, weights: Any, x: Array, microbatch: Array, chunk: Array) -> tuple[tuple[Array, Array], Any]:
        """Returns `(y, auxiliary loss), statistics`."""

    def head(self, ends: Any, y: Array, microbatch: Array, factor: Array) -> tuple[Array, Array]:
        """Returns `factor` times the summed loss, and the count of what it sums."""

    def merge(self, statistics: Any, more: Any) -> Any:
        """Joins two microbatches' statistics; zeros change nothing."""


class _Carry(NamedTuple):
    x: Array  # from the stage before
    loss: Array
    statistics: Any
    dy: Any = None  # from the stage after
    ring: Any = None
    total: Any = None


class Pipeline:
    """`chunks` are this stage's weights, each with a leading dimension of `schedule.chunks`.

    `ordered` runs a tick's phases strictly in turn (see `ordering`); `gathers` means that using a weight gathers it.
    """

    def __init__(
        self, model: Stages, schedule: PipelineSchedule, ends: Any, chunks: Any, *, ordered: bool, gathers: bool
    ) -> None:
        self.model, self.schedule, self.ends, self.chunks = model, schedule, ends, chunks
        self.ordered, self.gathers = ordered, gathers
        self.stage = c.index("pipe")
        self.first_chunk = jax.tree.map(lambda leaf: leaf[0], chunks)
        self.embed, self.head = jax.jit(model.embed), jax.jit(model.head)
        # Only the types of these examples are used, so the compiler drops their computation.
        self.zero = jnp.int32(0)
        self.blank = jnp.zeros_like(self.embed(ends, self.zero))
        self.example = (self.first_chunk, c.vary(self.blank, "pipe"), *[c.vary(self.zero, "pipe")] * 2)

    def losses(self) -> tuple[Array, Any]:
        """The forward passes alone. Returns this replica's summed loss and this stage's statistics."""
        stage = jax.jit(self.model.stage)

        def tick(when: Ticks, carry: _Carry, now: Ticks, order: Order) -> _Carry:
            carry, y, _ = self._forward(lambda *args: (*stage(*args), None), when, carry, now, order)
            ends, y, last = self._in_turn(order, self.ends), order.next(y), now.forward.microbatch[-1]
            loss, _ = _only(when.heads, now.heads, lambda: self.head(ends, self._from_stage(-1, y), last, 1.0))
            return carry._replace(loss=carry.loss + loss)

        carry = self._scan(tick, self._start(stage(*self.example)[1]), 0, self.schedule.forward_ticks)
        return carry.loss, carry.statistics

    def gradients(self, factor: Array, total: Any, add: Callable[..., Any]) -> tuple[Any, Array, Any]:
        """Differentiates `factor` times the losses, calling `total = add(total, d_ends, d_chunks, count)` each tick.

        Returns `total` and what `losses` does.
        """
        lag, forward_ticks = self.schedule.lag, self.schedule.forward_ticks
        passes = SavedPasses(self.model.stage, self.example, self.schedule.ring_slots)

        @jax.jit
        def head(ends: Any, y: Array, microbatch: Array) -> tuple[Array, Array, Any, Array]:
            loss, pullback, count = jax.vjp(lambda *args: self.head(*args, microbatch, factor), ends, y, has_aux=True)
            d_ends, dy = pullback(jnp.ones_like(loss))
            return loss / factor, count, masters(d_ends), dy

        @jax.jit
        def embedding_gradient(dx: Array, microbatch: Array) -> Any:
            _, pullback = jax.vjp(lambda ends: self.embed(ends, microbatch), self.ends)
            return masters(*pullback(self._from_stage(0, dx)))

        def tick(when: Ticks, carry: _Carry, now: Ticks, order: Order, *, forward: bool, backward: bool) -> _Carry:
            if forward:
                carry, y, saved = self._forward(passes.forward, when, carry, now, order)
                carry = carry._replace(ring=passes.store(carry.ring, now.write, saved))
            if not backward:
                return carry
            work, dy, count, d_ends = self._mine(now.backward), carry.dy, 0, []
            if forward:
                ends, y, last = self._in_turn(order, self.ends), order.next(y), now.forward.microbatch[-1]
                found = _only(when.heads, now.heads, lambda: head(ends, self._from_stage(-1, y), last))
                loss, count, d_head, d_out = order.done(found)
                carry, d_ends = carry._replace(loss=carry.loss + loss), [d_head]
                dy = self._at_stage(-1, now.heads, d_out, dy)
            saved = passes.fetch(carry.ring, order.next(now.read[self.stage])) if lag else order.next(saved)
            d_chunk, dx = passes.backward(self._in_turn(order, self._chunk(work)), saved, order.next(dy), factor)
            d_chunk, dx = self._unless_idle(work, order.done((masters(d_chunk), dx)))
            dy = order.run(partial(self._shift, by=-1), dx)
            dx, first = order.next(dx), now.backward.microbatch[0]
            d_ends.append(_only(when.returns, now.returns, lambda: embedding_gradient(dx, first)))
            d_sum = jax.tree.map(lambda first, *rest: sum(rest, first), *d_ends)
            return carry._replace(dy=dy, total=add(carry.total, d_sum, self._among_chunks(work, d_chunk), count))

        carry = self._start(passes.statistics)
        carry = carry._replace(dy=carry.x, ring=passes.empty_ring(), total=total)
        carry = self._scan(partial(tick, forward=True, backward=False), carry, 0, lag)
        carry = self._scan(partial(tick, forward=True, backward=True), carry, lag, forward_ticks)
        carry = self._scan(partial(tick, forward=False, backward=True), carry, forward_ticks, forward_ticks + lag)
        (order := Order(self.ordered)).done(carry.total)
        return order.next((carry.total, carry.loss, carry.statistics))

    def _start(self, statistics: Any) -> _Carry:
        loss = jnp.zeros_like(self.head(self.ends, self.blank, self.zero, 1.0)[0])
        zeros = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, shape=(self.schedule.chunks, *leaf.shape)), statistics)
        return _Carry(self.example[1], loss, zeros)

    def _scan(self, tick: Callable[..., _Carry], carry: _Carry, start: int, stop: int) -> _Carry:
        if start == stop:
            return carry
        when = jax.tree.map(lambda column: column[start:stop], self.schedule.ticks())

        def turn(carry: _Carry, now: Ticks) -> tuple[_Carry, None]:
            order = Order(self.ordered)
            if start and stop - start == 1:  # XLA inlines a lone tick, which then does not wait for the loop before it
                order.done(carry)
            return tick(when, carry, order.next(now), order), None

        return lax.scan(turn, carry, when)[0]

    def _forward(
        self, stage: Callable[..., Any], when: Ticks, carry: _Carry, now: Ticks, order: Order
    ) -> tuple[_Carry, Array, Any]:
        work = self._mine(now.forward)
        ends = self._in_turn(order, self.ends)
        entering = order.done(_only(when.embeds, now.embeds, lambda: self.embed(ends, now.forward.microbatch[0])))
        x = self._at_stage(0, now.embeds, entering, carry.x)
        (y, _), statistics, saved = stage(self._in_turn(order, self._chunk(work)), x, work.microbatch, work.chunk)
        statistics = self.model.merge(carry.statistics, self._among_chunks(work, self._unless_idle(work, statistics)))
        return carry._replace(x=order.done(self._shift(y, 1)), statistics=statistics), y, saved

    def _in_turn(self, order: Order, weights: Any) -> Any:
        return order.next(weights) if self.gathers else weights

    def _mine(self, work: Work) -> Work:
        return Work(*(column[self.stage] for column in work))

    def _chunk(self, work: Work) -> Any:
        if self.schedule.chunks == 1:
            return self.first_chunk
        return jax.tree.map(lambda leaf: leaf[work.chunk], self.chunks)

    def _among_chunks(self, work: Work, tree: Any) -> Any:
        count = self.schedule.chunks
        if count == 1:
            return jax.tree.map(lambda leaf: leaf[None], tree)
        here = jnp.arange(count) == work.chunk
        return jax.tree.map(lambda leaf: jnp.where(here.reshape(count, *[1] * leaf.ndim), leaf[None], 0), tree)

    def _unless_idle(self, work: Work, tree: Any) -> Any:
        # The results are masked, not the cotangent: an idle tick works on leftovers, and zero times NaN is NaN.
        return tree if self.schedule.stages == 1 else jax.tree.map(lambda leaf: jnp.where(work.busy, leaf, 0), tree)

    def _at_stage(self, stage: int, now: Array, x: Array, otherwise: Array) -> Array:
        stages = self.schedule.stages
        return x if stages == 1 else jnp.where(now & (self.stage == stage % stages), x, otherwise)

    def _from_stage(self, stage: int, x: Array) -> Array:
        source = self.stage == stage % self.schedule.stages
        return _across_stages(lambda part: lax.psum(jnp.where(source, part, 0), "pipe"), x)

    def _shift(self, x: Array, by: int) -> Array:
        stages = self.schedule.stages
        pairs = [(stage, (stage + by) % stages) for stage in range(stages)]
        return _across_stages(lambda part: lax.ppermute(part, "pipe", pairs), x)


def _across_stages(send: Callable[[Array], Array], x: Array) -> Array:
    """Links between stages are slow, so devices that hold copies of `x` each send a share, and gather after."""
    if not c.active("pipe"):
        return x
    if "tensor" in c.varying_axes(x):
        return send(x)
    return c.gather(send(c.own_part(x.ravel(), "tensor", 0)), "tensor", 0, to="invarying").reshape(x.shape)


def _only(ticks: Any, now: Array, compute: Callable[[], Any]) -> Any:
    """`compute()` if `now`, else zeros. It depends on the tick alone, so all devices meet in its collectives."""

    def zeros() -> Any:
        return jax.tree.map(jnp.zeros_like, compute())

    return compute() if ticks.all() else lax.cond(now, compute, zeros) if ticks.any() else zeros()
