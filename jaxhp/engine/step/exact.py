"""A device's part in a step under `--exact`: each rule of `Sharded` that would let the replicas change a bit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxhp.core.batches import Batch
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd.exact_sum import ExactSum
from jaxhp.core.spmd.fixed_order import rounding_rules, rules_for
from jaxhp.core.spmd.opaque import apart
from jaxhp.core.spmd.ordering import Isolating, Order
from jaxhp.core.spmd.rewrite import Rule, rewritten
from jaxhp.core.weights import Weight
from jaxhp.engine.layout.partition import Stored
from jaxhp.engine.step.accumulate_exactly import ExactAccumulator
from jaxhp.engine.step.sharded import Sharded


@dataclass(frozen=True)
class ExactSharded(Sharded):
    """Every microbatch is computed alike on every layout, and every sum over microbatches is an `ExactSum`."""

    @cached_property
    def accumulator(self) -> ExactAccumulator:  # type: ignore[override]
        return ExactAccumulator(self.trained)

    def as_updating(self, update: Callable[..., Any]) -> Callable[..., Any]:
        return rewritten(update, rounding_rules())

    def _rules(self) -> dict[str, Rule]:
        return super()._rules() | rules_for(self.platform)

    def _sum(self, by_tick: Array, axes: c.Axes) -> Array:
        by_tick = c.vary(by_tick, axes)
        return ExactSum.zeros_like(by_tick[0], self.accumulator.width).plus(by_tick).summed_over(axes).rounded()

    def _joined(self, terms: list[Array]) -> Array:
        return jnp.stack(terms)

    def _squares(self, leaf: Stored, gradient: Array) -> Array:
        """Of the gradient as it is without ZeRO, so that they are summed in one order."""
        if (dim := leaf.fsdp_dim) is not None:
            whole = c.gather(gradient, "fsdp", dim, to="invarying")
            gradient = jax.lax.slice_in_dim(whole, 0, leaf.declared.shape[dim], axis=dim % whole.ndim)
        return apart(jnp.square(gradient))

    def _weight(self, leaf: Stored, master: Array | None, frozen: Array | None) -> Weight:
        """With a whole master, as under ZeRO 1, so that the backward pass sums nothing over `fsdp`."""
        weight = super()._weight(leaf, master, frozen)
        if weight.master is None or weight.use.scatter is None:
            return weight
        whole = c.gather(weight.master, "fsdp", weight.use.scatter)  # never read, so it never runs
        return Weight(weight.value, whole, replace(weight.use, scatter=None))

    def _microbatches(self, rows: Batch, order: Order) -> Batch:
        """The `expert` devices take microbatches in turns, as an expert's gradient is one product over theirs."""
        layout = self.partition.layout

        def dealt(leaf: Array) -> Array:
            rounds = c.gather(leaf, "expert", 0).reshape(layout.accumulation, -1, *leaf.shape[1:])
            return c.own_part(rounds, "expert", 1)

        return order.next(order.done(jax.tree.map(dealt, rows)))

    def _order(self, training: bool) -> Order:
        return Isolating(self._nests_on_cpu(training), gathers=self.partition.layout.zero_stage == 3)
