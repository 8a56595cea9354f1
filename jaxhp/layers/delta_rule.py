"""The gated delta rule (Yang et al., 2024), in chunks, so that its work is products and is linear in the length.

For each head it equals this loop over the positions, with a `[key channel, value channel]` state:

    state = 0 if starts[t] else exp(decay[t]) * state
    state += outer(k[t], strength[t] * (v[t] - k[t] @ state))
    y[t] = q[t] @ state

Within a chunk, each update depends linearly on the earlier ones, so all are found by inverting one triangular matrix.
Only the state passes from chunk to chunk.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxhp.core.weights import matmul, product

CHUNK = 64  # positions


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
    decayed, strength = chunked(decay, *groups).cumsum(-1), chunked(strength, *groups)
    document = chunked(starts.astype(jnp.int32), 1, 1).cumsum(-1)  # 0 for the one that began before the chunk

    # What is left at each position of the state before the chunk, and of the update at each earlier position.
    of_state = jnp.where(document == 0, jnp.exp(decayed), 0)
    reaches = (document[..., :, None] == document[..., None, :]) & _triangle(size, 0)
    of_update = jnp.exp(jnp.where(reaches, decayed[..., :, None] - decayed[..., None, :], -jnp.inf))
    at_end = jnp.exp(jnp.where(reaches[..., -1, :], decayed[..., -1:] - decayed, -jnp.inf))

    overlaps, scores = (matmul("nbhic,nbhjc->nbhij", one, k, dtype)[:, :, :, None] for one in (k, q))
    mixing = _inverse(dtype, jnp.where(_triangle(size, -1), strength[..., None] * overlaps * of_update, 0))

    def turn(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Any]:
        k, v, mixing, strength, of_state, at_end = chunk
        rounded = state.astype(dtype)
        recalled = matmul("bhic,bhgcv->bhgiv", k, rounded, dtype)
        errors = (strength[..., None] * (v - of_state[..., None] * recalled)).astype(dtype)
        updates = matmul("bhgij,bhgjv->bhgiv", mixing, errors, dtype)
        written = matmul("bhic,bhgiv->bhgcv", k, (at_end[..., None] * updates).astype(dtype), jnp.float32)
        return of_state[..., -1:, None] * state + written, (rounded, updates)

    if state is None:
        state = jnp.zeros_like(v, jnp.float32, (batch, *groups, channels, v.shape[-1]))
    state, (states, updates) = lax.scan(turn, state, (k, v, mixing, strength, of_state, at_end))
    y = of_state[..., None] * matmul("nbhic,nbhgcv->nbhgiv", q, states, dtype)
    y += matmul("nbhgij,nbhgjv->nbhgiv", (scores * of_update).astype(dtype), updates, dtype)
    y = jnp.moveaxis(y.astype(dtype), (0, 4), (1, 2))
    return y.reshape(batch, -1, groups[0] * groups[1], y.shape[-1])[:, :length], state


def _triangle(size: int, diagonal: int) -> Array:
    return jnp.tri(size, k=diagonal, dtype=bool)[None, None, None, None]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _inverse(dtype: DTypeLike, below: Array) -> Array:
    """`inv(identity + below)`, of what lies below the diagonal. Its backward pass is only two products."""
    identity = jnp.zeros_like(below) + jnp.eye(below.shape[-1])[None, None, None, None]
    if below.shape[-1] == 1:
        return identity.astype(dtype)
    return lax.linalg.triangular_solve(below, identity, left_side=True, lower=True, unit_diagonal=True).astype(dtype)


def _inverse_backward(dtype: DTypeLike, inverse: Array, dy: Array) -> tuple[Array]:
    left = product("nbhgji,nbhgjk->nbhgik", inverse, dy, dtype)
    return (-product("nbhgik,nbhgjk->nbhgij", left, inverse, dtype).astype(jnp.float32),)


_inverse.defvjp(lambda dtype, below: (_inverse(dtype, below),) * 2, _inverse_backward)
