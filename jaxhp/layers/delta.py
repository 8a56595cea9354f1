"""Gated DeltaNet, as Qwen3.5 has it, with the heads split over `tensor` and `context`."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxhp.base.errors import InputError
from jaxhp.core.call import Call
from jaxhp.core.parameters import Layer, declare
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd.context import to_heads, to_positions
from jaxhp.core.spmd.tensor import require_divisible
from jaxhp.core.weights import read
from jaxhp.layers.delta_rule import CHUNK, delta_rule
from jaxhp.layers.dense import Dense, residual_of, widest
from jaxhp.layers.mlp import gate_with
from jaxhp.layers.norms import HeadNorm


class GatedDeltaNet(Layer):
    """A recurrent layer in place of causal attention, whose work is linear in the length (Yang et al., 2024).

    Its state and its convolution start again with each document. In generation it needs no more than those.

    Args:
      width: the size of the input's and the output's last dimension.
      heads: those of the values, each with a state of `[key_width, value_width]`.
      key_heads: those of queries and keys, each shared by a group. The `tensor` axis times the `context` axis must
        divide them. By default there are `heads`.
      key_width, value_width: the channels in a head. By default they are `width / heads`.
      taps: the positions that the convolution of queries, keys and values sees.
      eps: of the RMSNorm on each head's result.
      std, out_std, rngs: as for `Attention`.

    Example:
      >>> delta = jaxhp.layers.GatedDeltaNet(128, heads=4, key_heads=2, rngs=nnx.Rngs(0))
    """

    fp32_params = ("log_rate", "decay_bias", "query_taps", "key_taps", "value_taps")

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        key_heads: int | None = None,
        key_width: int | None = None,
        value_width: int | None = None,
        taps: int = 4,
        eps: float = 1e-6,
        std: float | None = None,
        out_std: float | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.key_heads = key_heads or heads
        self.key_width, self.value_width = key_width or width // heads, value_width or width // heads
        if heads % self.key_heads:
            raise InputError(f"a GatedDeltaNet's key_heads is {key_heads}, but must divide its {heads} heads.")
        keys, values = self.key_heads * self.key_width, heads * self.value_width
        std, out_std = (width**-0.5 if one is None else one for one in (std, out_std))
        inward = partial(Dense, False, std, rngs, width=width)
        self.query, self.key, self.value = inward(heads=keys), inward(heads=keys), inward(heads=values)
        self.gate, self.strength, self.decay = inward(heads=values), inward(heads=heads), inward(heads=heads)
        self.query_taps, self.key_taps, self.value_taps = (_taps(taps, n, rngs) for n in (keys, keys, values))
        # At first a head forgets within some tens of positions.
        self.log_rate, self.decay_bias = declare(1.0, 1.0, rngs, heads=heads), declare(-4.5, 1.0, rngs, heads=heads)
        self.norm = HeadNorm(self.value_width, eps, rngs=rngs)
        self.out = Dense(False, out_std, rngs, heads=values, width=width)
        self.out.writes_stream = True

    def __call__(self, x: Array, call: Call | None = None) -> Array:
        """From `[position, width]` to the same, with any batch dimensions in front. In a `Model`, pass the `call`."""
        require_divisible("a GatedDeltaNet's key_heads", self.key_heads)
        require_divisible("its key heads on each tensor device", self.key_heads // c.size("tensor"), "context")
        residual, call = residual_of(call, self.out), call or Call()
        x, watch = residual.enter(x.astype(widest(self.query, self.key, self.value))), call.watcher(self)

        def by_head(layer: Dense, channels: int) -> Array:
            return watch(layer(x)).reshape(x.size // (x.shape[-2] * x.shape[-1]), x.shape[-2], -1, channels)

        rate, bias = (read(self.weight(one))[None, None, :, None] for one in (self.log_rate, self.decay_bias))
        decay = -jnp.exp(rate) * jax.nn.softplus(by_head(self.decay, 1).astype(jnp.float32) + bias)
        strength = jax.nn.sigmoid(by_head(self.strength, 1).astype(jnp.float32))
        widths = {self.query: self.key_width, self.key: self.key_width, self.value: self.value_width}
        qkv = [to_heads(by_head(layer, channels).astype(x.dtype)) for layer, channels in widths.items()]
        y = to_positions(self._mix(qkv, to_heads(decay)[..., 0], to_heads(strength)[..., 0], call))
        y = gate_with(jax.nn.silu, self.norm(watch(y)).astype(x.dtype), by_head(self.gate, self.value_width))
        return watch(self.out(y.reshape(*x.shape[:-1], -1), residual.leave))

    @staticmethod
    def kept_bytes(heads: int, key_heads: int, key_width: int, value_width: int, size: int) -> float:
        """For one token's backward pass, in a compute dtype of that `size`."""
        channels = (4 * key_heads + 3 * heads) * key_width + 8 * heads * value_width
        states, triangles = heads * key_width * value_width / CHUNK, 2 * (heads + key_heads) * CHUNK
        return size * (channels + states + triangles)

    def _mix(self, qkv: list[Array], decay: Array, strength: Array, call: Call) -> Array:
        """On whole sequences of this device's heads. In generation they go on from the earlier calls'."""
        site, (batch, length) = call.next_site(), decay.shape[:2]
        positions = call.start + jnp.arange(length)[None] if call.documents is None else call.documents
        positions = jnp.broadcast_to(positions, (batch, length))
        kernels = [c.own_part(read(self.weight(one))[:, 0], "context", 1) for one in self._all_taps]
        tails = [jnp.zeros_like(x, shape=(batch, len(kernels[0]) - 1, *x.shape[2:])) for x in qkv]
        tails, state = call.state.get(site, (tails, None))
        starts = positions == 0
        if call.capacity and call.real is not None:  # whatever is not real must leave the state as it is
            starts &= call.real
            decay, strength = (jnp.where(call.real[..., None], one, 0) for one in (decay, strength))

        scales = self.key_width**-0.5, 1.0, None
        q, k, v = (_convolved(*each, positions) for each in zip(scales, tails, qkv, kernels, strict=True))
        y, state = delta_rule(q, k, v, decay, strength, starts, state)
        if call.capacity and call.real is not None:
            last = call.real.sum(1)[:, None] + jnp.arange(tails[0].shape[1])[None]
            joined = (jnp.concatenate(pair, 1) for pair in zip(tails, qkv, strict=True))
            call.state[site] = [x[jnp.arange(batch)[:, None], last] for x in joined], state
        return y

    @property
    def _all_taps(self) -> tuple[nnx.Param, ...]:
        return self.query_taps, self.key_taps, self.value_taps


