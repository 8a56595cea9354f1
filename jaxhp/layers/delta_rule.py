"""The gated delta rule (Yang et al., 2024), in chunks, so that its work is products and is linear in the length.

For each head it equals this loop over the positions, with a `[key channel, value channel]` state:

    state = 0 if starts[t] else exp(decay[t]) * state
    state += outer(k[t], strength[t] * (v[t] - k[t] @ state))
    y[t] = q[t] @ state

Within a chunk, each update depends linearly on the earlier ones, so all are found by inverting one triangular matrix.
Only the state passes from chunk to chunk.
"""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxhp.core.weights import matmul, product

CHUNK = 128  # positions
_STEPS = 256  # in 1. Sums of such steps are exact in float32


def delta_rule(
    q: Array, k: Array, v: Array, decay: Array, strength: Array, starts: Array, state: Array | None = None
) -> tuple[Array, Array]:
    """Returns `y`, shaped as `v`, and the last state. A position with no decay and no strength leaves the state alone.

    Args:
      q, k, v: `[batch, position, head, channel]`. Each head of `q` and `k` serves a group of those of `v`.
      decay, strength: float32 `[batch, position, head]`.
      starts: bool `[batch, position]`.
      state: float32 `[batch, key head, group, key channel, value channel]`. By default it is zeros.
    """
    (batch, length, key_heads, channels), dtype = q.shape, v.dtype
    size = min(CHUNK, length)

    def chunked(x: Array, *heads: int) -> Array:
        """`[chunk, batch, *heads, position, ...]`."""
        x = jnp.pad(x, [(0, -length % size if dim == 1 else 0) for dim in range(x.ndim)])
        x = x.reshape(batch, -1, size, *heads, *x.shape[3:])
        return jnp.moveaxis(x, (1, 2), (0, 2 + len(heads)))

    groups = key_heads, v.shape[2] // key_heads
    q, k, v = chunked(q, key_heads), chunked(k, key_heads), chunked(v, *groups)
    decay, strength = chunked(decay, *groups), chunked(strength, *groups)
    steps = jnp.round(lax.stop_gradient(decay) * _STEPS) / _STEPS
    decayed = _Decayed(steps.cumsum(-1), (decay - steps).cumsum(-1), chunked(starts.astype(jnp.int32), 1, 1).cumsum(-1))

    # What is left at each position of the state before the chunk, and at the chunk's end of each position's update.
    of_state = jnp.where(decayed.document == 0, jnp.exp(decayed.coarse + decayed.fine), 0)
    at_end = _left(_Decayed(*(x[..., -1:] - x for x in decayed)))

    def scaled(x: Array, factors: Array) -> Array:
        return (x.astype(jnp.float32) * factors[..., None]).astype(dtype)

    overlaps, scores = (matmul("nbhic,nbhjc->nbhij", one, k, dtype)[:, :, :, None] for one in (k, q))
    earlier = _faded(-1, overlaps, -strength, decayed)
    keys = k[:, :, :, None]
    values, recalling = _solve(earlier, (scaled(v, strength), scaled(keys, -strength * of_state)))
    chunks = _Chunk(values, recalling, scaled(keys, at_end), of_state[..., -1:, None])
    if state is None:
        state = jnp.zeros_like(v, jnp.float32, (batch, *groups, channels, v.shape[-1]))
    state, (states, updates) = _in_turn(state, chunks)
    y = matmul("nbhgic,nbhgcv->nbhgiv", scaled(q[:, :, :, None], of_state), states, dtype)
    y += matmul("nbhgij,nbhgjv->nbhgiv", _faded(0, scores, jnp.ones_like(decay), decayed), updates, dtype)
    y = jnp.moveaxis(y, (0, 4), (1, 2))
    return y.reshape(batch, -1, groups[0] * groups[1], y.shape[-1])[:, :length], state


class _Decayed(NamedTuple):
    """Sums from a chunk's start. The decay is in two parts, or a difference of two large sums would lose its digits."""

    coarse: Array
    fine: Array
    document: Array  # how many have begun


def _left(between: _Decayed, reaches: Array | bool = True) -> Array:
    """What is left of an update, given the sums since."""
    return jnp.exp(jnp.where(reaches & (between.document == 0), between.coarse + between.fine, -jnp.inf))


class _Chunk(NamedTuple):
    """Its updates are `values + recalling @ state`, and the next state is `kept * state + writing.T @ updates`."""

    values: Array
    recalling: Array
    writing: Array
    kept: Array


Passed = tuple[Array, tuple[Array, Array]]  # the last state, and each chunk's first state and its updates


@jax.custom_vjp
def _in_turn(state: Array, chunks: _Chunk) -> Passed:
    """Plain autodiff would keep float32 states, and find the chunks' gradients in small products inside the loop."""

    def turn(state: Array, chunk: _Chunk) -> Passed:
        rounded = state.astype(chunk.values.dtype)
        updates = chunk.values + product("bhgic,bhgcv->bhgiv", chunk.recalling, rounded, rounded.dtype)
        written = product("bhgic,bhgiv->bhgcv", chunk.writing, updates, jnp.float32)
        return chunk.kept * state + written, (rounded, updates)

    return lax.scan(turn, state, chunks)


