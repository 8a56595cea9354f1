"""The GPT (Radford et al., 2019), with the traits of its family (`config.families`). It is a `Model` like any other."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxhp.base.config.flat import Flat, build
from jaxhp.core.protocols import Call, Model, TokenOutput
from jaxhp.layers import Linear, Logits, PerExample, PositionEmbedding, RMSNorm, TokenEmbedding
from jaxhp.models.architecture import Architecture
from jaxhp.models.block import INPUTS, RESIDUAL, Block, Stream, keys_name
from jaxhp.models.parts import STD, norm
from jaxhp.models.resolve import resolve_architecture


class GPT(Model):
    """Building one allocates nothing: a run draws its weights by their names, or a checkpoint gives them.

    Args:
      attend, mlp: a user's, as in `CustomGPT`.
      rngs: for that `mlp`.
    """

    splits_positions = True

    def __init__(
        self,
        arch: Architecture,
        attend: Callable[..., Array] | None = None,
        mlp: Callable[[int, Any], nnx.Module] | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.tokens = TokenEmbedding(arch.vocab, arch.width, padding_token=arch.padding_token, std=STD)
        self.positions = None if arch.traits.rotary else PositionEmbedding(arch.max_context, arch.width, std=STD)
        self.layer_inputs = LayerInputs(arch) if arch.layer_input_width else None
        blocks = [Block(arch, one, attend, PerExample(mlp(arch.width, rngs)) if mlp else None) for one in arch.blocks]
        self.blocks = nnx.List(blocks)  # type: ignore[assignment, arg-type]
        self.final_norm = norm(arch)
        self.head = None if arch.tie_embeddings else TokenEmbedding(arch.vocab, arch.width, std=STD)
        self.output = Logits(arch.logit_cap)
        self.embedding_scale = arch.width**0.5 if arch.traits.scaled_embedding else arch.embedding_scale
        self.logit_divisor, self.dropout = arch.logit_divisor, arch.dropout
        keeping = (one for one in arch.blocks if one.sharing == "keeps")
        self.kept_keys = tuple((keys_name(one), one.kv_heads, 2 * one.head_width) for one in keeping)

    def embed(self, tokens: Array, call: Call) -> Stream:
        x = self.tokens(tokens, call)
        if self.embedding_scale != 1:
            x = x * self.embedding_scale
        if self.positions:
            x = x + self.positions(call)
        stream = {name: jnp.zeros_like(x, shape=(*x.shape[:2], *sizes)) for name, *sizes in self.kept_keys}
        if self.layer_inputs:
            stream[INPUTS] = self.layer_inputs(tokens, x, call)
        return stream | {RESIDUAL: call.dropout(x, self.dropout)}

    def read_out(self, stream: Stream, call: Call) -> TokenOutput:
        x = self.final_norm(stream[RESIDUAL])
        return self.output(x if self.logit_divisor == 1 else x / self.logit_divisor, self.head or self.tokens, call)


class LayerInputs(nnx.Module):
    """Gemma 4's embedding of a token for each block: rows of a second table, and a projection of the first."""

    def __init__(self, arch: Architecture) -> None:
        self.width, every = arch.layer_input_width, arch.layers * arch.layer_input_width
        self.tokens = TokenEmbedding(arch.vocab, every, padding_token=arch.padding_token, std=STD)
        self.projection = Linear(arch.width, every, use_bias=False, std=STD)
        self.norm = RMSNorm(self.width, arch.norm_eps)

    def __call__(self, tokens: Array, x: Array, call: Call) -> Array:
        """`[example, position, layer, channel]`."""
        shape = *x.shape[:2], -1, self.width
        projected = self.projection(x, call).astype(jnp.float32).reshape(shape) * x.shape[-1] ** -0.5
        return (self.norm(projected) + self.tokens(tokens, call).reshape(shape) * self.width**0.5) * 2**-0.5


def types_of(arch: Architecture) -> dict[str, jax.ShapeDtypeStruct]:
    """Each parameter's, by name."""
    state = nnx.to_flat_state(nnx.state(GPT(arch), nnx.Param))
    return {".".join(map(str, path)): parameter.get_raw_value() for path, parameter in state}


def types_for(settings: Flat) -> dict[str, jax.ShapeDtypeStruct]:
    return types_of(resolve_architecture(build(settings).model, None))
