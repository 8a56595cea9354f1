"""Randomness as a hash of logical position, so that no layout can change it."""

import zlib

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike


def mix(bits: Array) -> Array:
    """MurmurHash3's finalizer: a bijection of uint32 in which each bit in flips about half the bits out."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def fold(key: ArrayLike, *coordinates: ArrayLike) -> Array:
    """Folds integer coordinates into a uint32 key, one after another, with broadcasting."""
    bits = jnp.asarray(key).astype(jnp.uint32)
    for coordinate in coordinates:
        step = (jnp.asarray(coordinate).astype(jnp.uint32) + np.uint32(1)) * np.uint32(0x9E3779B1)
        bits = mix(lax.bitwise_xor(*jnp.broadcast_arrays(bits, step)))
    return bits


def seed_of(name: str) -> np.uint32:
    return np.uint32(zlib.crc32(name.encode()))


def dropout(x: Array, rate: float, seeds: Array, first_column: Array | int = 0) -> Array:
    """`seeds` has the shape of `x` without its last dimension: one seed a row, hashed with each column."""
    kept = fold(seeds[..., None], first_column + jnp.arange(x.shape[-1])) >= np.uint32(rate * 2**32)
    return jnp.where(kept, x * (1 / (1 - rate)), 0)


def normal(bits: Array) -> Array:
    """Standard normal float32 values from uniform uint32 bits."""
    uniform = ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-22 - 1  # in (-1, 1), exactly
    return lax.erf_inv(uniform) * 2**0.5


def rounded_at_random(x: Array, dtype: DTypeLike, seed: ArrayLike) -> Array:
    """`x.astype(dtype)`, but each value goes to either neighbour with the odds that leave its mean unchanged.

    Rounding to the nearest undoes any change of under half a step from a value that `dtype` held, which is most of
    what a fine-tune learns. A value that `dtype` holds keeps its bits.
    """
    if x.dtype == dtype or jnp.dtype(dtype).itemsize > 2:
        return x.astype(dtype)
    x = x.astype(jnp.float32)
    nearest = lax.optimization_barrier(x.astype(dtype))  # or XLA may skip the rounding
    near, bits = nearest.astype(jnp.float32), lax.bitcast_convert_type(nearest, jnp.uint16)
    other = lax.bitcast_convert_type(jnp.where(jnp.abs(x) > jnp.abs(near), bits + 1, bits - 1), dtype)
    indices = (lax.broadcasted_iota(jnp.uint32, x.shape, dim) for dim in range(x.ndim))
    uniform = (fold(seed, *indices) >> 8).astype(jnp.float32) * 2.0**-24
    return jnp.where(uniform * jnp.abs(other.astype(jnp.float32) - near) < jnp.abs(x - near), other, nearest)
