"""The dense layer that the others are made of. It works on whatever shard of its parameters it is given."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxhp.base.errors import InputError
from jaxhp.core.call import Call
from jaxhp.core.parameters import Layer, declare
from jaxhp.core.spmd.tensor import Residual
from jaxhp.core.weights import PRODUCT, Weight, add_bias, dense
from jaxhp.layers.rows_product import rows_product

INIT_STD = 0.02

Axis = tuple[str, int]  # a logical axis and its length


class Dense(Layer):
    """`x @ kernel + bias`. With a leading `expert` axis, a kernel for each expert, on `[expert, token, channel]`."""

    takes_adapter = True
    lora_scale: float | None = None  # with an adapter, the kernel is in effect `kernel + lora_scale * lora_a @ lora_b`

    def __init__(self, bias: bool, std: float = INIT_STD, rngs: nnx.Rngs | None = None, **axes: int) -> None:
        self.kernel = declare(0.0, std, rngs, **axes)
        *experts, _, output = axes.items()
        self.bias = declare(0.0, 0.0, rngs, **dict([*experts, output])) if bias else None

    def add_adapter(self, rank: int, scale: float) -> None:
        kernel = self.kernel.get_metadata()["declared"]
        *experts, inward, outward = zip(kernel.axes, kernel.shape, strict=True)
        self.lora_a, self.lora_b = factors(dict(experts), inward, outward, rank)
        self.lora_scale = scale

    @property
    def compute(self) -> np.dtype:
        return self.weight(self.kernel).dtype

    def __call__(self, x: Array, reduce: Callable[[Array], Array] | None = None) -> Array:
        """`reduce` sums the partial products of a kernel that is split by rows; the bias comes after it."""
        y = reduce(self._adapted_product(x)) if reduce else self._adapted_product(x)
        if self.bias is not None:
            y = add_bias(y, self.weight(self.bias))
        return checkpoint_name(y, PRODUCT)

    def _adapted_product(self, x: Array) -> Array:
        y = self._product(x, self.kernel)
        if self.lora_scale:
            y += self._product(self._product(x, self.lora_a) * self.lora_scale, self.lora_b).astype(y.dtype)
        return y

    def _product(self, x: Array, parameter: nnx.Param) -> Array:
        matrix = self.weight(parameter).used_on(x)
        if matrix.value.ndim == 3:
            return dense("eti,eio->eto", x, matrix)
        # With two dimensions to sum over, XLA transposes an activation to find the matrix's gradient.
        rows = x.reshape(-1, x.shape[-1])
        if isinstance(parameter.get_value(), Weight):
            y = dense("ti,io->to", rows, matrix)
        else:  # under `vmap`, the `custom_vjp` of `dense` would find the gradient for each example apart
            y = rows_product(rows.astype(matrix.dtype), jnp.asarray(matrix.value, matrix.dtype))
        return y.reshape(*x.shape[:-1], -1)


def factors(outer: dict[str, int], inward: Axis, outward: Axis, rank: int) -> tuple[nnx.Param, nnx.Param]:
    """LoRA's. They add nothing until they have trained. The first starts with the variance that `peft` gives it."""
    a, b = outer | dict([inward, ("rank", rank)]), outer | dict([("rank", rank), outward])
    return declare(0.0, (3 * inward[1]) ** -0.5, None, **a), declare(0.0, 0.0, None, **b)


def residual_of(call: Call | None, layer: Dense) -> Residual:
    """How the stream lies on the mesh. Only a `Model` binds `Weight`s, and there the layer must be told."""
    if call is None and isinstance(layer.kernel.get_value(), Weight):
        raise InputError("in a jaxhp.Model, jaxhp's layers must be passed the call: `layer(x, call)`.")
    return call.residual if call else Residual()


def widest(*layers: Dense | None) -> np.dtype:
    """The dtype for an input that these layers share."""
    return max((layer.compute for layer in layers if layer), key=lambda dtype: dtype.itemsize)
