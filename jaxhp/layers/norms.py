"""LayerNorm (Ba et al., 2016) and RMSNorm (Zhang and Sennrich, 2019), in float32 whatever their input's dtype."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxhp.core.parameters import Layer, declare, fixed
from jaxhp.core.spmd import collectives as c
from jaxhp.core.weights import read


class Norm(Layer):
    """Multiplies by `offset` plus its scale. Returns float32; the next layer casts to what it computes in."""

    fp32_params = True

    def __init__(self, width: int, eps: float, centred: bool, offset: float, rngs: nnx.Rngs | None) -> None:
        self.scale = declare(1.0 - offset, 0.0, rngs, width=width)
        self.bias = declare(0.0, 0.0, rngs, width=width) if centred else None
        self.eps, self.offset = eps, offset

    def __call__(self, x: Array) -> Array:
        """Normalizes the last dimension."""
        rows = x.reshape(len(x) if x.ndim > 1 else 1, -1, x.shape[-1])
        y = _normalize(self.bias is not None, self.eps, rows, self._factor()[None, None])
        return (y if self.bias is None else y + read(self.weight(self.bias))[None, None]).reshape(x.shape)

    def _factor(self) -> Array:
        scale = read(self.weight(self.scale))
        return scale + self.offset if self.offset else scale


class LayerNorm(Norm):
    """LayerNorm, with a scale and a bias. It returns float32, and keeps only its input for the backward pass.

    Args:
      width: the size of the input's last dimension.
      eps: added to the variance.
      rngs: without it, the layer has values only in a run.
    """

    def __init__(self, width: int, eps: float = 1e-5, *, rngs: nnx.Rngs | None = None) -> None:
        super().__init__(width, eps, True, 0.0, rngs)


class RMSNorm(Norm):
    """RMSNorm. It returns float32, and keeps only its input for the backward pass.

    Args:
      width, eps, rngs: as for `LayerNorm`.
      offset: is added to the scale, which starts at `1 - offset`. Gemma has 1.
    """

    def __init__(self, width: int, eps: float = 1e-5, offset: float = 0.0, *, rngs: nnx.Rngs | None = None) -> None:
        super().__init__(width, eps, False, offset, rngs)


class HeadNorm(RMSNorm):
    """Over the channels of each head of `[batch, position, head, channel]`, with one scale for all the heads."""

    def _factor(self) -> Array:
        return c.vary(super()._factor(), "tensor")  # so that its gradient is summed over the devices' heads


class AllHeadsNorm(Layer):
    """An RMSNorm over all the channels of `[batch, position, head, channel]`, whose heads are split over `tensor`."""

    fp32_params = True

    def __init__(self, channels: int, eps: float = 1e-5, offset: float = 0.0, *, rngs: nnx.Rngs | None = None) -> None:
        self.scale = declare(1.0 - offset, 0.0, rngs, heads=channels)
        self.channels, self.eps, self.offset = channels, eps, offset

    def __call__(self, x: Array) -> Array:
        x = x.astype(jnp.float32)
        squares = c.psum(jnp.square(x).sum((2, 3), keepdims=True), "tensor")
        scale = (read(self.weight(self.scale)) + self.offset).reshape(1, 1, *x.shape[2:])
        return x * lax.rsqrt(squares / self.channels + self.eps) * scale


class Gain(Layer):
    """Multiplies by one stored number, which starts at 1 and does not train.

    Args:
      rngs: without it, the layer has a value only in a run.
    """

    fp32_params = True

    def __init__(self, *, rngs: nnx.Rngs | None = None) -> None:
        self.value = fixed(declare(1.0, 0.0, rngs, one=1))

    def __call__(self, x: Array) -> Array:
        """In the dtype of `x`."""
        return (x.astype(jnp.float32) * lax.stop_gradient(read(self.weight(self.value)))[0]).astype(x.dtype)


def normalized(x: Array, eps: float) -> Array:
    """An RMSNorm with no scale."""
    rows = x.reshape(len(x), -1, x.shape[-1])
    return _normalize(False, eps, rows, jnp.ones_like(rows, jnp.float32, (1, 1, x.shape[-1]))).reshape(x.shape)


Saved = tuple[Array, Array, Array | float, Array]  # the input, the scale, and each token's mean and 1 / deviation


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _normalize(centred: bool, eps: float, x: Array, scale: Array) -> Array:
    """`(x - mean) / deviation * scale`. Its backward pass keeps no float32 array as large as `x`."""
    return _forward(centred, eps, x, scale)[0]


def _forward(centred: bool, eps: float, x: Array, scale: Array) -> tuple[Array, Saved]:
    wide = x.astype(jnp.float32)  # [batch, position, width]
    mean = _mean(wide) if centred else 0.0
    inverse = lax.rsqrt(_mean(jnp.square(wide - mean)) + eps)
    return (wide - mean) * inverse * scale, (x, scale, mean, inverse)


def _backward(centred: bool, eps: float, saved: Saved, dy: Array) -> tuple[Array, Array]:
    x, scale, mean, inverse = saved
    x = lax.optimization_barrier(x)  # or XLA keeps the forward pass's float32 values for this one
    normal, d_normal = (x.astype(jnp.float32) - mean) * inverse, dy * scale
    dx = d_normal - normal * _mean(d_normal * normal)
    if centred:
        dx = dx - _mean(d_normal)
    return (dx * inverse).astype(x.dtype), (dy * normal).sum((0, 1), keepdims=True)


def _mean(x: Array) -> Array:
    return x.mean(-1, keepdims=True)


_normalize.defvjp(_forward, _backward)
