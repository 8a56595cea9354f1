"""Rotary positions (Su et al., 2021)."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhp.core.outline import Rope, RopeScaling


def rotate(x: Array, positions: Array, rope: Rope) -> Array:
    """Turns `x`, `[batch, position, head, channel]`, by its `positions`, `[batch or 1, position]`.

    Among the channels that turn, i pairs with i + half, as in Hugging Face's Llama.
    """
    turning = int(rope.share * x.shape[-1]) // 2
    pairs = x.shape[-1] // 2 if rope.proportional else turning
    rates = np.where(np.arange(pairs) < turning, _rates(rope, pairs), 0).astype(np.float32)
    angles = positions.astype(jnp.float32)[:, :, None, None] * rates[None, None, None]  # [batch, position, 1, half]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    if rope.scaling and rope.scaling.attention_factor != 1:
        cos, sin = cos * rope.scaling.attention_factor, sin * rope.scaling.attention_factor
    a, b, *still = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs][: 1 + (2 * pairs < x.shape[-1])], -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, *still], -1).astype(x.dtype)


def grown(q: Array, positions: Array, rope: Rope) -> Array:
    """Ministral's queries grow with the context, so that attention stays as sharp over more keys."""
    if not rope.scaling or not rope.scaling.query_growth:
        return q
    contexts = (positions // rope.scaling.original_context).astype(jnp.float32)[:, :, None, None]
    return q.astype(jnp.float32) * (1 + rope.scaling.query_growth * jnp.log1p(contexts))


def _rates(rope: Rope, pairs: int) -> np.ndarray:
    """Radians a position, for each pair of channels."""
    rates, scaling = rope.theta ** -(np.arange(pairs) / pairs), rope.scaling
    if scaling is None:
        return rates
    slowed = rates / scaling.factor
    if scaling.kind == "linear":
        return slowed
    # The others slow the pairs that turn seldom in the original context, keep the fast ones, and blend those between.
    if scaling.kind == "yarn":
        kept = _kept_by_yarn(rope.theta, scaling, pairs)
    else:
        turns = rates * scaling.original_context / (2 * np.pi)
        kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
    return kept * rates + (1 - kept) * slowed


def _kept_by_yarn(theta: float, scaling: RopeScaling, pairs: int) -> np.ndarray:
    """It blends by the pair's number (Peng et al., 2023), within the bounds that transformers sets."""
    turns = scaling.beta_fast, scaling.beta_slow
    fast, slow = (pairs * math.log(scaling.original_context / (2 * math.pi * count), theta) for count in turns)
    if scaling.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    return 1 - np.clip((np.arange(pairs) - fast) / (slow - fast or 1e-3), 0, 1)
