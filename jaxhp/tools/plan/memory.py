"""A device's memory at the peak of a step. The state is exact, and the rest an estimate."""

import math

import jax
from jax.extend import core
from jax.sharding import NamedSharding

from jaxhp.engine.step.liveness import peak_temporaries
from jaxhp.engine.step.program import Program, Shardings
from jaxhp.models.memory import DeviceSizes, copies_and_sums


def state_memory(program: Program) -> dict[str, int]:
    """`moments` is all the optimizer's state but its scalars, such as a count of steps."""
    state, shardings = program.abstract_state(), program.state_shardings
    frozen = {"frozen": _shard_bytes(state.frozen, shardings.frozen)} if state.frozen else {}
    return {
        "masters": _shard_bytes(state.params, shardings.params),
        "moments": _shard_bytes(state.optimizer, shardings.optimizer),
        **frozen,
    }


def traced_memory(program: Program, step: core.ClosedJaxpr) -> dict[str, int]:
    """What any model needs beside the state. `activations` is the batch, and all the peak that the others leave."""
    partition, recipe = program.task.partition, program.recipe
    weights, gradients = copies_and_sums(recipe.layout, DeviceSizes.of(partition), recipe.compute)
    batch = _shard_bytes(program.abstract_batch(), program.shardings(partition.batch_spec))
    activations = batch + max(peak_temporaries(step) - weights - gradients, 0)
    return {"weights": weights, "gradients": gradients, "activations": activations}


def _shard_bytes(arrays: object, shardings: Shardings) -> int:
    def shard(array: jax.ShapeDtypeStruct, sharding: NamedSharding) -> int:
        return math.prod(sharding.shard_shape(array.shape)) * array.dtype.itemsize if array.shape else 0

    return sum(jax.tree.leaves(jax.tree.map(shard, arrays, jax.tree.broadcast(shardings, arrays))))
