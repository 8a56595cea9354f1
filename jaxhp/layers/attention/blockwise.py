"""Causal attention in plain JAX, one strip of queries at a time, so that memory is linear in the context.

A strip sees all its keys at once, and the backward pass computes its scores again (Rabe and Staats, 2021). Square tiles
would need a running softmax, whose rescaling costs more passes through memory than the scores themselves.

Arrays are `[batch, head, position, channel]`. Keys and values may have fewer heads, each shared by a group of queries.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxhp.base.arithmetic import round_up
from jaxhp.core.spmd import noise
from jaxhp.core.spmd.opaque import apart, barrier
from jaxhp.core.weights import matmul, product
from jaxhp.layers.attention.mask import Mask

STRIP = 256  # queries
# The strips of a band have one number of keys, and so one loop. More bands compute less of the future, but each is
# compiled on its own.
MOST_BANDS = 16


class Rows(NamedTuple):
    """What each row of scores needs besides its query. Position is the last dimension of each."""

    first_keys: Array | None  # [batch or 1, position], as in `Mask`
    seeds: Array | None  # of dropout: [batch, head, position]
    sinks: Array | None = None  # likewise: one more logit, which has no value


def softmax_beside(scores: Array, sinks: Array | None, softmax: Callable[[Array], Array] = jax.nn.softmax) -> Array:
    """The scores' share of a softmax over them and their row's sink. `sinks` broadcast to the rows."""
    if sinks is None:
        return softmax(scores)
    return softmax(jnp.concatenate([scores, jnp.broadcast_to(sinks[..., None], (*scores.shape[:-1], 1))], -1))[..., :-1]


def attend_whole(q: Array, k: Array, v: Array, rows: Rows, rate: float, start: Array | int = 0) -> Array:
    """For a strip's worth of queries, with plain autodiff. The first is at position `start` among the keys."""

    def by_group(formula: str, x: Array, shared: Array, dtype: DTypeLike) -> Array:
        """A group's heads are rows of one product."""
        rows = x.reshape(*shared.shape[:2], -1, x.shape[-1])
        return matmul(formula, rows, shared, dtype).reshape(*x.shape[:3], -1)

    scores = by_group("bhqc,bhkc->bhqk", q, k, jnp.float32)
    hidden = _hidden(start + jnp.arange(q.shape[2]), jnp.arange(k.shape[2]), rows.first_keys)
    probs = softmax_beside(scores * q.shape[-1] ** -0.5 + hidden, rows.sinks, _softmax)
    probs = probs if rows.seeds is None else noise.dropout(probs, rate, rows.seeds)
    return by_group("bhqk,bhkc->bhqc", probs.astype(v.dtype), v, v.dtype)


def attend(
    q: Array,
    k: Array,
    v: Array,
    mask: Mask,
    seeds: Array | None,
    rate: float,
    bands: int = MOST_BANDS,
    sinks: Array | None = None,
) -> Array:
    length = q.shape[2]
    by_row = None if sinks is None else jnp.zeros_like(q[..., 0], jnp.float32) + sinks[None, :, None]
    rows = Rows(mask.first_keys(jnp.arange(length)), seeds, by_row)
    if length <= STRIP // 2:
        return attend_whole(q, k, v, rows, rate)
    if length <= STRIP:
        return _attend_halves(q, k, v, rows, rate)

    def padded(x: Array, along: int) -> Array:
        """Padding lies in every real query's future."""
        return jnp.pad(x, [(0, -length % STRIP if dim == along else 0) for dim in range(x.ndim)])

    rows = jax.tree.map(lambda x: padded(x, x.ndim - 1), rows)
    return _attend_strips(rate, _Cut(mask.window, bands), padded(q, 2), padded(k, 2), padded(v, 2), rows)[:, :, :length]


def _attend_halves(q: Array, k: Array, v: Array, rows: Rows, rate: float) -> Array:
    """The first half of the queries never sees the second half of the keys, which saves a quarter of the work."""
    half = q.shape[2] // 2
    early_rows, late_rows = jax.tree.map(lambda x: x[..., :half], rows), jax.tree.map(lambda x: x[..., half:], rows)
    early = attend_whole(q[:, :, :half], k[:, :, :half], v[:, :, :half], early_rows, rate)
    late = attend_whole(q[:, :, half:], k, v, late_rows, rate, start=half)
    return jnp.concatenate([early, late], 2)


