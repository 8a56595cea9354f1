"""The GPT cut for the pipeline: what one device does with its shards, inside `shard_map`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxhp.config.architecture import Architecture
from jaxhp.model import noise
from jaxhp.model.context import Context, peak
from jaxhp.model.gpt import GPT
from jaxhp.model.layers import PRODUCT, bind
from jaxhp.parallel import collectives as c
from jaxhp.parallel.partition import Partition, split_name
from jaxhp.parallel.tensor import Stream
from jaxhp.parallel.weights import Weight, due_with
from jaxhp.precision.policy import FLOAT32, Rule

Weights = dict[str, Weight]


class Statistics(NamedTuple):
    """Numbers for each layer."""

    peaks: dict[str, Any]  # the largest activations
    sums: dict[str, Any]  # summed over sequences, each weighted by its live targets


def stream_dtype(policy: dict[str, Rule]) -> np.dtype:
    """The residual stream has one dtype: float32 if any block writes to it in float32."""
    writers = [rule.compute for name, rule in policy.items() if name.endswith((".out.kernel", ".down.kernel"))]
    return FLOAT32 if FLOAT32 in writers else writers[0]


class GPTStages:
    """Implements `pipeline.Stages` for this replica's `tokens`, `[local, context + 1]`, and target `weights`.

    `key` is a hash of the seed and the step; None turns dropout off.
    """

    def __init__(
        self,
        shape: Architecture,
        partition: Partition,
        policy: dict[str, Rule],
        tokens: Array,
        weights: Array,
        key: Array | None,
        attention: str,
        watching: bool,
        logits: np.dtype,
    ) -> None:
        layout = partition.layout
        self.shape, self.partition, self.attention, self.watching = shape, partition, attention, watching
        self.template = GPT(replace(shape, layers=1), logits)
        self.stream, self.dtype = Stream(layout.sequence), stream_dtype(policy)
        self.tokens, self.weights = (x.reshape(layout.accumulation, layout.micro, -1) for x in (tokens, weights))
        samples = c.index(c.REPLICAS) * layout.local + jnp.arange(layout.local).reshape(-1, layout.micro)
        self.keys = noise.fold(key, samples) if key is not None and (shape.dropout or shape.attention_dropout) else None

        by_layer: list[dict[str, Rule]] = [{} for _ in range(shape.layers)]
        for name, rule in policy.items():
            layer, inner = split_name(name)
            if layer is not None:
                by_layer[layer][inner] = rule
        # Layers with the same rules share one traced function, known by the first of them.
        self.variant = np.array([by_layer.index(rules) for rules in by_layer], np.int32)
        self.blocks = {first: jax.jit(partial(self._block, by_layer[first])) for first in set(self.variant.tolist())}

    def embed(self, ends: Weights, microbatch: Array) -> Array:
        context = Context(self.stream, None if self.keys is None else self.keys[microbatch])
        return bind(self.template, ends).embed(self.tokens[microbatch][:, :-1], context, self.dtype)

    def head(self, ends: Weights, y: Array, microbatch: Array, factor: Array) -> tuple[Array, Array]:
        targets, weights = self.tokens[microbatch][:, 1:], self.weights[microbatch]
        loss = bind(self.template, ends).loss(y, targets, weights * factor, Context(self.stream))
        return loss, self.stream.own(weights).sum()

    def stage(self, slots: list[Weights], x: Array, microbatch: Array, chunk: Array) -> tuple[tuple[Array, Array], Any]:
        keys = None if self.keys is None else self.keys[microbatch]
        live = self.weights[microbatch].sum(-1)

        def turn(x: Array, row: tuple[list[Weights], Array]) -> tuple[Array, Statistics]:
            weights, layers, found = list(row[0]), row[1], []
            for slot in range(len(weights)):
                if self._paces_gradients and slot + 1 < len(weights):
                    x, weights[slot + 1] = due_with(x, weights[slot + 1])
                x, statistics = self._slot(slot)(weights[slot], x, layers[slot], keys, live)
                found.append(statistics)
            return x, jax.tree.map(lambda *leaves: jnp.stack(leaves), *found)

        layers = jnp.asarray(self.partition.layers)[c.index("pipe"), chunk]
        if self.partition.repeats == 1:
            y, statistics = turn(x, (slots, layers[0]))
        else:
            y, statistics = lax.scan(turn, x, (slots, layers))
        balance = statistics.sums.get("balance", jnp.zeros(())).sum()
        return (y, balance * self.shape.balance_weight), statistics

    def merge(self, statistics: Statistics, more: Statistics) -> Statistics:
        return Statistics(
            jax.tree.map(jnp.maximum, statistics.peaks, more.peaks), jax.tree.map(jnp.add, statistics.sums, more.sums)
        )

    @property
    def _paces_gradients(self) -> bool:
        """Whether each layer's weight gradients must be done, and scattered, by the end of the next backward layer.

        Left alone, a GPU's scheduler puts them all last, and holds their inputs until then. But a paced gradient cannot
        be added to its sum inside its product, so this is for layouts that save memory or could not do that anyway.
        """
        layout = self.partition.layout
        return layout.recompute != "none" or layout.mesh.pipe > 1 or (layout.mesh.fsdp > 1 and layout.zero > 1)

    def _slot(self, slot: int) -> Callable[..., tuple[Array, Statistics]]:
        """The layers that take turns in a slot share its code, yet may differ in precision or be padding."""
        layers = self.partition.layers[..., slot]
        variants = np.unique(self.variant[layers[layers >= 0]])

        def run(weights: Weights, x: Array, layer: Array, keys: Array | None, live: Array) -> tuple[Array, Statistics]:
            arguments = weights, x, None if keys is None else noise.fold(keys, layer + 1), live
            if len(variants) == 1:
                y, statistics = self.blocks[variants[0]](*arguments)
            else:
                branch = jnp.asarray(np.searchsorted(variants, self.variant).astype(np.int32))[layer]
                y, statistics = lax.switch(branch, [self.blocks[first] for first in variants], *arguments)
            if layers.min() >= 0:
                return y, statistics
            return jnp.where(layer >= 0, y, x), jax.tree.map(lambda leaf: jnp.where(layer >= 0, leaf, 0), statistics)

        recompute = self.partition.layout.recompute
        if recompute == "full" or len(variants) > 1:  # a switch would save every branch's activations and weights
            return jax.checkpoint(run)
        if recompute == "selective":
            return jax.checkpoint(run, policy=jax.checkpoint_policies.save_only_these_names(PRODUCT))
        return run

    def _block(
        self, rules: dict[str, Rule], weights: Weights, x: Array, keys: Array | None, live: Array
    ) -> tuple[Array, Statistics]:
        context = Context(self.stream, keys, attention=self.attention, watching=self.watching)
        block = bind(self.template.blocks[0], {name: weight.under(rules[name]) for name, weight in weights.items()})
        y = block(x, context)
        # Every tensor device works out the same sums, so each reports its share.
        sums: dict[str, Array] = {
            name: (context.notes.pop(name) * live).sum() / c.size("tensor")
            for name in ("balance", "dropped")
            if name in context.notes
        }
        return y, Statistics(context.notes | {"output": peak(y)}, sums)