def _in_turn_forward(state: Array, chunks: _Chunk) -> tuple[Passed, Any]:
    passed = _in_turn(state, chunks)
    return passed, (chunks.recalling, chunks.writing, chunks.kept, *passed[1])


def _in_turn_backward(saved: Any, d_passed: Passed) -> tuple[Array, _Chunk]:
    (recalling, writing, kept, states, updates), (d_last, d_each) = saved, d_passed
    dtype = states.dtype

    def turn(d_next: Array, chunk: Any) -> Any:
        recalling, writing, kept, d_state, d_updates = chunk
        rounded = d_next.astype(dtype)
        d_updates += product("bhgic,bhgcv->bhgiv", writing, rounded, dtype)
        recalled = product("bhgic,bhgiv->bhgcv", recalling, d_updates, dtype)
        return kept * d_next + d_state.astype(jnp.float32) + recalled.astype(jnp.float32), (rounded, d_updates)

    d_first, (d_nexts, d_updates) = lax.scan(turn, d_last, (recalling, writing, kept, *d_each), reverse=True)
    return d_first, _Chunk(
        values=d_updates,
        recalling=product("nbhgiv,nbhgcv->nbhgic", d_updates, states, dtype),
        writing=product("nbhgiv,nbhgcv->nbhgic", updates, d_nexts, dtype),
        kept=(d_nexts.astype(jnp.float32) * states.astype(jnp.float32)).sum((-2, -1), keepdims=True),
    )


_in_turn.defvjp(_in_turn_forward, _in_turn_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _faded(diagonal: int, pairs: Array, rows: Array, decayed: _Decayed) -> Array:
    """`pairs[i, j] * rows[i]`, times what is left at i of an update at j. It is 0 above that `diagonal`.

    Plain autodiff would pass several float32 arrays of this size through memory.
    """
    return (pairs.astype(jnp.float32) * rows[..., None] * _left_of_each(diagonal, decayed)).astype(pairs.dtype)


def _left_of_each(diagonal: int, decayed: _Decayed) -> Array:
    below = jnp.tri(decayed.fine.shape[-1], k=diagonal, dtype=bool)[None, None, None, None]
    return _left(_Decayed(*(x[..., :, None] - x[..., None, :] for x in decayed)), below)


def _faded_backward(diagonal: int, saved: Any, dy: Array) -> tuple[Array, Array, Any]:
    pairs, rows, decayed = lax.optimization_barrier(saved)
    weighed, wide = dy.astype(jnp.float32) * _left_of_each(diagonal, decayed), pairs.astype(jnp.float32)
    # The diagonal does not decay. Added and then taken away, it would drown the gradient of a head that forgets fast.
    terms = jnp.where(jnp.eye(rows.shape[-1], dtype=bool)[None, None, None, None], 0, weighed * wide * rows[..., None])
    d_rows, d_decayed = (weighed * wide).sum(-1), _Decayed(None, terms.sum(-1) - terms.sum(-2), None)  # type: ignore[arg-type]
    return (weighed * rows[..., None]).sum(3, keepdims=True).astype(pairs.dtype), d_rows, d_decayed


_faded.defvjp(lambda diagonal, *inputs: (_faded(diagonal, *inputs), inputs), _faded_backward)

Sides = tuple[Array, ...]


@jax.custom_vjp
def _solve(below: Array, sides: Sides) -> Sides:
    """`inv(identity - below) @ side` for each, where `below` lies below the diagonal. It is inverted in float32."""
    return _solve_forward(below, sides)[0]


def _solve_forward(below: Array, sides: Sides) -> tuple[Sides, tuple[Array, Sides]]:
    inverse = lax.platform_dependent(below.astype(jnp.float32), cpu=_by_doubling, default=_by_substitution)
    inverse = inverse.astype(below.dtype)
    solved = tuple(product("nbhgij,nbhgjc->nbhgic", inverse, side, side.dtype) for side in sides)
    return solved, (inverse, solved)


def _identity_like(x: Array) -> Array:
    return jnp.zeros_like(x) + jnp.eye(x.shape[-1])[None, None, None, None]


def _by_substitution(below: Array) -> Array:
    if below.shape[-1] == 1:
        return _identity_like(below)
    return lax.linalg.triangular_solve(-below, _identity_like(below), left_side=True, lower=True, unit_diagonal=True)


def _by_doubling(below: Array) -> Array:
    """Joins the inverses of blocks on the diagonal in pairs. With several CPU devices, the solver can hang."""
    inverse, places = _identity_like(below), np.arange(below.shape[-1])
    for level in range((len(places) - 1).bit_length()):
        is_between = (places[:, None] ^ places[None]) >> level == 1
        inverse += inverse @ jnp.where(is_between[None, None, None, None], below, 0) @ inverse
    return inverse


def _solve_backward(saved: tuple[Array, Sides], d_solved: Sides) -> tuple[Array, Sides]:
    inverse, solved = saved
    d_sides = tuple(product("nbhgij,nbhgic->nbhgjc", inverse, one, one.dtype) for one in d_solved)
    terms = (product("nbhgic,nbhgjc->nbhgij", *pair, inverse.dtype) for pair in zip(d_sides, solved, strict=True))
    return reduce(jnp.add, terms), d_sides


_solve.defvjp(_solve_forward, _solve_backward)