@jax.custom_vjp
def _softmax(scores: Array) -> Array:
    """Its backward pass needs only its result."""
    return jax.nn.softmax(scores)


_softmax.defvjp(
    lambda scores: (probs := _softmax(scores), probs),
    lambda probs, d: (probs * (d - (d * probs).sum(-1, keepdims=True)),),
)


def _hidden(queries: Array, keys: Array, first_keys: Array | None) -> Array:
    """To add to the scores: minus infinity where a query may not see a key. It is `[batch or 1, 1, query, key]`."""
    hidden = (keys[None] > queries[:, None])[None]
    if first_keys is not None:
        hidden |= keys[None, None] < first_keys[:, :, None]
    return jnp.where(hidden, -jnp.inf, 0)[:, None]


class _Strip(NamedTuple):
    """The queries from `start` on, and the `width` keys from `first` on. A group's heads are rows of one product."""

    start: Array | int
    first: Array | int
    width: int

    def queries(self, x: Array, key_heads: int) -> Array:
        """`[batch, key head, group x query, ...]` of an array that has a row for each query."""
        return lax.dynamic_slice_in_dim(x, self.start, STRIP, 2).reshape(len(x), key_heads, -1, *x.shape[3:])

    def with_queries(self, x: Array, part: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(x, part.reshape(*x.shape[:2], STRIP, *x.shape[3:]), self.start, 2)

    def keys(self, x: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, self.first, self.width, 2)

    def added_to_keys(self, x: Array, part: Array) -> Array:
        # Without the barrier cuBLAS would add to a copy of the slice.
        return lax.dynamic_update_slice_in_dim(x, self.keys(x) + apart(part), self.first, 2)

    def scores(self, q: Array, k: Array, rows: Rows) -> Array:
        """Of this strip's queries `q`: float32 `[batch, key head, group x query, key]`."""
        group, first_keys = q.shape[2] // STRIP, rows.first_keys
        if first_keys is not None:
            # Without the barrier the GPU compiler spends minutes on fusing this into the softmax.
            first_keys = apart(jnp.tile(lax.dynamic_slice_in_dim(first_keys, self.start, STRIP, 1), (1, group)))
        queries, keys = self.start + jnp.arange(group * STRIP) % STRIP, self.first + jnp.arange(self.width)
        scores = product("bhqc,bhkc->bhqk", q, self.keys(k), jnp.float32) * q.shape[-1] ** -0.5
        return scores + _hidden(queries, keys, first_keys)

    def dropped(self, x: Array, rate: float, rows: Rows) -> Array:
        return x if rows.seeds is None else noise.dropout(x, rate, self.queries(rows.seeds, x.shape[1]), self.first)


def _statistics(scores: Array, sinks: Array | None) -> tuple[Array, Array]:
    """Each row's largest score and its sum of `exp(scores - top)`, with which a CPU saves two passes through them.

    An accelerator has no use for them: it does a whole softmax in one pass, but only if nothing else reads its parts.
    """
    top = scores.max(-1, keepdims=True)
    if sinks is not None:  # which that softmax knows nothing of
        top = jnp.maximum(top, sinks)
        return top, jnp.exp(scores - top).sum(-1, keepdims=True) + jnp.exp(sinks - top)
    total = jnp.exp(scores - top).sum(-1, keepdims=True)
    return lax.platform_dependent(cpu=lambda: (top, total), default=lambda: (jnp.zeros_like(top),) * 2)


def _probabilities(scores: Array, top: Array, total: Array, rows: Rows, dtype: DTypeLike) -> Array:
    """The float32 softmax, rounded."""

    def by_parts() -> Array:
        return jnp.exp(scores - top) / total

    in_one_pass = partial(jax.nn.softmax, scores) if rows.sinks is None else by_parts
    softmax = lax.platform_dependent(cpu=by_parts, default=in_one_pass)
    # With the barrier, whatever uses them reads the rounded values, and not the float32 scores again.
    return apart(softmax.astype(dtype))


class _Cut(NamedTuple):
    """What decides each strip's keys."""

    window: int | None
    bands: int  # at most


def _over_strips(visit: Callable[[Any, _Strip], Any], carry: Any, length: int, cut: _Cut) -> Any:
    """Folds `visit` over the strips."""
    band = STRIP * math.ceil(length / STRIP / cut.bands)
    reach = round_up((cut.window or length) - 1, STRIP) + STRIP

    def width_of(start: int) -> int:
        return min(round_up(start + STRIP, band), reach, length)

    for width, alike in groupby(range(0, length, STRIP), width_of):
        first, *others = alike

        def turn(number: Array | int, carry: Any, first: int = first, width: int = width) -> Any:
            start = first + number * STRIP
            return visit(carry, _Strip(start, jnp.maximum(start + STRIP - width, 0), width))

        carry = lax.fori_loop(0, 1 + len(others), turn, carry) if others else turn(0, carry)
    return carry


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend_strips(rate: float, cut: _Cut, q: Array, k: Array, v: Array, rows: Rows) -> Array:
    return _forward(rate, cut, q, k, v, rows)[0]


def _forward(rate: float, cut: _Cut, q: Array, k: Array, v: Array, rows: Rows) -> tuple[Array, Any]:
    def visit(found: tuple[Array, ...], strip: _Strip) -> tuple[Array, ...]:
        own, found = barrier((strip.queries(q, k.shape[1]), found))  # one strip at a time, even with no loop
        scores = strip.scores(own, k, rows)
        top, total = _statistics(
            scores, None if rows.sinks is None else strip.queries(rows.sinks[..., None], k.shape[1])
        )
        probs = strip.dropped(_probabilities(scores, top, total, rows, q.dtype), rate, rows)
        y = product("bhqk,bhkc->bhqc", probs, strip.keys(v), v.dtype)
        return tuple(map(strip.with_queries, found, (y, top, total)))

    by_row = jnp.zeros_like(q, jnp.float32, (*q.shape[:3], 1))
    y, *softmax = _over_strips(visit, (jnp.zeros_like(q), by_row, by_row), q.shape[2], cut)
    return y, (q, k, v, rows, y, softmax)


def _backward(rate: float, cut: _Cut, saved: Any, dy: Array) -> Any:
    q, k, v, rows, y, softmax = saved
    common = (dy.astype(jnp.float32) * y.astype(jnp.float32)).sum(-1, keepdims=True)  # equals sum(probs * d_probs)

    def visit(sums: tuple[Array, Array, Array], strip: _Strip) -> tuple[Array, Array, Array]:
        (own, d_own), (dq, dk, dv) = barrier((tuple(strip.queries(x, k.shape[1]) for x in (q, dy)), sums))
        top, total = (strip.queries(x, k.shape[1]) for x in softmax)
        probs = _probabilities(strip.scores(own, k, rows), top, total, rows, q.dtype)
        d_probs = strip.dropped(product("bhqc,bhkc->bhqk", d_own, strip.keys(v), jnp.float32), rate, rows)
        d_scores = probs.astype(jnp.float32) * (d_probs - strip.queries(common, k.shape[1]))
        d_scores, dropped = (d_scores * q.shape[-1] ** -0.5).astype(q.dtype), strip.dropped(probs, rate, rows)
        return (
            strip.with_queries(dq, product("bhqk,bhkc->bhqc", d_scores, strip.keys(k), q.dtype)),
            strip.added_to_keys(dk, product("bhqk,bhqc->bhkc", d_scores, own, jnp.float32)),
            strip.added_to_keys(dv, product("bhqk,bhqc->bhkc", dropped, d_own, jnp.float32)),
        )

    zeros = jnp.zeros_like(q), jnp.zeros_like(k, jnp.float32), jnp.zeros_like(v, jnp.float32)
    top, total = softmax
    d_sinks = None if rows.sinks is None else -jnp.exp(rows.sinks - top[..., 0]) * (common / total)[..., 0]
    return *(x.astype(q.dtype) for x in _over_strips(visit, zeros, q.shape[2], cut)), Rows(None, None, d_sinks)


_attend_strips.defvjp(_forward, _backward)
