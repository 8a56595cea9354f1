"""Initial weights. Each value is a hash of its name and index, so a device makes its own shard and no more."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxhp.core.spmd import noise
from jaxhp.engine.layout.partition import Stored


def draw(leaf: Stored, seed: Array) -> Array:
    """Normal values with the declared mean and deviation, and zeros for padding. Call it under a sharded `jit`."""
    declared = leaf.declared
    shape = leaf.shape if leaf.stacked else (1, *leaf.shape)
    by_row = (-1, *[1] * len(declared.shape))
    real = jnp.asarray([name is not None for name in leaf.names]).reshape(by_row)
    names = np.array([noise.seed_of(name or "") for name in leaf.names], np.uint32)
    bits = noise.fold(seed, names.reshape(by_row))
    for dim, length in enumerate(declared.shape, 1):
        index = lax.broadcasted_iota(jnp.int32, [n if d == dim else 1 for d, n in enumerate(shape)], dim)
        bits, real = noise.fold(bits, index), real & (index < length)
    values = declared.mean + declared.std * noise.normal(bits) if declared.std else declared.mean
    return jnp.where(real, values, 0).astype(jnp.float32).reshape(leaf.shape)
