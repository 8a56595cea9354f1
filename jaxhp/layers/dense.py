"""The dense layer that the others are made of. It works on whatever shard of its parameters it is given."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jaxhp.core.parameters import declare
from jaxhp.core.weights import Weight, add_bias, dense
from jaxhp.layers.rows_product import rows_product

INIT_STD = 0.02
PRODUCT = "product"  # the name under which selective recompute keeps a dense layer's output


class Layer(nnx.Module):
    dtype: DTypeLike | None = None  # as in Flax's layers: the dtype to compute in, where a parameter is a plain array

    def weight(self, parameter: nnx.Param) -> Weight:
        value = parameter.get_value()
        return value if isinstance(value, Weight) else Weight.plain(value, self.dtype)


class Dense(Layer):
    """`x @ kernel + bias`. With a leading `expert` axis, a kernel for each expert, on `[expert, token, channel]`."""

    lora_scale: float | None = None  # with an adapter, the kernel is in effect `kernel + lora_scale * lora_a @ lora_b`

    def __init__(self, bias: bool, std: float = INIT_STD, rngs: nnx.Rngs | None = None, **axes: int) -> None:
        self.kernel = declare(0.0, std, rngs, **axes)
        output = list(axes)[-1]
        self.bias = declare(0.0, 0.0, rngs, **{output: axes[output]}) if bias else None

    def add_adapter(self, rank: int, scale: float) -> None:
        """It adds nothing until it has trained. `lora_a` starts with the variance that `peft` gives it."""
        kernel = self.kernel.get_metadata()["declared"]
        *experts, inward, outward = zip(kernel.axes, kernel.shape, strict=True)
        self.lora_a = declare(0.0, (3 * kernel.shape[-2]) ** -0.5, None, **dict([*experts, inward, ("rank", rank)]))
        self.lora_b = declare(0.0, 0.0, None, **dict([*experts, ("rank", rank), outward]))
        self.lora_scale = scale

    @property
    def compute(self) -> np.dtype:
        return self.weight(self.kernel).dtype

    def __call__(self, x: Array, reduce: Callable[[Array], Array] | None = None) -> Array:
        """`reduce` sums the partial products of a kernel that is split by rows; the bias comes after it."""
        y = self._product(x, self.kernel)
        if self.lora_scale:
            y += self._product(self._product(x, self.lora_a) * self.lora_scale, self.lora_b).astype(y.dtype)
        y = reduce(y) if reduce else y
        if self.bias is not None:
            y = add_bias(y, self.weight(self.bias))
        return checkpoint_name(y, PRODUCT)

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


def is_adapter(name: str) -> bool:
    """Whether the parameter of this name is LoRA's: a factor, or the change to some rows of a table."""
    return is_factor(name) or name.endswith(".lora_rows")


def is_factor(name: str) -> bool:
    return name.endswith((".lora_a", ".lora_b"))


def widest(*layers: Dense | None) -> np.dtype:
    """The dtype for an input that these layers share."""
    return max((layer.compute for layer in layers if layer), key=lambda dtype: dtype.itemsize)
