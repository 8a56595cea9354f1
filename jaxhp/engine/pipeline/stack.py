"""Runs a stage's blocks in order: unrolled or scanned, with their activations kept or recomputed."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

from jaxhp.core.protocols import Stream
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd import noise
from jaxhp.core.weights import Weights, due_with, masters
from jaxhp.engine.layout.partition import Partition
from jaxhp.engine.layout.slots import numbered
from jaxhp.engine.pipeline.stages import Statistics

Kind = TypeVar("Kind")
Extras: TypeAlias = Any  # a pytree of arrays that every block is given, and that has no gradient
Keep = Callable[..., bool]  # for `jax.checkpoint`: whether to keep an operation's result for the backward pass

_COPIES = frozenset(
    {"all_gather", "broadcast_in_dim", "convert_element_type", "pvary", "reshape", "retype", "rev", "slice", "squeeze"}
    | {"stop_gradient", "transpose"}
)


def all_but_copies(primitive: Primitive, *_: object, **__: object) -> bool:
    """A `Keep` for plain JAX code, which would keep a gathered or cast copy of each weight for every microbatch."""
    return primitive.name not in _COPIES


class Stack(Generic[Kind]):
    """A model's blocks, as one pipeline stage runs them. Use it inside `shard_map`.

    Args:
      kinds: for each layer, whatever besides its weights decides what it computes, such as its dtype rules. Layers of
        equal kinds share one traced function.
      block: `block(kind, weights, x, layer, seeds, extras) -> (y, statistics)`. `seeds` has a hash for each example.
      products: keeps the products, for selective recompute.
      has_user_code: whether a block holds code that knows nothing of `Weight`s.
    """

    def __init__(
        self,
        partition: Partition,
        kinds: Sequence[Kind],
        block: Callable[[Kind, Weights, Stream, Array, Array, Extras], tuple[Stream, Statistics]],
        products: Keep,
        has_user_code: bool,
    ) -> None:
        self._partition, layout = partition, partition.layout
        copies_weights = has_user_code and (layout.mesh.pipe > 1 or layout.zero_stage == 3 or layout.exact)
        self._keep = {
            "none": all_but_copies if copies_weights else None,
            "selective": products,
            "full": jax.checkpoint_policies.nothing_saveable,
        }[layout.recompute]
        self._first_alike = np.array(numbered(kinds), np.int32)  # [layer]
        self._blocks = {first: jax.jit(partial(block, kinds[first])) for first in set(self._first_alike.tolist())}

    def run(
        self, slots: list[Weights], x: Stream, chunk: Array, seeds: Array, extras: Extras
    ) -> tuple[Stream, Statistics]:
        """Passes `x` through this stage's chunk number `chunk`, whose weights are `slots`."""

        def through_slots(x: Stream, row: tuple[list[Weights], Array]) -> tuple[Stream, Statistics]:
            weights, layers = list(row[0]), row[1]
            reported = []
            for slot in range(len(weights)):
                if self._paces_gradients and slot + 1 < len(weights):
                    x, weights[slot + 1] = due_with(x, weights[slot + 1])
                x, statistics = self._slot(slot)(weights[slot], x, layers[slot], seeds, extras)
                reported.append(statistics)
            return x, jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(partial(_like_all, reported), reported))

        layers = jnp.asarray(self._partition.layers)[c.index("pipe"), chunk]  # [repeat, slot]
        if self._partition.repeats == 1:
            return through_slots(x, (slots, layers[0]))
        return lax.scan(through_slots, x, (slots, layers))

    @property
    def _paces_gradients(self) -> bool:
        """Whether each layer's weight gradients must be done, and scattered, by the end of the next backward layer.

        Left alone, a GPU's scheduler puts them all last, and holds their inputs until then. But a paced gradient cannot
        be added to its sum inside its product, so this is for layouts that save memory or could not do that anyway.
        Under `exact` the ZeRO stage must not change a layer's kernels.
        """
        layout = self._partition.layout
        return layout.recompute != "none" or layout.mesh.pipe > 1 or layout.zero_stage > 1 or layout.exact

    def _slot(self, slot: int) -> Callable[..., tuple[Stream, Statistics]]:
        """All stages run one program, so one call serves several layers. It switches on the layer's kind.

        Layer -1 pads a short chunk, and returns its input.
        """
        layers = self._partition.layers[..., slot]
        branches = np.unique(self._first_alike[layers[layers >= 0]])

        def run(weights: Weights, x: Stream, layer: Array, seeds: Array, extras: Extras) -> tuple[Stream, Statistics]:
            inputs = (weights, x)
            if layers.min() < 0:  # at a padding layer's zero weights its gradient may be NaN
                inputs = _with_gradient_if(layer >= 0, weights, x)
            arguments = *inputs, layer, noise.fold(seeds, layer + 1), extras
            if len(branches) == 1:
                y, statistics = self._blocks[branches[0]](*arguments)
            else:
                branch = jnp.asarray(np.searchsorted(branches, self._first_alike).astype(np.int32))[layer]
                y, statistics = _switch(branch, [self._blocks[first] for first in branches], *arguments)
            if layers.min() >= 0:
                return y, statistics
            y = jax.tree.map(partial(jnp.where, layer >= 0), y, x)
            return y, jax.tree.map(lambda leaf: jnp.where(layer >= 0, leaf, 0), statistics)

        if len(branches) > 1:  # a switch would keep every branch's activations and weights
            return jax.checkpoint(run)
        return jax.checkpoint(run, policy=self._keep) if self._keep else run


def _like_all(everyones: Sequence[Statistics], own: Statistics) -> Statistics:
    """`own`, with zeros for whatever only other blocks report."""
    zeros = [jax.tree.map(jnp.zeros_like, other) for other in everyones]
    return Statistics(*(dict(ChainMap(*parts)) for parts in zip(own, *zeros, strict=True)))


def _switch(number: Array, blocks: Sequence[Callable[..., Any]], *arguments: Any) -> tuple[Stream, Statistics]:
    everyones = [block(*arguments)[1] for block in blocks]  # only their types are used

    def run(block: Callable[..., Any], *arguments: Any) -> tuple[Stream, Statistics]:
        y, statistics = block(*arguments)
        return y, _like_all(everyones, statistics)

    return lax.switch(number, [partial(run, block) for block in blocks], *arguments)


def _with_gradient_if(condition: Array, weights: Weights, x: Stream) -> tuple[Weights, Stream]:
    gated, x = _gate(condition, (masters(weights), x))
    return {name: replace(weight, master=gated[name]) for name, weight in weights.items()}, x


@jax.custom_vjp
def _gate(condition: Array, tree: Any) -> Any:
    """`where(condition, tree, stop_gradient(tree))`, whose backward pass would keep a mask as large as each array."""
    return tree


_gate.defvjp(
    lambda condition, tree: (tree, condition),
    lambda condition, cotangents: (None, jax.tree.map(lambda leaf: jnp.where(condition, leaf, 0), cotangents)),
)
