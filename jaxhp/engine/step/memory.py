"""A device's memory at the peak of a step. The state is exact, and the rest an estimate."""

import math

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.sharding import NamedSharding

from jaxhp.engine.layout.sizes import device_sizes, sum_bytes
from jaxhp.engine.step.engine import Engine, Shardings
from jaxhp.engine.step.liveness import peak_temporaries


def state_memory(engine: Engine) -> dict[str, int]:
    """`moments` is all the optimizer's state but its scalars, such as a count of steps."""
    state, shardings = engine.abstract_state(), engine.state_shardings
    second = "reference" if engine.task.second is engine.task else "teacher"
    optional = {
        "frozen": _shard_bytes(state.frozen, shardings.frozen),
        "average": _shard_bytes(state.average, shardings.average),
        second: _shard_bytes(state.second, shardings.second),
    }
    return {
        "masters": _shard_bytes(state.params, shardings.params),
        "moments": _shard_bytes(state.optimizer, shardings.optimizer),
        **{kind: size for kind, size in optional.items() if size},
    }


def traced_memory(engine: Engine, step: core.ClosedJaxpr, compute: str) -> dict[str, int]:
    """What any model needs beside the state. `activations` is the batch, and all the peak that the others leave."""
    partition, layout, size = engine.task.partition, engine.layout, jnp.dtype(compute).itemsize
    weights, gradients = device_sizes(partition).copies_and_sums(layout, size, sum_bytes(layout))
    batch = _shard_bytes(engine.abstract_batch(), engine.shardings(partition.batch_spec))
    activations = batch + max(peak_temporaries(step) - weights - gradients, 0)
    return {"weights": weights, "gradients": gradients, "activations": activations}


def _shard_bytes(arrays: object, shardings: Shardings) -> int:
    def shard(array: jax.ShapeDtypeStruct, sharding: NamedSharding) -> int:
        return math.prod(sharding.shard_shape(array.shape)) * array.dtype.itemsize if array.shape else 0

    return sum(jax.tree.leaves(jax.tree.map(shard, arrays, jax.tree.broadcast(shardings, arrays))))
