"""The MLP, with its hidden width split over `tensor`."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxhp.core.call import LayerCall
from jaxhp.layers.dense import INIT_STD, Dense, widest
from jaxhp.models.architecture import Architecture

_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
}


def _activation(name: str, up: Array, gate: Array | None) -> Array:
    """In float32: GELU's cube overflows float16 at 41."""
    function, wide = _FUNCTIONS[name], up.astype(jnp.float32)
    hidden = function(wide) if gate is None else wide * function(gate.astype(jnp.float32))
    return hidden.astype(up.dtype)


def _activation_backward(name: str, inputs: tuple[Array, Array | None], dy: Array) -> tuple[Array, Array | None]:
    """Plain autodiff, from the half-precision inputs again. Without the barrier XLA would keep the float32 values."""
    _, pullback = jax.vjp(partial(_activation, name), *lax.optimization_barrier(inputs))
    return pullback(dy)


_activate = jax.custom_vjp(_activation, nondiff_argnums=(0,))
_activate.defvjp(lambda name, *inputs: (_activation(name, *inputs), inputs), _activation_backward)


class MLP(nnx.Module):
    def __init__(self, arch: Architecture, out_std: float) -> None:
        experts = {"expert": arch.experts} if arch.experts else {}
        bias, inward = arch.traits.other_biases and not experts, {"width": arch.width, "hidden": arch.mlp_width}
        self.up = Dense(bias, INIT_STD, None, **experts, **inward)
        self.gate = Dense(bias, INIT_STD, None, **experts, **inward) if arch.traits.gated else None
        self.down = Dense(bias, out_std, None, **experts, hidden=arch.mlp_width, width=arch.width)
        self.activation = arch.activation

    def __call__(self, x: Array, call: LayerCall) -> Array:
        return self.transform(self.enter(x, call), call, call.residual.leave)

    def enter(self, x: Array, call: LayerCall) -> Array:
        return call.residual.enter(x.astype(widest(self.up, self.gate)))

    def transform(self, x: Array, call: LayerCall, reduce: Callable[[Array], Array] | None = None) -> Array:
        up = call.watch("mlp", self.up(x))
        gate = call.watch("mlp", self.gate(x)) if self.gate else None
        return call.watch("mlp", self.down(call.watch("mlp", _activate(self.activation, up, gate)), reduce))
