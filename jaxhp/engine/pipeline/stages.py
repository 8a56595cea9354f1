"""What enters the pipeline, passes along it, and is reported by its blocks."""

from typing import Any, NamedTuple

from jax import Array

from jaxhp.core.metrics import Means


class Microbatch(NamedTuple):
    rows: Any  # of the batch: a pytree of arrays, each [example, ...]
    # uint32 [example]: a hash of the run's seed, the step and the example's place in the global batch. All randomness
    # must come from these.
    seeds: Array
    steps: Array  # int32 [example]: the number of the run's step, for each


class Statistics(NamedTuple):
    """What the blocks report, by name. Each array has an entry for each layer."""

    peaks: dict[str, Array]  # the largest activations
    sums: Means  # the count is 0 for a layer that does not report it
