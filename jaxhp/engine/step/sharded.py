"""One device's part in finding the gradient: everything between the float32 masters and the finite check."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxhp.core.batches import Batch
from jaxhp.core.metrics import Max, Mean, Means, Metric
from jaxhp.core.precision.loss_scale import LossScale
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd import noise
from jaxhp.core.spmd.cpu_forms import in_fast_forms
from jaxhp.core.spmd.ordering import Order
from jaxhp.core.spmd.products import product_rules
from jaxhp.core.spmd.rewrite import Rule, rewritten
from jaxhp.core.weights import Arrays, Use, Weight, Weights, masters
from jaxhp.engine.layout.partition import Partition, Stored
from jaxhp.engine.pipeline.pipeline import Pipeline
from jaxhp.engine.pipeline.schedule import PipelineSchedule
from jaxhp.engine.pipeline.stages import Microbatch, Statistics
from jaxhp.engine.step.accumulate import Accumulator
from jaxhp.engine.task import Stages, Task

Sums: TypeAlias = optax.MultiStepsState


@dataclass(frozen=True)
class Sharded:
    """A task as one device sees it. The methods run inside `shard_map`."""

    task: Task
    platform: str

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def partition(self) -> Partition:
        return self.task.partition

    @cached_property
    def trained(self) -> Partition:
        return self.partition.trained

    @cached_property
    def _second(self) -> "Sharded | None":
        return replace(self, task=self.task.second) if self.task.second else None

    @cached_property
    def accumulator(self) -> Accumulator:
        partition = self.trained
        if partition.layout.zero > 1:  # each microbatch's gradient arrives already scattered over fsdp
            return Accumulator(partition.summed_over, partition.specs)
        whole = {key: leaf.spec_without("fsdp") for key, leaf in partition.stored.items()}
        return Accumulator(partition.summed_over, whole, scatter=partition.specs)

    def as_compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns the form of a function of these methods that is given to `shard_map`."""
        return in_fast_forms(rewritten(function, self._rules()), self.platform, self.partition.layout.exact)

    def as_updating(self, update: Callable[..., Any]) -> Callable[..., Any]:
        """The same for the function that applies the gradients, outside `shard_map`."""
        return update

    def cast(self, params: Arrays, frozen: Arrays) -> Weights:
        """Casts each master once, by the policy.

        It is first marked as varying over the data axes (`lax.pcast`), so that `grad` adds no psum of its own.
        """
        params, frozen = self.accumulator.local((params, frozen))
        return {
            key: self._weight(leaf, params.get(key), frozen.get(key)) for key, leaf in self.partition.stored.items()
        }

    def cast_second(self, weights: Weights, frozen: Arrays, second: Arrays) -> Weights:
        """The second model's. A reference shares all the trained model's `weights` but those that train."""
        if not self._second:
            return {}
        if self.task.second is not self.task:
            return self._second.cast({}, second)
        own = {
            key: value + frozen[key].astype(value.dtype) if key in frozen else value for key, value in second.items()
        }
        stored = self.partition.stored
        return weights | {
            key: self._weight(stored[key], None, value) for key, value in self.accumulator.local(own).items()
        }

    def accumulate(
        self, weights: Weights, second: Weights, batch: Batch, step_seed: Array, step: Array, scale: LossScale
    ) -> tuple[Sums, Means, Statistics]:
        """Forward and backward for each microbatch. Returns the gradient sums, and each tick's means and statistics."""
        like = {key: master for key, master in masters(weights).items() if master is not None}

        def add(sums: Sums, d_shared: list[Arrays], d_slots: list[Arrays], count: Array | int) -> Sums:
            terms = {key: [term[key] for term in d_shared] for key in d_shared[0]}
            terms |= {f"slots.{n}.{name}": [d] for n, slot in enumerate(d_slots) for name, d in slot.items()}
            gradients = {key: self._joined([d.reshape(like[key].shape) for d in terms[key]]) for key in like}
            if self.partition.layout.sequence:  # the count is then summed over `tensor` too, where all have the same
                count = jnp.where(c.index("tensor") == 0, count, 0)
            return self.accumulator.add(sums, gradients, count)

        pipeline = self._pipeline(weights, second, batch, noise.fold(step_seed, self._places()), step, training=True)
        return pipeline.gradients(scale.factor, self.accumulator.init(like), add)

    def evaluate(
        self, params: Arrays, frozen: Arrays, second: Arrays, batch: Batch, first: Array, step: Array
    ) -> Means:
        """The means over the global batch, with no dropout. `first` counts the examples in the batches before it."""
        seeds, weights = noise.fold(0, first + self._places()), self.cast(params, frozen)
        pipeline = self._pipeline(
            weights, self.cast_second(weights, frozen, second), batch, seeds, step, training=False
        )
        return self.over_replicas(pipeline.evaluate())

    def over_replicas(self, means: Means) -> Means:
        """Joins the metrics of all ticks, and of all devices that have other targets. All sums share one psum."""
        summed = self._sum(jnp.stack([part for mean in means.values() for part in mean], 1), c.TARGETS).reshape(-1, 2)
        return {
            name: Max(c.pmax(mean.largest(), c.TARGETS), count) if isinstance(mean, Max) else Mean(total, count)
            for (name, mean), (total, count) in zip(means.items(), summed, strict=True)
        }

    def by_layer(self, statistics: Statistics) -> Statistics:
        """From each tick's and stage's statistics to `[layer]` arrays that every device holds."""
        layers = jnp.asarray(self.partition.layers)[c.index("pipe")].ravel()
        mine = layers[:, None] == jnp.arange(self.partition.depth)[None]
        peaks, sums = jax.tree.map(
            lambda leaf: jnp.where(mine[None], leaf.reshape(len(leaf), -1, 1), 0).sum(1), statistics
        )

        def joined(metric: Metric) -> Metric:
            total, count = self._sum(jnp.stack(metric, 1), c.EVERY)
            return Max(c.pmax(metric.largest(), c.EVERY), count) if isinstance(metric, Max) else Mean(total, count)

        return Statistics(
            {name: c.pmax(leaf.max(0), c.EVERY) for name, leaf in peaks.items()},
            {name: joined(metric) for name, metric in sums.items()},
        )

    def squared_norms(self, gradients: Arrays) -> Array:
        """Each trained parameter's sum of squares over the whole mesh, in the order of `trained.declared`.

        One psum over every axis gives all devices the same numbers, and so the same norm and the same verdict.
        """
        stages, stage = self.partition.layout.mesh.pipe, c.index("pipe")
        parts = []
        for key, leaf in self.trained.stored.items():
            squares = self._squares(leaf, gradients[key])
            rows = squares.reshape(len(squares) if leaf.stacked else 1, -1).sum(1)
            if leaf.stacked:
                rows = jnp.where(jnp.arange(stages)[:, None] == stage, rows[None], 0).reshape(-1)
            parts.append(c.counted_once(rows))
        names = [name for leaf in self.trained.stored.values() for name in leaf.names]
        place = {name: row for row, name in enumerate(names)}
        summed = self._sum(jnp.concatenate(parts)[None], c.EVERY)
        return summed[np.array([place[name] for name in self.trained.declared])]

    # `ExactSharded` has its own form of each of the next seven.

    def _rules(self) -> dict[str, Rule]:
        return product_rules(self.platform)

    def _sum(self, terms: Array, axes: c.Axes) -> Array:
        """Over the first dimension of `terms`, and the devices along `axes`."""
        return c.psum(terms.sum(0), axes)

    def _joined(self, terms: list[Array]) -> Array:
        """A tick's gradients of one parameter, as the accumulator takes them."""
        return reduce(operator.add, terms)

    def _squares(self, leaf: Stored, gradient: Array) -> Array:
        return jnp.square(gradient)

    def _microbatches(self, rows: Batch, order: Order) -> Batch:
        """From this device's rows of the global batch to `[microbatch, example, ...]`."""
        layout = self.partition.layout
        return jax.tree.map(lambda leaf: leaf.reshape(layout.accumulation, layout.micro, *leaf.shape[1:]), rows)

    def _order(self, training: bool) -> Order:
        layout = self.partition.layout
        has_collectives = layout.mesh.devices > layout.mesh.data
        return Order(self._nests_on_cpu(training) and has_collectives, gathers=layout.zero_stage == 3)

    def _weight(self, leaf: Stored, master: Array | None, frozen: Array | None) -> Weight:
        # Where the layers of a stack differ, the copy is float32 and each casts it at use.
        rule = max((self.task.policy[name] for name in leaf.names if name), key=lambda rule: rule.stored.itemsize)
        if master is None:
            assert frozen is not None
            value, use = frozen, Use(rule, gradient=None, packing=leaf.packing)
        else:  # a stack with rows of both kinds has two arrays, each with zeros in the other's rows
            value, use = master if frozen is None else master + frozen.astype(master.dtype), Use(rule)
            value = value.astype(rule.stored)
        dim, zero = leaf.fsdp_dim, self.partition.layout.zero
        if dim is None:
            return Weight(value, master, use)
        if leaf.declared.shape[dim] < leaf.shape[dim] and not leaf.packing:
            use = replace(use, unpadded=(dim, leaf.declared.shape[dim]))
        if zero == 3:
            return Weight(value, master, replace(use, gather=dim, scatter=dim))
        if zero == 2:
            return Weight(c.gather(value, "fsdp", dim), master, replace(use, scatter=dim))
        # Nothing reads a master, so its gather never runs: it only gives the gradient its whole shape.
        return jax.tree.map(lambda array: c.gather(array, "fsdp", dim), Weight(value, master, use))

    def _places(self) -> Array:
        """Those of this device's examples in the global batch."""
        local = self.partition.layout.local
        return c.index(c.REPLICAS) * local + jnp.arange(local)

    def _pipeline(
        self, weights: Weights, second: Weights, batch: Batch, seeds: Array, step: Array, training: bool
    ) -> Pipeline:
        layout = self.partition.layout
        new_order = partial(self._order, training)
        order = new_order()
        order.done(
            [weight.value for weight in (*weights.values(), *second.values())]
        )  # ZeRO 1 and 2 have gathered them

        microbatches = self._microbatches(
            Microbatch(order.next(batch), seeds, jnp.full_like(seeds, step, jnp.int32)), order
        )
        schedule = PipelineSchedule(layout.mesh.pipe, layout.accumulation, layout.interleave)

        def pipeline(model: Sharded, weights: Weights, training: bool, beside: Pipeline | None = None) -> Pipeline:
            shared, slots = model._split(weights)
            stages = Stages(model.task, shared, training)
            return Pipeline(stages, schedule, microbatches, shared, slots, new_order, beside)

        return pipeline(self, weights, training, pipeline(self._second, second, False) if self._second else None)

    def _split(self, weights: Weights) -> tuple[Weights, list[Weights]]:
        """The weights outside the blocks, and each slot's as `[chunk, ...]` or, for a scan, `[chunk, repeat, ...]`."""
        partition, chunks = self.partition, self.partition.layout.interleave
        rows = (chunks, partition.repeats) if partition.repeats > 1 else (chunks,)
        shared: Weights = {}
        slots: list[Weights] = [{} for _ in range(partition.slots)]
        for key, weight in weights.items():
            if partition.stored[key].stacked:
                _, slot, inner = key.split(".", 2)
                slots[int(slot)][inner] = jax.tree.map(lambda leaf: leaf.reshape(*rows, *leaf.shape[1:]), weight)
            else:
                shared[key] = weight
        return shared, slots

    def _nests_on_cpu(self, training: bool) -> bool:
        """Whether a tick has a branch or a loop, on a runtime that needs help with the collectives inside them."""
        passes = [(self.task, training), *([(self.task.second, False)] if self.task.second else [])]
        loops = (task.partition.repeats > 1 or task.has_inner_loops(trains) for task, trains in passes)
        return self.on_cpu and (self.partition.layout.mesh.pipe > 1 or any(loops))
