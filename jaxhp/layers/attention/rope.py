"""Rotary positions (Su et al., 2021)."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhp.core.outline import Rope


def rotate(x: Array, positions: Array, rope: Rope) -> Array:
    """Turns `x`, `[batch, position, head, channel]`, by its `positions`, `[batch or 1, position]`.

    Channel i pairs with i + half, as in Hugging Face's Llama.
    """
    rates = _rates(rope, x.shape[-1] // 2).astype(np.float32)
    angles = positions.astype(jnp.float32)[:, :, None, None] * rates[None, None, None]  # [batch, position, 1, half]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x.astype(jnp.float32), 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def _rates(rope: Rope, pairs: int) -> np.ndarray:
    """Radians a position, for each pair of channels."""
    rates, scaling = rope.theta ** -(np.arange(pairs) / pairs), rope.scaling
    if scaling is None:
        return rates
    slowed = rates / scaling.factor
    if scaling.kind == "linear":
        return slowed
    # Llama 3 slows the pairs that turn seldom in its original context, keeps the fast ones, and blends those between.
    turns = rates * scaling.original_context / (2 * np.pi)
    kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
    return kept * rates + (1 - kept) * slowed
