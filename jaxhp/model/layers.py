"""Declaring parameters, and the dense layer. A layer works on whatever shard of its parameters it is given."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxhp.parallel.partition import Declared
from jaxhp.parallel.weights import Weight, add_bias, dense

INIT_STD = 0.02
PRODUCT = "product"  # the name under which selective recompute keeps a dense layer's output

M = TypeVar("M", bound=nnx.Module)


def declare(mean: float = 0.0, std: float = 0.0, **axes: int) -> Any:
    """A parameter with named logical axes, as in `declare(width=128, hidden=512)`. It has no value until `bind`."""
    shape = tuple(axes.values())
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), declared=Declared(shape, tuple(axes), mean, std))


def _variables(state: Any) -> dict[str, tuple[tuple, Any]]:
    return {".".join(map(str, path)): (path, variable) for path, variable in nnx.to_flat_state(state)}


def declarations(module: nnx.Module) -> dict[str, Declared]:
    return {name: variable.declared for name, (_, variable) in _variables(nnx.state(module)).items()}


def bind(module: M, values: Mapping[str, Array | Weight]) -> M:
    """A copy of `module` with these values, by dotted path."""
    graph, state = nnx.split(module)
    filled = [
        (path, variable.replace(values[name]) if name in values else variable)
        for name, (path, variable) in _variables(state).items()
    ]
    return nnx.merge(graph, nnx.from_flat_state(filled))


class Layer(nnx.Module):
    dtype: Any = None  # as in Flax's layers: the dtype to compute in, where a parameter is a plain array

    def weight(self, parameter: nnx.Param) -> Weight:
        value = parameter.get_value()
        return value if isinstance(value, Weight) else Weight.plain(value, self.dtype)


class Dense(Layer):
    """`x @ kernel + bias`. With a leading `expert` axis, a kernel for each expert, on `[expert, token, channel]`."""

    def __init__(self, bias: bool, std: float = INIT_STD, **axes: int) -> None:
        self.kernel = declare(std=std, **axes)
        output = list(axes)[-1]
        self.bias = declare(**{output: axes[output]}) if bias else None

    @property
    def compute(self) -> np.dtype:
        return self.weight(self.kernel).dtype

    def __call__(self, x: Array, reduce: Callable[[Array], Array] | None = None) -> Array:
        """`reduce` sums the partial products of a kernel that is split by rows; the bias comes after it."""
        kernel = self.weight(self.kernel)
        if kernel.value.ndim == 3:
            y = dense("eti,eio->eto", x, kernel)
        else:  # with two dimensions to sum over, XLA transposes an activation to find the kernel's gradient
            y = dense("ti,io->to", x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], -1)
        y = reduce(y) if reduce else y
        if self.bias is not None:
            y = add_bias(y, self.weight(self.bias))
        return checkpoint_name(y, PRODUCT)


def widest(*layers: Dense | None) -> np.dtype:
    """The dtype for an input that these layers share."""
    return max((layer.compute for layer in layers if layer), key=lambda dtype: dtype.itemsize)
