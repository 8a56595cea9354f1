"""Running a user's attention on each head."""

import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxhp.base.errors import InputError
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd.one_device import as_on_one_device

# `attend(q, k, v, head)`: one head of one sequence. The arrays and the result are [position, channel].
# If it has an argument named `mask`, that is bool [query, key].
Attend = Callable[..., Array]


def head_numbers(held: int, axes: c.Axes) -> Array:
    """The numbers, among all the layer's heads, of the `held` ones on this device."""
    return c.index(axes) * held + jnp.arange(held)


def on_each_head(attend: Attend, q: Array, k: Array, v: Array, heads: Array, first_keys: Array | None) -> Array:
    """Calls `attend` on each head of each sequence, so that it cannot depend on which of them share a device.

    Arrays are `[sequence, position, head, channel]`. Keys and values may have fewer heads, each shared by a group.
    `heads` numbers the queries' heads.
    `first_keys` is the earliest key of each query, `[sequence or 1, position]`, unless that is always the first.
    """
    takes_mask = "mask" in inspect.signature(attend).parameters
    if first_keys is not None and not takes_mask:
        raise InputError(
            "the model has a sliding window or keeps documents separate, but your attention takes no mask, so it would "
            "see tokens that it must not. Give it an argument named mask: true where a query may attend to a key."
        )
    first_keys = jnp.broadcast_to(0 if first_keys is None else first_keys, q.shape[:2])
    # A module's parameters go in as an argument, so that their gradients are summed over the devices' heads.
    graph, state = nnx.split(attend) if isinstance(attend, nnx.Module) else (None, nnx.State({}))
    if nnx.filter_state(state, nnx.RngState):
        raise InputError("an attention of your own cannot hold a random stream. Apply dropout to the layer's output.")

    def one(state: nnx.State, q: Array, k: Array, v: Array, head: Array, first_keys: Array) -> Array:
        mask = (
            {"mask": (first_keys[:, None] <= jnp.arange(len(q))[None]) & jnp.tri(len(q), dtype=bool)}
            if takes_mask
            else {}
        )
        y = (attend if graph is None else nnx.merge(graph, state))(q, k, v, head, **mask)
        if jnp.shape(y) != v.shape:
            raise InputError(f"your attention returns the shape {jnp.shape(y)}, but must return that of v, {v.shape}.")
        return y.astype(v.dtype)

    group = q.shape[2] // k.shape[2]
    k, v = jnp.repeat(k, group, axis=2), jnp.repeat(v, group, axis=2)
    over_heads = jax.vmap(one, (None, 1, 1, 1, 0, None), out_axes=1)
    over_sequences = jax.vmap(over_heads, (None, 0, 0, 0, None, 0))
    return as_on_one_device(over_sequences, c.EVERY)(state, q, k, v, heads, first_keys)
