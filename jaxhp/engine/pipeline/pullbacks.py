"""Keeps a stage's pullback from its forward tick until its backward tick."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhp.core.protocols import Stream
from jaxhp.core.spmd.collectives import active, varying_axes
from jaxhp.core.spmd.one_device import retype
from jaxhp.core.weights import Arrays, Weights, masters
from jaxhp.engine.pipeline.stages import Statistics

Saved = list[Array]  # what a backward pass needs of its forward pass
Outputs = tuple[Stream, Array]  # a stage's `y` and its own loss


class SavedPasses:
    """Splits the pullback that `jax.vjp` returns, a pytree, so that a ring of entries holds activations alone.

    Leaves that are the stage's weights, by identity, are supplied again at the backward tick. A cast, slice or
    transpose of a weight inside the stage would be a new leaf, and be copied into every entry of the ring, unless it
    is recomputed (`stack.all_but_copies`).

    Args:
      stage: a `Stages.stage`.
      example: arguments of the types that it takes.
      ring_size: how many forward passes may wait at once.
      runs_user_code: as in `Cut`. Types then do not tell which of the stage's values vary.
    """

    def __init__(
        self, stage: Callable[..., tuple[Outputs, Statistics]], example: tuple, ring_size: int, runs_user_code: bool
    ) -> None:
        self._stage, self._ring_size = stage, ring_size
        self._finds_constants = bool(active("pipe")) and not runs_user_code
        # Traced once and reused by every loop, so that all of them agree on the pullback's structure.
        self._traced = jax.jit(self._split)
        self.backward = jax.jit(self._backward)
        (_, self._own_loss), _, self._example, self._constants = self._traced(*example)

    def forward(self, weights: list[Weights], x: Stream, *position: Array) -> tuple[Outputs, Statistics, Saved]:
        """The stage's outputs and statistics, and the activations that `backward` needs."""
        return self._traced(weights, x, *position)[:3]

    def empty_ring(self) -> Saved:
        if self._ring_size == 1:  # the backward pass follows at once
            return []
        return [jnp.zeros_like(leaf, shape=(self._ring_size, *leaf.shape)) for leaf in self._example]

    def store(self, ring: Saved, index: Array, saved: Saved) -> Saved:
        return [lax.dynamic_update_index_in_dim(entries, saved[i], index, 0) for i, entries in enumerate(ring)]

    def fetch(self, ring: Saved, index: Array) -> Saved:
        fetched = (lax.dynamic_index_in_dim(entries, index, keepdims=False) for entries in ring)
        return [retype(leaf, varying_axes(like)) for leaf, like in zip(fetched, self._example, strict=True)]

    def _split(self, weights: list[Weights], x: Stream, *position: Array) -> tuple[Outputs, Statistics, Saved, Saved]:
        outputs, pullback, statistics = jax.vjp(lambda *args: self._stage(*args, *position), weights, x, has_aux=True)
        leaves, self._structure = jax.tree.flatten(pullback)
        weight_places = {id(leaf): place for place, leaf in enumerate(jax.tree.leaves(weights))}
        kept: dict[str, Saved] = {"saved": [], "constants": []}
        self._sources = []  # for each leaf of the pullback: which list holds it, and where
        for leaf in leaves:
            if id(leaf) in weight_places:
                self._sources.append(("weights", weight_places[id(leaf)]))
                continue
            # Every argument differs between stages, so a leaf that does not is the same on every tick.
            kind = "constants" if self._finds_constants and "pipe" not in varying_axes(leaf) else "saved"
            self._sources.append((kind, len(kept[kind])))
            kept[kind].append(leaf)
        return outputs, statistics, kept["saved"], kept["constants"]

    def _backward(self, weights: list[Weights], saved: Saved, dy: Stream, factor: Array) -> tuple[list[Arrays], Stream]:
        """The gradients of the weights and of `x`, given that of `y`. The stage's own loss counts `factor` times."""
        kept = {"weights": jax.tree.leaves(weights), "saved": saved, "constants": self._constants}
        pullback = jax.tree.unflatten(self._structure, [kept[kind][place] for kind, place in self._sources])
        d_weights, dx = pullback((dy, jnp.ones_like(self._own_loss) * factor))
        return masters(d_weights), dx
