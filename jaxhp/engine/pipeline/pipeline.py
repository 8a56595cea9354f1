"""Runs microbatches through the stages, inside `shard_map`. With one stage it is plain accumulation.

The schedule is 1F1B. Every stage runs the same program, tick by tick. With 2 stages and 4 microbatches:

               warm-up | steady state   | cool-down
    stage 0    F0      | F1  F2  F3  .  |
                       | .   B0  B1  B2 | B3
    stage 1    .       | F0  F1  F2  F3 |
                       | B0  B1  B2  B3 | .

An idle stage (.) computes on leftovers, and its results are thrown away.
"""

from collections.abc import Callable
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxhp.core.metrics import Means
from jaxhp.core.protocols import Stream
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd.opaque import barrier
from jaxhp.core.spmd.ordering import Order
from jaxhp.core.weights import Arrays, Weights, masters
from jaxhp.engine.pipeline.pullbacks import Saved, SavedPasses
from jaxhp.engine.pipeline.schedule import PipelineSchedule, Ticks
from jaxhp.engine.pipeline.stages import Microbatch, Statistics
from jaxhp.engine.pipeline.tick import Tick
from jaxhp.engine.task import Stages

Sums = TypeVar("Sums")  # the gradient sums, in whatever form their accumulator holds them
# (sums, d_shared, d_chunks, count) -> sums, where `d_shared` has a term for each microbatch that the tick worked on
Add = Callable[[Sums, list[Arrays], list[Arrays], Array | int], Sums]
Tree = TypeVar("Tree")
Both = tuple[Tree, Tree | None]  # this model's, and the second model's


class _Carry(NamedTuple, Generic[Sums]):
    """What one tick leaves to the next."""

    x: Stream  # from the stage before
    dy: Stream  # from the stage after
    ring: Saved  # the activations of the forward passes that still wait for their backward pass
    sums: Sums
    second: Stream  # the second model's `x`


