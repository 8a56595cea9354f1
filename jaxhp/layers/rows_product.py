"""`x @ kernel` for two matrices, which stays a product of two matrices under `jax.vmap`.

A plain product would gain a dimension for the examples. Its kernel's gradient then sums over two dimensions, for which
XLA first transposes an activation. `jax.custom_batching.custom_vmap` would serve, but has no reverse mode.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxhp.core.weights import product


def rows_product(x: Array, kernel: Array) -> Array:
    """From `[row, input]` and `[input, output]`, of one dtype, to `[row, output]`."""
    return _primitive.bind(x, kernel)


def _plain(x: Array, kernel: Array) -> Array:
    return product("ti,io->to", x, kernel, x.dtype)


def _batched(arguments: tuple[Array, Array], dims: tuple[int | None, int | None]) -> tuple[Array, int]:
    (x, kernel), (x_dim, kernel_dim) = arguments, dims
    if x_dim is None or kernel_dim is not None:
        return jax.vmap(_plain, dims)(x, kernel), 0
    x = jnp.moveaxis(x, x_dim, 0)  # [example, row, input]
    return _plain(x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], -1), 0


def _result_type(x: Any, kernel: Any) -> Any:
    return jax.make_jaxpr(_plain)(x, kernel).out_avals[0]


_primitive = core.Primitive("rows_product")
_primitive.def_impl(_plain)
_primitive.def_abstract_eval(_result_type)
ad.defjvp(_primitive, lambda dx, x, kernel: _plain(dx, kernel), lambda d_kernel, x, kernel: _plain(x, d_kernel))
batching.primitive_batchers[_primitive] = _batched
mlir.register_lowering(_primitive, mlir.lower_fun(_plain, multiple_results=False))
