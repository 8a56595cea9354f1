"""Causal self-attention, with heads split over `tensor`."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxhp.config.architecture import Architecture
from jaxhp.model import noise
from jaxhp.model.blockwise import attend_whole
from jaxhp.model.context import Context, Site
from jaxhp.model.kernels import attend, heads_first
from jaxhp.model.layers import Dense, widest
from jaxhp.parallel import collectives as c


class Attention(nnx.Module):
    def __init__(self, shape: Architecture, out_std: float) -> None:
        bias, shared = shape.family == "gpt2", shape.kv_heads * shape.head_width
        self.query = Dense(bias, width=shape.width, heads=shape.width)
        self.key = Dense(bias, width=shape.width, heads=shared)
        self.value = Dense(bias, width=shape.width, heads=shared)
        self.out = Dense(bias, out_std, heads=shape.width, width=shape.width)
        self.head_width, self.dropout = shape.head_width, shape.attention_dropout
        self.rope_theta = shape.rope_theta if shape.family == "llama" else None

    def __call__(self, x: Array, context: Context) -> Array:
        projections = (self.query, self.key, self.value)
        x = context.stream.enter(x.astype(widest(*projections)))  # [batch, position, width]
        batch, length, _ = x.shape
        q, k, v = (  # [batch, position, head, channel]; k and v may have fewer heads
            context.watch("attn", layer(x)).astype(x.dtype).reshape(batch, length, -1, self.head_width)
            for layer in projections
        )
        positions = context.start + jnp.arange(length)
        if self.rope_theta:
            q, k = _rotate(q, positions, self.rope_theta), _rotate(k, positions, self.rope_theta)
        if context.cache:
            y = _attend_to_cache(q, k, v, context)
        else:
            y = attend(context.attention, q, k, v, self._dropout_keys(context, q.shape[2], positions), self.dropout)
        return context.watch("attn", self.out(y.reshape(batch, length, -1), context.stream.leave))

    def _dropout_keys(self, context: Context, local_heads: int, positions: Array) -> Array | None:
        """One for each row of scores: `[batch, head, position]`."""
        if context.keys is None or not self.dropout:
            return None
        heads = c.index("tensor") * local_heads + jnp.arange(local_heads)
        return noise.fold(context.keys[:, None, None], int(Site.ATTENTION), heads[:, None], positions)


def _attend_to_cache(q: Array, k: Array, v: Array, context: Context) -> Array:
    """For generation: adds these keys and values to the cache, and attends to all of it."""
    assert context.cache
    keys, values = context.cache = (
        lax.dynamic_update_slice_in_dim(context.cache[0], k, context.start, 1),
        lax.dynamic_update_slice_in_dim(context.cache[1], v, context.start, 1),
    )
    return attend_whole(*heads_first(q, keys, values), None, 0, context.start).swapaxes(1, 2)


def _rotate(x: Array, positions: Array, theta: float) -> Array:
    """Rotary positions (Su et al., 2021). Channel i pairs with i + half, as in Hugging Face's Llama."""
    half = x.shape[-1] // 2
    rates = (theta ** -(np.arange(half) / half)).astype(np.float32)
    angles = (positions.astype(jnp.float32)[:, None] * rates[None])[None, :, None]  # [1, position, 1, half]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x.astype(jnp.float32), 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)
