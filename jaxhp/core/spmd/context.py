"""Context parallelism (Jacobs et al., 2023, "DeepSpeed Ulysses").

Each `context` device holds one run of every sequence's positions. For attention the devices trade: each gets all the
positions of some heads. So every kernel, mask and dropout works as it does on one device.
"""

import math

import jax.numpy as jnp
from jax import Array

from jaxhp.core.spmd import collectives as c


def own_positions(x: Array) -> Array:
    """This device's part of `x`, which is `[batch, position, ...]` for whole sequences."""
    return c.own_part(x, "context", 1)


def all_positions(x: Array) -> Array:
    """The inverse of `own_positions`."""
    return c.gather(x, "context", 1)


def to_heads(x: Array) -> Array:
    """From `[batch, own position, head, channel]` to `[batch, position, own head, channel]`.

    Where the devices do not divide the key heads, each is repeated, so that it reaches every device with its queries.
    """
    copies = c.size("context") // math.gcd(x.shape[2], c.size("context"))
    return c.all_to_all(jnp.repeat(x, copies, 2) if copies > 1 else x, "context", 2, 1)


def to_positions(y: Array) -> Array:
    """The inverse of `to_heads`."""
    return c.all_to_all(y, "context", 1, 2)


def sum_before(counts: Array) -> Array | int:
    """The sum of `counts` over the devices that hold earlier positions."""
    if not c.active("context"):
        return 0
    everyones = c.gather(counts[None], "context", 0)  # [device, ...]
    return c.own_part(everyones.cumsum(0), "context", 0)[0] - counts
