"""What the step and a checkpoint need of an optimizer."""

from collections.abc import Callable, Mapping
from typing import Protocol

import optax
from jax import Array

from jaxhp.core.weights import Arrays
from jaxhp.engine.layout.partition import Partition


class Optimizer(Protocol):
    """Turns gradients into new parameters. It is traced under `jit`, outside `shard_map`, and its state is opaque.

    Attributes:
      partitions: for each of its trees (see `to_trees`) that is in stored form, the parameters that it has arrays for.
      is_elementwise: whether it needs no collectives.
      own_average: `(state, params) -> params`, if the weights to use are an average that it keeps.
      shardings: a `NamedSharding` for each array of its state.
    """

    partitions: dict[str, Partition]
    is_elementwise: bool
    shardings: optax.OptState

    @property
    def own_average(self) -> Callable[[optax.OptState, Arrays], Arrays] | None: ...

    def init(self, params: Arrays) -> optax.OptState:
        """Returns the state before the first update of `params`, which are in stored form."""

    def rate(self, updates: Array) -> Array | None:
        """Returns the learning rate after that many updates of this run, or None if only `update` knows it."""

    def update(
        self, gradients: Arrays, state: optax.OptState, params: Arrays, rate: Array | None, loss: Array
    ) -> tuple[Arrays, optax.OptState]:
        """Returns the new parameters and state. Gradients and parameters are in stored form."""

    def forked(self, state: optax.OptState) -> optax.OptState:
        """Returns the state for a new run, whose schedules count from zero."""

    def to_trees(self, state: optax.OptState) -> dict[str, Arrays]:
        """Returns the state as a checkpoint holds it: trees of named arrays, each under the name of its folder."""

    def from_trees(self, trees: Mapping[str, Arrays], updates: Array) -> optax.OptState:
        """The inverse of `to_trees`, for a state that has seen that many updates."""
