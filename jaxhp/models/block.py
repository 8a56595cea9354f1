"""One block of the GPT."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxhp.base.errors import InputError
from jaxhp.core.protocols import Call
from jaxhp.layers import Gain, Linear, PerExample
from jaxhp.models import parts
from jaxhp.models.architecture import Architecture, BlockShape
from jaxhp.models.parts import Norm

# All that passes between blocks, and so between a pipeline's stages. Most families have only the residual stream.
Stream = dict[str, Array]
RESIDUAL, INPUTS = "residual", "layer inputs"


def keys_name(shape: BlockShape) -> str:
    """The name in the stream of the keys and values that such blocks share."""
    return "keys in a window" if shape.window else "keys"


class Block(nnx.Module):
    splits_positions = True

    def __init__(
        self, arch: Architecture, shape: BlockShape, attend: Callable[..., Array] | None, own_mlp: PerExample | None
    ) -> None:
        def norm_if(condition: object) -> Norm | None:
            return parts.norm(arch) if condition else None

        traits, has_both = arch.traits, shape.has_experts and shape.mlp_width
        self.attn_norm = norm_if(traits.pre_norms)
        self.attn = None if shape.mixer == "delta" else parts.attention(arch, shape, attend)
        self.delta = parts.delta(arch) if shape.mixer == "delta" else None
        self.attn_post_norm = norm_if(traits.post_norms)

        self.mlp_norm = norm_if(traits.pre_norms)
        self.mlp = own_mlp or (parts.mlp(arch, shape.mlp_width) if shape.mlp_width else parts.experts(arch))
        self.experts = parts.experts(arch) if has_both else None
        self.dense_post_norm, self.experts_norm, self.experts_post_norm = (norm_if(has_both) for _ in range(3))
        self.mlp_post_norm = norm_if(traits.post_norms)

        self.input = LayerInput(arch) if arch.layer_input_width else None
        self.input_post_norm = norm_if(self.input)
        self.gain = Gain() if traits.layer_gain else None
        self.sharing, self.keys_name = shape.sharing, keys_name(shape)
        self.dropout, self.residual_scale = arch.dropout, arch.residual_scale

    def __call__(self, stream: Stream, call: Call) -> Stream:
        x = stream[RESIDUAL]
        mixed, stream = self._mixed(_normed(self.attn_norm, x), stream, call)
        x = self._add(x, mixed, self.attn_post_norm, call)
        x = self._add(x, self._fed_forward(x, call), self.mlp_post_norm, call)
        if self.input:
            x = self._add(x, self.input(x, stream[INPUTS], call), self.input_post_norm, call)
        return stream | {RESIDUAL: self.gain(x) if self.gain else x}

    def _mixed(self, x: Array, stream: Stream, call: Call) -> tuple[Array, Stream]:
        mixer: Any = self.attn or self.delta
        if not self.sharing:
            return mixer(x, call), stream
        if self.sharing == "keeps":
            stream = stream | {self.keys_name: mixer.keys_values(x, call)}
        return mixer(x, call, keys_values=stream[self.keys_name]), stream

    def _fed_forward(self, x: Array, call: Call) -> Array:
        y = self.mlp(_normed(self.mlp_norm, x), call)
        if y.shape != x.shape:
            raise InputError(f"your mlp returns the shape {y.shape[1:]}, but must return that of its input.")
        if not self.experts:
            return y
        routed = self.experts(_normed(self.experts_norm, x), call, routed_on=x)
        return _normed(self.dense_post_norm, y) + _normed(self.experts_post_norm, routed)

    def _add(self, x: Array, branch: Array, post_norm: Norm | None, call: Call) -> Array:
        if post_norm:
            branch = post_norm(branch).astype(x.dtype)
        # Without the barrier cuBLAS adds the branch in place, to a copy of `x`, which the backward pass still needs.
        branch = lax.optimization_barrier(branch)
        if self.residual_scale != 1:
            branch = branch.astype(jnp.float32) * self.residual_scale
        return x + call.dropout(branch.astype(x.dtype), self.dropout)


class LayerInput(nnx.Module):
    """A branch in which the stream gates the block's own embedding of the token."""

    def __init__(self, arch: Architecture) -> None:
        self.gate = Linear(arch.width, arch.layer_input_width, use_bias=False, std=parts.STD)
        self.out = Linear(arch.layer_input_width, arch.width, use_bias=False, std=parts.STD)
        self.activation = parts.ACTIVATIONS[arch.activation]

    def __call__(self, x: Array, inputs: Array, call: Call) -> Array:
        own = lax.dynamic_index_in_dim(inputs, call.layer, 2, keepdims=False)
        return self.out(own.astype(jnp.float32) * self.activation(self.gate(x, call).astype(jnp.float32)), call)


def _normed(norm: Norm | None, x: Array) -> Array:
    return norm(x) if norm else x