class Pipeline:
    """One stage's part in a step.

    Args:
      microbatches: this replica's, stacked.
      shared: the weights outside the blocks. Every stage runs `embed` and `head`, on its shard of them or on a copy.
      chunks: this stage's blocks' weights, each with a leading dimension of `schedule.chunks`.
      new_order: makes the guard that keeps a tick's phases in turn on CPU (see `spmd.ordering`).
      second: that of a frozen model. Its forward passes keep step with these, and the two meet at the head.
    """

    def __init__(
        self,
        model: Stages,
        schedule: PipelineSchedule,
        microbatches: Microbatch,
        shared: Weights,
        chunks: list[Weights],
        new_order: Callable[[], Order],
        second: "Pipeline | None" = None,
    ) -> None:
        self._model, self._schedule, self._new_order, self._second = model, schedule, new_order, second
        self._microbatches, self._shared, self._chunks = microbatches, shared, chunks
        self._first_chunk = jax.tree.map(lambda leaf: leaf[0], chunks)
        # So that each is traced once.
        self._embed, self._stage, self._head = jax.jit(model.embed), jax.jit(model.stage), jax.jit(self._loss)
        self._both_shared = shared, second and second._shared

        # Examples of what a stage is given. Only their types are used, so the compiler drops their computation.
        first = jax.tree.map(lambda leaf: leaf[0], microbatches)
        inputs = jax.tree.map(jnp.zeros_like, self._embed(shared, first)), first, jnp.int32(0)
        self._stage_inputs = (self._first_chunk, *jax.tree.map(partial(c.vary, axes="pipe"), inputs))

    def evaluate(self) -> Means:
        """Runs the forward passes alone, and returns this replica's means, each `[tick]`."""

        def forward_only(tick: Tick, carry: _Carry[None]) -> tuple[_Carry[None], Means]:
            carry, y, _, _ = self._forward(tick, carry, lambda *inputs: (*self._stage(*inputs), []))
            _, means = tick.at_head(partial(self._head, factor=1.0), self._both_shared, y)
            return carry, means

        return self._run(forward_only, self._first_carry([], None), 0, self._schedule.forward_ticks)[1]

    def gradients(self, factor: Array, sums: Sums, add: Add[Sums]) -> tuple[Sums, Means, Statistics]:
        """Differentiates `factor` times the summed losses, and hands each tick's gradients to `add`.

        Returns the gradient sums and, with a leading dimension of ticks, this replica's means and this stage's
        statistics.
        """
        schedule = self._schedule
        passes = SavedPasses(self._model.stage, self._stage_inputs, schedule.ring_size, self._model.runs_user_code)

        @jax.jit
        def head_gradient(
            shared: Both[Weights], y: Both[Stream], microbatch: Microbatch
        ) -> tuple[Means, Arrays, Stream]:
            def head(own_shared: Weights, own_y: Stream) -> tuple[Array, Means]:
                return self._head((own_shared, shared[1]), (own_y, y[1]), microbatch, factor)

            loss, pullback, means = jax.vjp(head, shared[0], y[0], has_aux=True)
            d_shared, dy = pullback(jnp.ones_like(loss))
            return means, masters(d_shared), dy

        @jax.jit
        def embed_gradient(shared: Weights, dx: Stream, microbatch: Microbatch) -> Arrays:
            _, pullback = jax.vjp(lambda shared: self._embed(shared, microbatch), shared)
            return masters(*pullback(dx))

        def backward(tick: Tick, saved: Saved, dy: Stream) -> tuple[Stream, Arrays, list[Arrays]]:
            """Returns `dy` for the next tick, the embedding's gradient and the chunks'."""
            work = tick.backward_work
            d_chunk, dx = tick.on_work(
                work, partial(passes.backward, factor=factor), self._chunk(work.chunk), saved, dy
            )
            dy = tick.send(dx, by=-1)
            return dy, tick.at_return(embed_gradient, self._shared, dx), tick.among_chunks(work, d_chunk)

        def warm_up(tick: Tick, carry: _Carry[Sums]) -> tuple[_Carry[Sums], Statistics]:
            carry, _, statistics, saved = self._forward(tick, carry, passes.forward)
            return carry._replace(ring=passes.store(carry.ring, tick.ring_write, saved)), statistics

        def steady_state(tick: Tick, carry: _Carry[Sums]) -> tuple[_Carry[Sums], tuple[Means, Statistics]]:
            carry, y, statistics, saved = self._forward(tick, carry, passes.forward)
            ring = passes.store(carry.ring, tick.ring_write, saved)

            means, d_head, dy = tick.at_head(head_gradient, self._both_shared, y)
            dy = tick.into_last_stage(dy, otherwise=carry.dy)

            if schedule.lag:  # with one stage, the backward pass is that of the microbatch just run
                saved = passes.fetch(ring, tick.ring_read)
            dy, d_embed, d_chunks = backward(tick, saved, dy)
            d_shared = [d_head, d_embed] if schedule.lag else [jax.tree.map(jnp.add, d_head, d_embed)]
            sums = add(carry.sums, *tick.to_be_summed((d_shared, d_chunks)), means["loss"].count)
            return carry._replace(dy=dy, ring=ring, sums=sums), (means, statistics)

        def cool_down(tick: Tick, carry: _Carry[Sums]) -> tuple[_Carry[Sums], None]:
            dy, d_embed, d_chunks = backward(tick, passes.fetch(carry.ring, tick.ring_read), carry.dy)
            return carry._replace(dy=dy, sums=add(carry.sums, *tick.to_be_summed(([d_embed], d_chunks)), 0)), None

        carry = self._first_carry(passes.empty_ring(), sums)
        if schedule.lag:
            carry, early = self._run(warm_up, carry, 0, schedule.lag)
        carry, reported = self._run(steady_state, carry, schedule.lag, schedule.forward_ticks)
        means, statistics = reported
        if schedule.lag:
            carry, _ = self._run(cool_down, carry, schedule.forward_ticks, schedule.forward_ticks + schedule.lag)
            statistics = jax.tree.map(lambda *parts: jnp.concatenate(parts), early, statistics)

        order = self._new_order()
        order.done(carry.sums)
        return order.next((carry.sums, means, statistics))

    def _forward(
        self, tick: Tick, carry: _Carry[Sums], stage: Callable[..., tuple[tuple[Stream, Array], Statistics, Saved]]
    ) -> tuple[_Carry[Sums], Both[Stream], Statistics, Saved]:
        """Embeds a new microbatch, runs this stage's chunk, and sends its output `y` to the next stage."""
        work = tick.forward_work
        second_x, second_y = self._second._beside(tick, carry.second) if self._second else (None, None)
        x = tick.at_entry(self._embed, self._shared, otherwise=carry.x)
        (y, _), statistics, saved = stage(
            tick.in_turn(self._chunk(work.chunk)), x, tick.microbatch(work.microbatch), work.chunk
        )
        statistics = tick.among_chunks(work, tick.unless_idle(work, statistics))
        return carry._replace(x=tick.send(y, by=1), second=second_x), (y, second_y), statistics, saved

    def _beside(self, tick: Tick, x: Stream) -> tuple[Stream, Stream]:
        """The same for a second model. Returns what arrives from the stage before, and `y`."""
        work, x = tick.forward_work, tick.at_entry(self._embed, self._shared, otherwise=x)
        # Or XLA would gather the weights that both models have once, and hold them all until the other has run.
        chunk, x = barrier((tick.in_turn(self._chunk(work.chunk)), x))
        (y, _), _ = self._stage(chunk, x, tick.microbatch(work.microbatch), work.chunk)
        return tick.send(y, by=1), y

    def _loss(
        self, shared: Both[Weights], y: Both[Stream], microbatch: Microbatch, factor: Array
    ) -> tuple[Array, Means]:
        output = self._model.read_out(shared[0], y[0], microbatch)
        if self._second and shared[1] is not None:
            output = output, self._second._model.read_out(shared[1], y[1], microbatch)
        return self._model.loss(output, microbatch, factor)

    def _first_carry(self, ring: Saved, sums: Sums) -> _Carry[Sums]:
        x = self._stage_inputs[1]
        return _Carry(x, x, ring, sums, self._second and self._second._stage_inputs[1])

    def _run(
        self,
        body: Callable[[Tick, _Carry[Sums]], tuple[_Carry[Sums], Tree]],
        carry: _Carry[Sums],
        start: int,
        stop: int,
    ) -> tuple[_Carry[Sums], Tree]:
        """Scans `body` over the schedule's ticks from `start` up to `stop`, and stacks what it reports."""
        table = jax.tree.map(lambda column: column[start:stop], self._schedule.ticks())

        def turn(carry: _Carry[Sums], row: Ticks) -> tuple[_Carry[Sums], Tree]:
            order = self._new_order()
            if start and stop - start == 1:  # in no loop of its own, it would not wait for the loop before it
                order.done(carry)
            return body(Tick(self._schedule, table, order.begin(row), self._microbatches, order), carry)

        return self._new_order().loop(turn, carry, table)

    def _chunk(self, number: Array) -> list[Weights]:
        if self._schedule.chunks == 1:
            return self._first_chunk
        return jax.tree.map(lambda leaf: leaf[number], self._chunks)
