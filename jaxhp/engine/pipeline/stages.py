"""What the pipeline needs of a model, and what a model reports through it."""

from typing import Any, NamedTuple, Protocol, TypeAlias

import jax.numpy as jnp
from jax import Array

from jaxhp.core.weights import Weights

Activations: TypeAlias = Any  # what passes from block to block: a pytree of floating arrays, each [example, ...]


class Microbatch(NamedTuple):
    rows: Any  # of the batch: a pytree of arrays, each [example, ...]
    # uint32 [example]: a hash of the run's seed, the step and the example's place in the global batch. All randomness
    # must come from these.
    seeds: Array


class Mean(NamedTuple):
    """A mean before its division, so that those of microbatches and replicas can be added."""

    total: Array
    count: Array  # type: ignore[assignment]

    @property
    def value(self) -> Array:
        """Zero if nothing was counted."""
        return self.total / jnp.where(self.count == 0, 1, self.count)


Means = dict[str, Mean]  # "loss", and any metrics to log


class Statistics(NamedTuple):
    """What the blocks report, by name. Each array has an entry for each layer."""

    peaks: dict[str, Array]  # the largest activations
    sums: dict[str, Array]  # to be divided by the loss's count


class Stages(Protocol):
    """A model's loss on a microbatch, cut into `embed`, a stack of blocks, and `head`.

    The methods run on every device, inside `shard_map`. `shared` holds the weights outside the blocks. A model
    with no blocks does all its work in `head`.

    Attributes:
      runs_user_code: whether `stage` uses `as_on_one_device`, so that types do not tell which of its values vary.
    """

    runs_user_code: bool

    def embed(self, shared: Weights, microbatch: Microbatch) -> Activations:
        """Returns the first block's input."""

    def stage(
        self, slots: list[Weights], x: Activations, microbatch: Microbatch, chunk: Array
    ) -> tuple[tuple[Activations, Array], Statistics]:
        """Runs one of this stage's chunks of blocks. Returns `(y, a summed loss of its own), statistics`."""

    def head(self, shared: Weights, y: Activations, microbatch: Microbatch, factor: Array) -> tuple[Array, Means]:
        """Returns `factor` times the summed loss, which is what is differentiated, and the means to report."""
