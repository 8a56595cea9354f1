"""The public MLP."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd.tensor import require_divisible
from jaxhp.layers.dense import Dense, widest


class MLP(nnx.Module):
    """`down(activation(up(x)))`, with the hidden width split over `tensor`, and one all-reduce (Shoeybi et al., 2019).

    Args:
      width: the size of the input's and the output's last dimension.
      hidden: the hidden width, which the `tensor` axis must divide.
      activation: a function of one number. It is applied to each hidden value, in float32.
      gated: compute `down(activation(gate(x)) * up(x))` instead. With `jax.nn.silu` that is SwiGLU.
      use_bias: whether the products have biases.
      rngs: draws the kernels.

    Example:
      >>> mlp = jaxhp.layers.MLP(128, 512, activation=jax.nn.silu, gated=True, rngs=nnx.Rngs(0))
    """

    def __init__(
        self,
        width: int,
        hidden: int,
        *,
        activation: Callable[[Array], Array] = jax.nn.gelu,
        gated: bool = False,
        use_bias: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        self.up = Dense(use_bias, width**-0.5, rngs, width=width, hidden=hidden)
        self.gate = Dense(use_bias, width**-0.5, rngs, width=width, hidden=hidden) if gated else None
        self.down = Dense(use_bias, hidden**-0.5, rngs, hidden=hidden, width=width)
        self.hidden, self.activation = hidden, activation

    def __call__(self, x: Array) -> Array:
        """From `[..., width]` to the same."""
        require_divisible("an MLP's hidden width", self.hidden)
        x = c.vary(x.astype(widest(self.up, self.gate)), "tensor")
        # Shown one number at a time, the function cannot notice which part of the hidden width this device holds.
        activate = jnp.vectorize(self.activation)
        up = self.up(x).astype(jnp.float32)
        hidden = up * activate(self.gate(x).astype(jnp.float32)) if self.gate else activate(up)
        return self.down(hidden.astype(self.down.compute), partial(c.psum, axes="tensor"))
