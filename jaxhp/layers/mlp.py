"""The MLP, with its hidden width split over `tensor`."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jaxhp.core.call import Call
from jaxhp.core.parameters import Layer
from jaxhp.core.spmd.tensor import require_divisible
from jaxhp.core.weights import Weight
from jaxhp.layers.dense import Dense, residual_of, widest

Map = Callable[[Array], Array]


class MLP(Layer):
    """`down(activation(up(x)))`, with the hidden width split over `tensor`, and one all-reduce (Shoeybi et al., 2019).

    Args:
      width: the size of the input's and the output's last dimension.
      hidden: the hidden width, which the `tensor` axis must divide.
      activation: a function of one number. It is applied to each hidden value, in float32.
      gated: compute `down(activation(gate(x)) * up(x))` instead. With `jax.nn.silu` that is SwiGLU.
      use_bias: whether the products have biases.
      std, out_std: the initial deviation of `up` and `gate`, and of `down`. By default, 1 over the inputs' root.
      rngs: draws the kernels. Without it, the layer has values only in a run.

    Example:
      >>> mlp = jaxhp.layers.MLP(128, 512, activation=jax.nn.silu, gated=True, rngs=nnx.Rngs(0))
    """

    def __init__(
        self,
        width: int,
        hidden: int,
        *,
        activation: Map = jax.nn.gelu,
        gated: bool = False,
        use_bias: bool = True,
        std: float | None = None,
        out_std: float | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        inward = partial(Dense, use_bias, width**-0.5 if std is None else std, rngs, **self._outer_axes())
        self.up = inward(width=width, hidden=hidden)
        self.gate = inward(width=width, hidden=hidden) if gated else None
        out_std = hidden**-0.5 if out_std is None else out_std
        self.down = Dense(use_bias, out_std, rngs, **self._outer_axes(), hidden=hidden, width=width)
        self.hidden, self.activation, self.down.writes_stream = hidden, activation, True

    def __call__(self, x: Array, call: Call | None = None) -> Array:
        """From `[..., width]` to the same. In a `Model`, pass the `call`."""
        residual = residual_of(call, self.up)
        x = residual.enter(x.astype(widest(self.up, self.gate)))
        watch = (call or Call()).watcher(self)
        return watch(self.down(self._hidden(x, watch), residual.leave))

    def _outer_axes(self) -> dict[str, int]:
        return {}

    def _hidden(self, x: Array, watch: Map) -> Array:
        require_divisible("an MLP's hidden width", self.hidden)
        up, gate = watch(self.up(x)), watch(self.gate(x)) if self.gate else None
        # A user's function may use parameters, its own or the model's, whose gradients only plain autodiff finds.
        is_lean = isinstance(self.up.kernel.get_value(), Weight) and is_of_jax(self.activation)
        activate = _activate if is_lean else _activation
        return watch(activate(self.activation, self.down.compute, up, gate))


def is_of_jax(function: Map) -> bool:
    return any(getattr(function, "func", function) is known for known in vars(jax.nn).values())


def _activation(function: Map, dtype: DTypeLike, up: Array, gate: Array | None) -> Array:
    """In float32: GELU's cube overflows float16 at 41."""
    # Shown one number at a time, the function cannot notice which part of the hidden width this device holds.
    function, wide = jnp.vectorize(function), up.astype(jnp.float32)
    return (function(wide) if gate is None else wide * function(gate.astype(jnp.float32))).astype(dtype)


def _activation_backward(function: Map, dtype: DTypeLike, inputs: tuple[Array, Array | None], dy: Array) -> tuple:
    """Plain autodiff, from the half-precision inputs again. Without the barrier XLA would keep the float32 values."""
    _, pullback = jax.vjp(partial(_activation, function, dtype), *lax.optimization_barrier(inputs))
    return pullback(dy)


_activate = jax.custom_vjp(_activation, nondiff_argnums=(0, 1))
_activate.defvjp(lambda *arguments: (_activation(*arguments), arguments[2:]), _activation_backward)
