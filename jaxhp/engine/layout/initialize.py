"""Initial weights. Each value is a hash of its name and index, so a device makes its own shard and no more."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxhp.core.parameters import Declared
from jaxhp.core.quantisation import pack
from jaxhp.core.spmd import noise
from jaxhp.engine.layout.partition import Stored


def draw(leaf: Stored, seed: Array, stages: int) -> Array:
    """Normal values with the declared mean and deviation, and zeros for padding. Call it under a sharded `jit`.

    Each of the pipeline's `stages` draws and packs its quantised matrices one at a time.
    """
    rows = _rows(leaf.names, seed)
    if not leaf.packing:
        return _normal(leaf.declared, leaf.row_shape, *rows).reshape(leaf.shape)

    def packed(turn: tuple[Array, Array]) -> Array:
        return pack(_normal(leaf.declared, leaf.declared.shape, *turn), leaf.packing, (stages, *leaf.row_shape))

    return lax.map(packed, jax.tree.map(lambda one: one.reshape(stages, -1).T, rows)).swapaxes(0, 1).reshape(leaf.shape)


def draw_one(declared: Declared, name: str, seed: Array) -> Array:
    return _normal(declared, declared.shape, *_rows([name], seed))[0]


def _rows(names: Sequence[str | None], seed: ArrayLike) -> tuple[Array, Array]:
    """Each one's seed, and whether it is a parameter."""
    seeds = noise.fold(seed, np.array([noise.seed_of(name or "") for name in names], np.uint32))
    return seeds, jnp.asarray([name is not None for name in names])


def _normal(declared: Declared, padded: tuple[int, ...], seeds: Array, real: Array) -> Array:
    """`[row, *padded]`."""
    shape = (len(seeds), *padded)
    bits, real = (one.reshape(-1, *[1] * len(padded)) for one in (seeds, real))
    for dim, length in enumerate(declared.shape, 1):
        index = lax.broadcasted_iota(jnp.int32, [n if d == dim else 1 for d, n in enumerate(shape)], dim)
        bits, real = noise.fold(bits, index), real & (index < length)
    values = declared.mean + declared.std * noise.normal(bits) if declared.std else declared.mean
    return jnp.where(real, values, 0).astype(jnp.float32)
