"""The public attention layer."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxhp.base.errors import InputError
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd.tensor import require_divisible
from jaxhp.layers.attention.heads import Attend, head_numbers, on_each_head
from jaxhp.layers.dense import Dense, widest


class Attention(nnx.Module):
    """Multi-head self-attention, with the heads split over `tensor`.

    Args:
      width: the size of the input's and the output's last dimension.
      heads: their number, which must divide `width`, and which the `tensor` axis must divide.
      causal: whether a position attends only to itself and to earlier ones.
      dropout_rate: on the attention probabilities. `eval()` turns it off.
      attend: your own attention, in place of softmax attention and so of `causal`, `dropout_rate` and a mask.
        `attend(q, k, v, head)` gets one head of one sequence, as `[position, channel]` arrays, and the head's number.
        If it has parameters, such as a table of relative biases, it must be an `nnx.Module`.
      use_bias: whether the projections have biases.
      rngs: draws the kernels, and seeds the dropout.

    Example:
      >>> attention = jaxhp.layers.Attention(128, heads=4, causal=True, rngs=nnx.Rngs(0))
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        causal: bool = False,
        dropout_rate: float = 0.0,
        attend: Attend | None = None,
        use_bias: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        if width % heads:
            raise InputError(f"an Attention's width is {width}, but must be a multiple of its {heads} heads.")
        if attend and (causal or dropout_rate):
            raise InputError("an Attention with its own `attend` takes no `causal` or `dropout_rate`: do that in it.")
        inward = partial(Dense, use_bias, width**-0.5, rngs, width=width, heads=width)
        self.query, self.key, self.value = inward(), inward(), inward()
        self.out = Dense(use_bias, width**-0.5, rngs, heads=width, width=width)
        self.heads, self.head_width = heads, width // heads
        self.causal, self.dropout_rate, self.own_attend = causal, dropout_rate, attend
        self.rngs = rngs.dropout.fork() if dropout_rate else None
        self.deterministic = False

    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        """From `[position, width]` to the same, with any batch dimensions in front.

        `mask` is boolean and broadcasts to `[..., position, position]`. It is true where the row's position may attend
        to the column's.
        """
        require_divisible("an Attention's number of heads", self.heads)
        if self.own_attend and mask is not None:
            raise InputError("an Attention with its own `attend` takes no mask.")
        projections = (self.query, self.key, self.value)
        x = c.vary(x.astype(widest(*projections)), "tensor")
        length = x.shape[-2]
        if mask is not None:
            mask = _checked_mask(mask, (*x.shape[:-1], length)).reshape(-1, length, length)
        q, k, v = (  # [sequence, position, head, channel]
            layer(x).astype(x.dtype).reshape(x.size // (length * x.shape[-1]), length, -1, self.head_width)
            for layer in projections
        )
        y = on_each_head(self.own_attend, q, k, v) if self.own_attend else self._softmax_attention(q, k, v, mask)
        return self.out(y.reshape(*x.shape[:-1], -1), partial(c.psum, axes="tensor"))

    def _softmax_attention(self, q: Array, k: Array, v: Array, mask: Array | None) -> Array:
        sequences, length, heads, channels = q.shape
        scores = jnp.einsum("bqhc,bkhc->hbqk", q * channels**-0.5, k).astype(jnp.float32)
        allowed = jnp.tri(length, dtype=bool) if self.causal else jnp.ones((length, length), bool)
        allowed = allowed[None] if mask is None else allowed[None] & mask  # [sequence, position, position]
        probabilities = jax.nn.softmax(jnp.where(allowed[None], scores, jnp.finfo(jnp.float32).min))
        if self.rngs and not self.deterministic:
            key, keep = self.rngs(), 1 - self.dropout_rate

            def kept(head: Array) -> Array:
                return jax.random.bernoulli(jax.random.fold_in(key, head), keep, (sequences, length, length))

            probabilities = jnp.where(jax.vmap(kept)(head_numbers(heads)), probabilities / keep, 0)
        return jnp.einsum("hbqk,bkhc->bqhc", probabilities.astype(v.dtype), v)


def _checked_mask(mask: Array, shape: tuple[int, ...]) -> Array:
    """Broadcast to `[..., position, position]`."""
    mask = jnp.asarray(mask)
    if jnp.issubdtype(mask.dtype, jnp.floating):  # a mask to add to the scores would mean the opposite
        raise InputError(f"an Attention's mask is {mask.dtype}, but must be boolean: true where a position may attend.")
    if mask.ndim == len(shape) + 1 and mask.shape[-3] == 1:  # Flax's masks have a dimension for the heads
        mask = mask.squeeze(-3)
    try:
        return jnp.broadcast_to(mask.astype(bool), shape)
    except ValueError:
        raise InputError(f"an Attention's mask has the shape {mask.shape}, but must broadcast to {shape}.") from None
