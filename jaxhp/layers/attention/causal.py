"""Causal self-attention, with heads split over `tensor` and `context`."""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxhp.core.call import LayerCall, Site
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd import noise
from jaxhp.core.spmd.context import own_positions, to_heads, to_positions
from jaxhp.layers.attention.attend import attend, heads_first
from jaxhp.layers.attention.blockwise import Rows, attend_whole
from jaxhp.layers.attention.heads import Attend, head_numbers, on_each_head
from jaxhp.layers.attention.mask import Mask
from jaxhp.layers.attention.rope import rotate
from jaxhp.layers.dense import Dense, widest
from jaxhp.layers.norms import HeadNorm
from jaxhp.models.architecture import Architecture


class Attention(nnx.Module):
    def __init__(self, arch: Architecture, layer: int, out_std: float, own_attend: Attend | None = None) -> None:
        traits, queries, keys = arch.traits, arch.heads * arch.head_width, arch.kv_heads * arch.head_width
        self.query = Dense(traits.qkv_bias, width=arch.width, heads=queries)
        self.key = Dense(traits.qkv_bias, width=arch.width, heads=keys)
        self.value = Dense(traits.qkv_bias, width=arch.width, heads=keys)
        self.out = Dense(traits.other_biases, out_std, heads=queries, width=arch.width)
        self.query_norm = HeadNorm(arch.head_width, arch.norm_eps, traits.norm_offset) if arch.qk_norm else None
        self.key_norm = HeadNorm(arch.head_width, arch.norm_eps, traits.norm_offset) if arch.qk_norm else None
        self.head_width, self.dropout = arch.head_width, arch.attention_dropout
        self.query_scale = (arch.head_width / arch.score_width) ** 0.5  # every kernel divides by the head width's root
        self.window, self.rope = arch.attention_of(layer)
        self.own_attend = own_attend

    def __call__(self, x: Array, call: LayerCall) -> Array:
        x = call.residual.enter(x.astype(widest(self.query, self.key, self.value)))  # [batch, position, width]
        batch, length, _ = x.shape
        places = call.start + jnp.arange(length * c.size("context"))  # in the sequence
        positions = own_positions(places[None] if call.positions is None else call.positions)
        q, k, v = map(to_heads, self._project(x, positions, call))
        mask = Mask(call.positions, self.window)
        if self.own_attend:
            y = on_each_head(self.own_attend, q, k, v, mask.within(len(places)).first_keys(places))
        elif call.cache:
            y = _attend_to_cache(q, k, v, mask.first_keys(places), call)
        else:
            seeds = self._dropout_seeds(call, q.shape[2], places)
            y = attend(call.attention, q, k, v, mask, seeds, self.dropout, call.deterministic)
        return call.watch("attn", self.out(to_positions(y).reshape(batch, length, -1), call.residual.leave))

    def _project(self, x: Array, positions: Array, call: LayerCall) -> tuple[Array, Array, Array]:
        """Queries, keys and values, as `[batch, position, head, channel]`. The last two may have fewer heads."""
        q, k, v = (
            call.watch("attn", layer(x)).astype(x.dtype).reshape(*x.shape[:2], -1, self.head_width)
            for layer in (self.query, self.key, self.value)
        )
        if self.query_norm and self.key_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        if self.query_scale != 1:
            q = q.astype(jnp.float32) * self.query_scale
        if self.rope:
            q, k = rotate(q, positions, self.rope), rotate(k, positions, self.rope)
        return q.astype(x.dtype), k.astype(x.dtype), v

    def _dropout_seeds(self, call: LayerCall, local_heads: int, places: Array) -> Array | None:
        """One for each row of scores: `[batch, head, position]`."""
        if call.seeds is None or not self.dropout:
            return None
        heads = head_numbers(local_heads)
        return noise.fold(call.seeds[:, None, None], int(Site.ATTENTION), heads[:, None], places)


def _attend_to_cache(q: Array, k: Array, v: Array, first_keys: Array | None, call: LayerCall) -> Array:
    """For generation: adds these keys and values to the cache, and attends to it."""
    assert call.cache
    keys, values = call.cache = (
        lax.dynamic_update_slice_in_dim(call.cache[0], k, call.start, 1),
        lax.dynamic_update_slice_in_dim(call.cache[1], v, call.start, 1),
    )
    return attend_whole(*heads_first(q, keys, values), Rows(first_keys, None), 0, call.start).swapaxes(1, 2)
