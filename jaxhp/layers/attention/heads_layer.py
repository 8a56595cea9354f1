"""What every kind of self-attention does once it has queries, keys and values.

The heads are split over `tensor` and `context`.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxhp.base.errors import InputError
from jaxhp.core.call import Call
from jaxhp.core.outline import Rope
from jaxhp.core.parameters import Layer, declare
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd import noise
from jaxhp.core.spmd.context import own_positions, to_heads, to_positions
from jaxhp.core.spmd.tensor import require_divisible
from jaxhp.core.weights import product, read
from jaxhp.layers.attention.attend import attend, heads_first
from jaxhp.layers.attention.blockwise import STRIP, softmax_beside
from jaxhp.layers.attention.heads import Attend, head_numbers, on_each_head
from jaxhp.layers.attention.kernels import AttentionShape
from jaxhp.layers.attention.mask import Mask
from jaxhp.layers.dense import Dense, residual_of
from jaxhp.layers.mlp import Map


class Projected(NamedTuple):
    """Arrays are `[sequence, position, head, channel]`. Keys and values may have fewer heads."""

    q: Array
    k: Array
    v: Array
    finish: Map  # what becomes of the heads' results before the last projection


class HeadsLayer(Layer):
    """All of attention but its projections."""

    implementation = "blockwise"  # the kernel, which a run chooses
    fp32_params: tuple[str, ...] = ()
    out: Dense

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_width: int,
        causal: bool,
        rope: float | Rope | None,
        window: int | None,
        score_width: float | None,
        dropout_rate: float,
        rngs: nnx.Rngs | None,
        attend: Attend | None = None,
        sinks: bool = False,
    ) -> None:
        self.heads, self.kv_heads, self.head_width = heads, kv_heads, head_width
        self.query_scale = (head_width / (score_width or head_width)) ** 0.5  # every kernel divides by the width's root
        self.rope = nnx.static(rope if isinstance(rope, Rope | None) else Rope(float(rope), None))
        self.causal, self.window, self.dropout_rate = causal, window, dropout_rate
        self.own_attend, self.runs_user_code = attend, attend is not None
        self.sinks = declare(0.0, 0.0, rngs, heads=heads) if sinks else None
        self.fp32_params = ("sinks",) if sinks else ()
        self.rngs = rngs.dropout.fork() if rngs and dropout_rate else None
        self.deterministic = False

    def __call__(
        self, x: Array, call: Call | Array | None = None, mask: Array | None = None, *, keys_values: Array | None = None
    ) -> Array:
        """From `[position, width]` to the same, with any batch dimensions in front.

        In a `Model`, pass the `call`, which holds the mask. Elsewhere the second argument is the `mask`, if any.
        That is boolean and broadcasts to `[..., position, position]`. It is true where the row's position may attend to
        the column's. `keys_values`, from a layer's method of that name, take the place of this one's own.
        """
        call, mask = (call, mask) if isinstance(call, Call | None) else (None, call)
        if mask is not None and (self.own_attend or call):
            raise InputError("an Attention with its own `attend`, or in a jaxhp.Model, takes no mask.")
        require_divisible("an Attention's number of heads", self.heads)
        require_divisible("an Attention's kv_heads", self.kv_heads)
        residual, watch = residual_of(call, self.out), (call or Call()).watcher(self)
        x = residual.enter(self._entered(x))
        given = None if keys_values is None else c.own_part(residual.enter(keys_values), "tensor", 2)
        q, k, v, finish = self._project(x.reshape(-1, *x.shape[-2:]), positions_of(x, call), watch, given)
        y = self._on_mesh(q, k, v, call) if call else self._on_whole_sequences(q, k, v, _checked_mask(mask, x.shape))
        return watch(self.out(finish(y).reshape(*x.shape[:-1], -1), residual.leave))

    def shape(self, length: int, separate_documents: bool) -> AttentionShape:
        sizes, window = (self.heads, self.kv_heads, self.head_width), min(self.window or length, length)
        return AttentionShape(*sizes, length, (window,), self.dropout_rate, separate_documents, self.sinks is not None)

    def _entered(self, x: Array) -> Array:
        """In the dtype that its projections share."""
        raise NotImplementedError

    def _project(self, x: Array, positions: Array, watch: Map, given: Array | None) -> Projected:
        raise NotImplementedError

    def _scaled(self, q: Array) -> Array:
        return q if self.query_scale == 1 else q.astype(jnp.float32) * self.query_scale

    def _own_sinks(self) -> Array | None:
        """Of the heads that this device attends with."""
        return None if self.sinks is None else c.own_part(read(self.weight(self.sinks)), "context", 0)

    def _on_mesh(self, q: Array, k: Array, v: Array, call: Call) -> Array:
        """They hold this `context` device's positions."""
        if not (self.causal or self.own_attend):
            raise InputError("in a jaxhp.Model an Attention would see the token to predict. Give it causal=True.")
        require_divisible("the number of heads on each tensor device", self.heads // c.size("tensor"), "context")
        q, k, v = map(to_heads, (q, k, v))
        places, site, sinks = jnp.arange(q.shape[1]), call.next_site(), self._own_sinks()
        mask, heads = Mask(call.documents, self.window), head_numbers(q.shape[2], ("tensor", "context"))
        if self.own_attend:
            y = call.on_whole_sequences(partial(_attend_own, self.own_attend, heads, mask), q, k, v)
        elif call.capacity:
            y = _attend_to_cache(q, k, v, self.window, sinks, call)
        else:
            seeds = None  # one for each row of scores: [example, head, position]
            if call.training and call.seeds is not None and self.dropout_rate:
                seeds = noise.fold(call.seeds[:, None, None], site, heads[:, None], places)
            y = attend(self.implementation, q, k, v, mask, seeds, self.dropout_rate, call.deterministic, sinks)
        return to_positions(y)

    def _on_whole_sequences(self, q: Array, k: Array, v: Array, mask: Array | None) -> Array:
        length, band, sinks = q.shape[1], Mask(None, self.window), self._own_sinks()
        first_keys, heads = band.within(length).first_keys(jnp.arange(length)), head_numbers(q.shape[2], "tensor")
        drops = bool(self.dropout_rate) and not self.deterministic
        if self.own_attend:
            return on_each_head(self.own_attend, q, k, v, heads, first_keys)
        if drops and not self.rngs:
            raise InputError("outside a jaxhp.Model, an Attention with a dropout_rate needs rngs.")
        if self.causal and mask is None and not drops and length > STRIP:
            return attend("blockwise", q, k, v, band, None, 0, sinks=sinks)

        allowed = (jnp.tri(length, dtype=bool) if self.causal else jnp.ones((length, length), bool))[None]
        if first_keys is not None:
            allowed &= first_keys[:, :, None] <= jnp.arange(length)[None, None]
        if mask is not None:
            allowed &= mask.reshape(-1, length, length)
        k, v = (jnp.repeat(one, self.heads // self.kv_heads, 2) for one in (k, v))
        scores = jnp.einsum("bqhc,bkhc->hbqk", q * self.head_width**-0.5, k).astype(jnp.float32)
        scores = jnp.where(allowed[None], scores, jnp.finfo(jnp.float32).min)
        probabilities = softmax_beside(scores, None if sinks is None else sinks[:, None, None])
        if drops and self.rngs:
            key, keep = self.rngs(), 1 - self.dropout_rate
            kept = jax.vmap(lambda head: jax.random.bernoulli(jax.random.fold_in(key, head), keep, scores.shape[1:]))
            probabilities = jnp.where(kept(heads), probabilities / keep, 0)
        return jnp.einsum("hbqk,bkhc->bqhc", probabilities.astype(v.dtype), v)


def positions_of(x: Array, call: Call | None) -> Array:
    """Those of `x`, which has entered the layer, in their documents."""
    places = jnp.arange(x.shape[-2] * (c.size("context") if call else 1))[None]
    return own_positions(call.start + places if call.documents is None else call.documents) if call else places


def _attend_own(attend: Attend, heads: Array, mask: Mask, q: Array, k: Array, v: Array) -> Array:
    return on_each_head(attend, q, k, v, heads, mask.within(q.shape[1]).first_keys(jnp.arange(q.shape[1])))


def _attend_to_cache(q: Array, k: Array, v: Array, window: int | None, sinks: Array | None, call: Call) -> Array:
    """For generation: adds these keys and values to those that the layer remembers, and attends to them all.

    The cache is read once, as it lies: a group's heads are rows of one product, and the keys are held transposed.
    """
    q, k, v = heads_first(q, k, v)
    keys, values, group = call.remember(k.mT, 3), call.remember(v, 2), q.shape[1] // k.shape[1]
    rows = q.reshape(*k.shape[:2], -1, q.shape[-1]).astype(keys.dtype)
    scores = product("bhqc,bhck->bhqk", rows, keys, jnp.float32) * q.shape[-1] ** -0.5
    back = jnp.tile(call.positions, (1, group))[:, None, :, None] - jnp.arange(call.capacity)[None, None, None]
    is_seen = (back >= 0) & (back < window) if window else back >= 0
    by_row = None if sinks is None else jnp.repeat(sinks, q.shape[2]).reshape(1, *rows.shape[1:3])
    probabilities = softmax_beside(jnp.where(is_seen, scores, jnp.finfo(jnp.float32).min), by_row).astype(values.dtype)
    # For one query and a half-precision result, XLA's GPU compiler would round each term of the sum.
    y = product("bhqk,bhkc->bhqc", probabilities, values, jnp.float32)
    return y.astype(v.dtype).reshape(q.shape).swapaxes(1, 2)


def _checked_mask(mask: Array | None, of_input: tuple[int, ...]) -> Array | None:
    """Broadcast to `[..., position, position]`."""
    if mask is None:
        return None
    mask, shape = jnp.asarray(mask), (*of_input[:-1], of_input[-2])
    if jnp.issubdtype(mask.dtype, jnp.floating):  # a mask to add to the scores would mean the opposite
        raise InputError(f"an Attention's mask is {mask.dtype}, but must be boolean: true where a position may attend.")
    if mask.ndim == len(shape) + 1 and mask.shape[-3] == 1:  # Flax's masks have a dimension for the heads
        mask = mask.squeeze(-3)
    try:
        return jnp.broadcast_to(mask.astype(bool), shape)
    except ValueError:
        raise InputError(f"an Attention's mask has the shape {mask.shape}, but must broadcast to {shape}.") from None
