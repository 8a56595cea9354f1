"""The MLP, dense or a mixture of experts, with its hidden width split over `tensor`."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxhp.config.architecture import Architecture
from jaxhp.model.context import Context
from jaxhp.model.layers import Dense, widest
from jaxhp.parallel import collectives as c


def _activation(up: Array, gate: Array | None) -> Array:
    """GELU or SwiGLU, in float32: GELU's cube overflows float16 at 41."""
    wide = up.astype(jnp.float32)
    hidden = jax.nn.gelu(wide) if gate is None else wide * jax.nn.silu(gate.astype(jnp.float32))
    return hidden.astype(up.dtype)


def _activation_backward(inputs: tuple[Array, Array | None], dy: Array) -> tuple[Array, Array | None]:
    """Plain autodiff, from the half-precision inputs again. Without the barrier XLA would keep the float32 values."""
    _, pullback = jax.vjp(_activation, *lax.optimization_barrier(inputs))
    return pullback(dy)


_activate = jax.custom_vjp(_activation)
_activate.defvjp(lambda *inputs: (_activation(*inputs), inputs), _activation_backward)


class MLP(nnx.Module):
    def __init__(self, shape: Architecture, out_std: float) -> None:
        experts = {"expert": shape.experts} if shape.experts else {}
        bias, inward = shape.family == "gpt2" and not experts, {"width": shape.width, "hidden": shape.mlp_width}
        self.up = Dense(bias, **experts, **inward)
        self.gate = Dense(bias, **experts, **inward) if shape.family == "llama" else None
        self.down = Dense(bias, out_std, **experts, hidden=shape.mlp_width, width=shape.width)

    def __call__(self, x: Array, context: Context) -> Array:
        return self.transform(self.enter(x, context), context, context.stream.leave)

    def enter(self, x: Array, context: Context) -> Array:
        return context.stream.enter(x.astype(widest(self.up, self.gate)))

    def transform(self, x: Array, context: Context, reduce: Callable[[Array], Array] | None = None) -> Array:
        up = context.watch("mlp", self.up(x))
        gate = context.watch("mlp", self.gate(x)) if self.gate else None
        return context.watch("mlp", self.down(context.watch("mlp", _activate(up, gate)), reduce))


class Router(Dense):
    """Half precision would round close scores into ties, and so change which experts are chosen."""

    fp32_params = True


class Experts(MLP):
    """Top-k routing with a load-balancing loss (Fedus et al., 2021, "Switch Transformers").

    Capacity and balance are counted within each sequence, so they do not depend on what shares a device with it.
    """

    def __init__(self, shape: Architecture, out_std: float) -> None:
        super().__init__(shape, out_std)
        self.router = Router(False, width=shape.width, choice=shape.experts)
        self.experts, self.per_token = shape.experts, shape.experts_per_token
        self.room = shape.capacity_factor * shape.experts_per_token / shape.experts

    def __call__(self, x: Array, context: Context) -> Array:
        shares = context.stream.enter(jax.nn.softmax(self.router(x).astype(jnp.float32)))
        x = self.enter(x, context)
        batch, length, width = x.shape
        gates, chosen = lax.top_k(shares, self.per_token)  # [batch, position, choice]
        if self.per_token > 1:  # a lone gate would be 1, and teach the router nothing
            gates = gates / gates.sum(-1, keepdims=True)

        # Earlier positions get seats first, so that no token's fate depends on a later one.
        # Generation sees a few tokens at a time, and drops none.
        capacity = length if context.cache else min(math.ceil(self.room * length), length)
        chosen = chosen.reshape(batch, -1)
        asks = jax.nn.one_hot(chosen, self.experts, dtype=jnp.int32)  # [batch, position x choice, expert]
        place = (asks.cumsum(1) * asks).sum(-1) - 1
        sequence = jnp.arange(batch)[:, None]
        seat = (chosen, sequence, place)  # a place past the capacity is out of bounds: nothing goes in or comes out
        seated = jnp.zeros_like(x, shape=(self.experts, batch, capacity, width))
        seated = seated.at[seat].add(jnp.repeat(x, self.per_token, 1), mode="drop")

        arrived = c.all_to_all(seated.reshape(self.experts, -1, width), "expert", 0, 1)
        answers = c.all_to_all(self.transform(arrived, context), "expert", 1, 0).reshape(seated.shape)
        answers = answers.at[seat].get(mode="fill", fill_value=0).reshape(batch, length, self.per_token, width)
        y = (answers.astype(jnp.float32) * gates[..., None]).sum(2).astype(answers.dtype)

        context.notes["balance"] = self.experts * (asks.astype(jnp.float32).mean(1) * shares.mean(1)).sum(-1)
        context.notes["dropped"] = (place >= capacity).astype(jnp.float32).mean(1)
        return context.stream.leave(y)
