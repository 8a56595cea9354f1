"""Causal attention in tiles (Dao et al., 2022, "FlashAttention"), in plain JAX: memory is linear in the context.

Arrays are `[batch, head, position, channel]`, and dropout's `keys` are `[batch, head, position]`.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxhp.model import noise
from jaxhp.parallel.weights import matmul, product

TILE = 256


def attend_whole(q: Array, k: Array, v: Array, keys: Array | None, rate: float, start: Array | int = 0) -> Array:
    """Without tiles, for one tile's worth of queries. The first is at position `start` among the keys."""
    scores = matmul("bhqc,bhkc->bhqk", q, k, jnp.float32)
    shares = _softmax(scores * q.shape[-1] ** -0.5 + _future(start, q.shape[2], k.shape[2]))
    shares = shares if keys is None else noise.dropout(shares, rate, keys)
    return matmul("bhqk,bhkc->bhqc", shares.astype(v.dtype), v, v.dtype)


def attend(q: Array, k: Array, v: Array, keys: Array | None, rate: float) -> Array:
    length = q.shape[2]
    if length <= TILE // 2:
        return attend_whole(q, k, v, keys, rate)
    if length <= TILE:
        return _attend_halves(q, k, v, keys, rate)

    def tiled(x: Array) -> Array:
        """`[tile, batch, head, position, ...]`. Padding lies in every real query's future."""
        x = jnp.pad(x, [(0, -length % TILE * (dim == 2)) for dim in range(x.ndim)])
        return jnp.moveaxis(x.reshape(*x.shape[:2], -1, TILE, *x.shape[3:]), 2, 0)

    y = _attend_tiles(rate, *jax.tree.map(tiled, (q, k, v, keys)))
    return jnp.moveaxis(y, 0, 2).reshape(*q.shape[:2], -1, q.shape[3])[:, :, :length]


def _attend_halves(q: Array, k: Array, v: Array, keys: Array | None, rate: float) -> Array:
    """The first half of the queries never sees the second half of the keys, which saves a quarter of the work."""
    half = q.shape[2] // 2
    early_keys, late_keys = (None, None) if keys is None else (keys[:, :, :half], keys[:, :, half:])
    early = attend_whole(q[:, :, :half], k[:, :, :half], v[:, :, :half], early_keys, rate)
    late = attend_whole(q[:, :, half:], k, v, late_keys, rate, start=half)
    return jnp.concatenate([early, late], 2)


@jax.custom_vjp
def _softmax(scores: Array) -> Array:
    """Its backward pass needs only its result."""
    return jax.nn.softmax(scores)


_softmax.defvjp(
    lambda scores: (shares := _softmax(scores), shares),
    lambda shares, d: (shares * (d - (d * shares).sum(-1, keepdims=True)),),
)


def _future(start: Array | int, queries: int, keys: int) -> Array:
    return jnp.where(jnp.arange(keys)[None] > start + jnp.arange(queries)[:, None], -jnp.inf, 0)[None, None]


def _pairs(tiles: int) -> np.ndarray:
    """The query tile and key tile of each pair that is not all future."""
    return np.array(np.tril_indices(tiles), np.int32).T


def _scores(q: Array, k: Array, i: Array, j: Array) -> Array:
    scores = product("bhqc,bhkc->bhqk", q[i], k[j], jnp.float32) * q.shape[-1] ** -0.5
    return scores + _future((i - j) * TILE, TILE, TILE)


def _drop(x: Array, rate: float, keys: Array | None, i: Array, j: Array) -> Array:
    return x if keys is None else noise.dropout(x, rate, keys[i], first_column=j * TILE)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_tiles(rate: float, q: Array, k: Array, v: Array, keys: Array | None) -> Array:
    return _forward(rate, q, k, v, keys)[0]


def _forward(rate: float, q: Array, k: Array, v: Array, keys: Array | None) -> tuple[Array, Any]:
    def visit(carry: Any, pair: Any) -> Any:
        """A running softmax: when a row's largest score rises, what it has summed so far shrinks to match."""
        i, j = pair
        top, total, y = (x[i] for x in carry)
        scores = _scores(q, k, i, j)
        new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
        shares, shrink = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        y = y * shrink + product("bhqk,bhkc->bhqc", _drop(shares, rate, keys, i, j).astype(v.dtype), v[j], jnp.float32)
        row = new_top, total * shrink + shares.sum(-1, keepdims=True), y
        return tuple(x.at[i].set(new) for x, new in zip(carry, row, strict=True)), None

    y = jnp.zeros_like(q, jnp.float32)
    (top, total, y), _ = lax.scan(visit, (y[..., :1] - jnp.inf, y[..., :1], y), _pairs(len(q)))
    y = (y / total).astype(q.dtype)
    return y, (q, k, v, keys, y, (top + jnp.log(total))[..., 0])


def _backward(rate: float, saved: Any, dy: Array) -> Any:
    q, k, v, keys, y, log_total = saved
    common = (dy.astype(jnp.float32) * y.astype(jnp.float32)).sum(-1)

    def visit(carry: Any, pair: Any) -> Any:
        (dq, dk, dv), (i, j) = carry, pair
        shares = jnp.exp(_scores(q, k, i, j) - log_total[i][..., None])
        d_shares = _drop(product("bhqc,bhkc->bhqk", dy[i], v[j], jnp.float32), rate, keys, i, j)
        d_scores = (shares * (d_shares - common[i][..., None]) * q.shape[-1] ** -0.5).astype(q.dtype)
        dropped = _drop(shares, rate, keys, i, j).astype(v.dtype)
        return (
            dq.at[i].set(dq[i] + product("bhqk,bhkc->bhqc", d_scores, k[j], jnp.float32)),
            dk.at[j].set(dk[j] + product("bhqk,bhqc->bhkc", d_scores, q[i], jnp.float32)),
            dv.at[j].set(dv[j] + product("bhqk,bhqc->bhkc", dropped, dy[i], jnp.float32)),
        ), None

    sums, _ = lax.scan(visit, (jnp.zeros_like(q, jnp.float32),) * 3, _pairs(len(q)))
    return *(x.astype(q.dtype) for x in sums), None


_attend_tiles.defvjp(_forward, _backward)
