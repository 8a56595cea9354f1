"""One device's part in finding the gradient: everything between the float32 masters and the finite check."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhp.config.architecture import Architecture
from jaxhp.model.logits import loss_chunks
from jaxhp.model.stages import GPTStages, Statistics, Weights
from jaxhp.parallel import collectives as c
from jaxhp.parallel.accumulate import Accumulator
from jaxhp.parallel.ordering import Order
from jaxhp.parallel.partition import Partition, Stored
from jaxhp.parallel.pipeline import Pipeline
from jaxhp.parallel.schedule import PipelineSchedule
from jaxhp.parallel.weights import Use, Weight, masters
from jaxhp.precision.loss_scale import LossScale
from jaxhp.precision.policy import FLOAT32, Rule

Arrays = dict[str, Array]


@dataclass(frozen=True)
class ShardedGPT:
    """A model under a layout and a dtype policy. Its methods run inside `shard_map`."""

    shape: Architecture
    partition: Partition
    policy: dict[str, Rule]
    logits: np.dtype
    attention: str
    watching: bool
    on_cpu: bool

    @cached_property
    def accumulator(self) -> Accumulator:
        partition = self.partition
        if partition.layout.zero > 1:  # each microbatch's gradient arrives already scattered over fsdp
            return Accumulator(partition.summed_over, partition.specs)
        whole = {key: leaf.spec_without("fsdp") for key, leaf in partition.stored.items()}
        return Accumulator(partition.summed_over, whole, scatter=partition.specs)

    def cast(self, params: Arrays) -> Weights:
        """Marks each master as this device's own, and casts it once by the policy."""
        local = self.accumulator.local(params)
        return {key: self._weight(leaf, local[key]) for key, leaf in self.partition.stored.items()}

    def accumulate(
        self, weights: Weights, tokens: Array, live: Array, key: Array | None, scale: LossScale
    ) -> tuple[Any, Array, Statistics]:
        """Forward and backward for each microbatch. Returns the gradient sums and this replica's summed loss."""
        like = masters(weights)

        def add(sums: Any, d_ends: Arrays, d_slots: list[Arrays], count: Array) -> Any:
            found = d_ends | {f"slots.{n}.{name}": d for n, slot in enumerate(d_slots) for name, d in slot.items()}
            gradients = {key: found[key].reshape(master.shape) for key, master in like.items()}
            return self.accumulator.add(sums, gradients, count)

        return self._pipeline(weights, tokens, live, key).gradients(scale.factor, self.accumulator.init(like), add)

    def loss(self, params: Arrays, tokens: Array, live: Array) -> tuple[Array, ...]:
        """The loss without dropout, from float32 logits, and the live targets; each summed over the global batch."""
        loss, _ = replace(self, logits=FLOAT32)._pipeline(self.cast(params), tokens, live, None).losses()
        return tuple(c.psum(jnp.stack([loss, live.sum()]), c.REPLICAS))

    def by_layer(self, statistics: Statistics) -> Statistics:
        """From each stage's statistics to `[layer]` arrays that every device holds."""
        layers = jnp.asarray(self.partition.layers)[c.index("pipe")].reshape(-1)
        mine = layers[:, None] == jnp.arange(self.shape.layers)[None]
        peaks, sums = jax.tree.map(lambda leaf: jnp.where(mine, leaf.reshape(-1, 1), 0).sum(0), statistics)
        return Statistics({name: c.pmax(leaf, c.EVERY) for name, leaf in peaks.items()}, c.psum(sums, c.EVERY))

    def squared_norms(self, gradients: Arrays) -> Array:
        """Each parameter's sum of squares over the whole mesh, in the order of `partition.declared`.

        One psum over every axis gives all devices the same numbers, and so the same norm and the same verdict.
        """
        stages, stage = self.partition.layout.mesh.pipe, c.index("pipe")
        parts = []
        for key, leaf in self.partition.stored.items():
            squares = jnp.square(gradients[key])
            rows = squares.reshape(len(squares) if leaf.stacked else 1, -1).sum(1)
            if leaf.stacked:
                rows = jnp.where(jnp.arange(stages)[:, None] == stage, rows[None], 0).reshape(-1)
            parts.append(c.counted_once(rows))
        names = [name for leaf in self.partition.stored.values() for name in leaf.names]
        place = {name: row for row, name in enumerate(names)}
        return c.psum(jnp.concatenate(parts), c.EVERY)[np.array([place[name] for name in self.partition.declared])]

    def _weight(self, leaf: Stored, master: Array) -> Weight:
        # Where the layers of a stack differ, the copy is float32 and each casts it at use.
        rule = max((self.policy[name] for name in leaf.names if name), key=lambda rule: rule.stored.itemsize)
        value, dim, zero = master.astype(rule.stored), leaf.fsdp_dim, self.partition.layout.zero
        if dim is None or zero == 3:
            return Weight(value, master, Use(rule, gather=dim, scatter=dim))
        if zero == 2:
            return Weight(c.gather(value, "fsdp", dim), master, Use(rule, scatter=dim))
        # Nothing reads a master, so the second gather never runs: it only gives the gradient its whole shape.
        return Weight(c.gather(value, "fsdp", dim), c.gather(master, "fsdp", dim), Use(rule))

    def _pipeline(self, weights: Weights, tokens: Array, live: Array, key: Array | None) -> Pipeline:
        partition, layout = self.partition, self.partition.layout
        rows = (layout.interleave, *([partition.repeats] if partition.repeats > 1 else []))
        ends: Weights = {}
        slots: list[Weights] = [{} for _ in range(partition.slots)]
        for name, weight in weights.items():
            if partition.stored[name].stacked:
                _, slot, inner = name.split(".", 2)
                slots[int(slot)][inner] = jax.tree.map(lambda leaf: leaf.reshape(*rows, *leaf.shape[1:]), weight)
            else:
                ends[name] = weight
        order, mesh = Order(self._ordered), layout.mesh
        order.done([weight.value for weight in weights.values()])  # ZeRO 1 and 2 have gathered them
        stages = GPTStages(
            self.shape,
            partition,
            self.policy,
            order.next(tokens),
            live,
            key,
            self.attention,
            self.watching,
            self.logits,
        )
        schedule = PipelineSchedule(mesh.pipe, layout.accumulation, layout.interleave)
        return Pipeline(
            stages, schedule, ends, slots, ordered=self._ordered, gathers=mesh.fsdp > 1 and layout.zero == 3
        )

    @property
    def _ordered(self) -> bool:
        """Whether a tick has a branch or a loop with collectives inside, on a runtime that needs help with them."""
        layout, mesh = self.partition.layout, self.partition.layout.mesh
        rows = self.partition.stored["tokens.embedding"].shape[0] // (mesh.pipe * mesh.tensor)
        chunks = loss_chunks(layout.micro * self.shape.context, rows, self.shape.width)
        nested = mesh.pipe > 1 or self.partition.repeats > 1 or chunks > 1
        return self.on_cpu and nested and mesh.devices > mesh.data
