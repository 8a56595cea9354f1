"""A checksum of the training state that does not depend on its layout."""

from collections import defaultdict

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhp.core.precision.pytrees import PyTree
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd import noise
from jaxhp.core.spmd.opaque import apart


def checksum(shards: PyTree) -> Array:
    """The sum modulo 2^32 of the values' hashes. Call it inside `shard_map`.

    Any one changed value changes it, also in only one replica's copy. Two values that swap places do not,
    and padding's zeros add nothing.
    """
    # Arrays of one shape are added up first, as each reduction takes several kernels.
    hashes: defaultdict[tuple[str, ...], dict[tuple[int, ...], Array]] = defaultdict(dict)
    for leaf in jax.tree.leaves(apart(shards)):  # the stored values, and not a second computation of them
        by_shape, hashed = hashes[tuple(sorted(c.varying_axes(leaf)))], noise.mix(_bits(leaf))
        by_shape[hashed.shape] = by_shape.get(hashed.shape, 0) + hashed
    # Each device comes to a total from its own copies.
    totals = jnp.uint32(0)
    for axes, by_shape in hashes.items():
        totals += c.psum(sum((array.sum() for array in by_shape.values()), jnp.uint32(0)), axes)
    largest, smallest = c.pmax(totals, c.EVERY), ~c.pmax(~totals, c.EVERY)
    return jnp.where(largest == smallest, largest, noise.fold(largest, smallest))


def _bits(array: Array) -> Array:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(array)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return lax.bitcast_convert_type(array.astype(jnp.float32), jnp.uint32)
    return array.astype(jnp.uint32)