def _taps(count: int, channels: int, rngs: nnx.Rngs | None) -> nnx.Param:
    """Shaped as the kernel of Flax's depthwise convolution. It is no matrix, for Muon or for LoRA."""
    kernel = declare(0.0, count**-0.5, rngs, tap=count, one=1, heads=channels)
    kernel.set_metadata("matrix", False)
    return kernel


@partial(jax.checkpoint, static_argnums=0)  # or its float32 values would be kept for the backward pass
def _convolved(length: float | None, tail: Array, x: Array, kernel: Array, positions: Array) -> Array:
    """SiLU of a causal convolution within each document. `tail` precedes `x`. Each head is given that `length`."""
    count, (batch, size) = len(kernel), x.shape[:2]
    inputs = jnp.concatenate([tail, x], 1).reshape(batch, count - 1 + size, -1)
    terms = (
        jnp.where(positions[..., None] >= count - 1 - first, inputs[:, first : first + size], 0).astype(jnp.float32)
        * tap[None, None]
        for first, tap in enumerate(kernel)
    )
    summed = reduce(jnp.add, terms).astype(x.dtype)  # so that its gradient is stored as narrow
    y = jax.nn.silu(summed.astype(jnp.float32)).reshape(x.shape)
    if length:
        y *= length * lax.rsqrt(jnp.square(y).sum(-1, keepdims=True) + 1e-6)
    return y.astype(x.dtype)
