"""The MLP, with its hidden width split over `tensor`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jaxhp.base.errors import InputError
from jaxhp.core.call import Call
from jaxhp.core.parameters import Layer
from jaxhp.core.spmd.tensor import require_divisible
from jaxhp.core.weights import Weight
from jaxhp.layers.dense import Dense, residual_of, widest

Map = Callable[[Array], Array]


@dataclass(frozen=True)
class ClampedSwiGLU:
    """gpt-oss's activation, for a gated MLP: `(up + 1) * gate * sigmoid(alpha * gate)`, of clamped inputs."""

    limit: float = 7.0
    alpha: float = 1.702

    def __call__(self, gate: Array, up: Array) -> Array:
        gate = jnp.minimum(gate, self.limit)
        return (jnp.clip(up, -self.limit, self.limit) + 1) * gate * jax.nn.sigmoid(self.alpha * gate)


Activation = Map | ClampedSwiGLU


class MLP(Layer):
    """`down(activation(up(x)))`, with the hidden width split over `tensor`, and one all-reduce (Shoeybi et al., 2019).

    Args:
      width: the size of the input's and the output's last dimension.
      hidden: the hidden width, which the `tensor` axis must divide.
      activation: a function of one number. It is applied to each hidden value, in float32. A gated MLP also takes
        a `ClampedSwiGLU`.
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
        activation: Activation = jax.nn.gelu,
        gated: bool = False,
        use_bias: bool = True,
        std: float | None = None,
        out_std: float | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if isinstance(activation, ClampedSwiGLU) and not gated:
            raise InputError("the MLP's activation is for a gated one, but it has no gate. Choose another.")
        inward = partial(self._dense, use_bias, width**-0.5 if std is None else std, rngs)
        self.up = inward(width=width, hidden=hidden)
        self.gate = inward(width=width, hidden=hidden) if gated else None
        out_std = hidden**-0.5 if out_std is None else out_std
        self.down = self._dense(use_bias, out_std, rngs, hidden=hidden, width=width)
        self.hidden, self.activation, self.down.writes_stream = hidden, activation, True

    def __call__(self, x: Array, call: Call | None = None) -> Array:
        """From `[..., width]` to the same. In a `Model`, pass the `call`."""
        residual = residual_of(call, self.up)
        x = residual.enter(x.astype(widest(self.up, self.gate)))
        watch = (call or Call()).watcher(self)
        return watch(self.down(self._hidden(x, watch), residual.leave))

    def _dense(self, bias: bool, std: float, rngs: nnx.Rngs | None, **axes: int) -> Dense:
        return Dense(bias, std, rngs, **axes)

    def _hidden(self, x: Array, watch: Map) -> Array:
        require_divisible("an MLP's hidden width", self.hidden)
        up, gate = watch(self.up(x)), watch(self.gate(x)) if self.gate else None
        # A user's function may use parameters, its own or the model's, whose gradients only plain autodiff finds.
        is_lean = isinstance(self.up.kernel.get_value(), Weight) and is_known(self.activation)
        activate = _activate if is_lean else _activation
        return watch(activate(self.activation, self.down.compute, up, gate))


def is_known(function: Activation) -> bool:
    """Whether it is JAX's or ours, and so reads no parameter."""
    plain = getattr(function, "func", function)
    return isinstance(function, ClampedSwiGLU) or any(plain is known for known in vars(jax.nn).values())


def gate_with(function: Map, x: Array, gate: Array) -> Array:
    """`x * function(gate)` in the gate's dtype, for a function of JAX's. It keeps no float32 array but its inputs."""
    return _activate(function, gate.dtype, x, gate)


def _activation(function: Activation, dtype: DTypeLike, up: Array, gate: Array | None) -> Array:
    """In float32: GELU's cube overflows float16 at 41."""
    # Shown one number at a time, the function cannot notice which part of the hidden width this device holds.
    wide = up.astype(jnp.float32)
    if isinstance(function, ClampedSwiGLU):
        return function(gate.astype(jnp.float32), wide).astype(dtype)  # type: ignore[union-attr]
    function = jnp.vectorize(function)
    return (function(wide) if gate is None else wide * function(gate.astype(jnp.float32))).astype(dtype)


def _activation_backward(
    function: Activation, dtype: DTypeLike, inputs: tuple[Array, Array | None], dy: Array
) -> tuple:
    """Plain autodiff, from the half-precision inputs again. Without the barrier XLA would keep the float32 values."""
    _, pullback = jax.vjp(partial(_activation, function, dtype), *lax.optimization_barrier(inputs))
    return pullback(dy)


_activate = jax.custom_vjp(_activation, nondiff_argnums=(0, 1))
_activate.defvjp(lambda *arguments: (_activation(*arguments), arguments[2:]), _activation_backward)
