"""The GPT: GPT-2's blocks (Radford et al., 2019) or Llama's (Touvron et al., 2023)."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jaxhp.config.architecture import Architecture
from jaxhp.model.attention import Attention
from jaxhp.model.context import Context, Site
from jaxhp.model.layers import INIT_STD
from jaxhp.model.logits import Logits
from jaxhp.model.mlp import MLP, Experts
from jaxhp.model.norms import LayerNorm, Norm, RMSNorm
from jaxhp.model.vocabulary import PositionEmbedding, TokenEmbedding
from jaxhp.precision.policy import FLOAT32


def _norm(shape: Architecture) -> Norm:
    return (LayerNorm if shape.family == "gpt2" else RMSNorm)(shape.width, shape.norm_eps)


class Block(nnx.Module):
    def __init__(self, shape: Architecture) -> None:
        out_std = INIT_STD / (2 * shape.layers) ** 0.5  # so that the stream's variance does not grow with depth
        self.attn_norm = _norm(shape)
        self.attn = Attention(shape, out_std)
        self.mlp_norm = _norm(shape)
        self.mlp = (Experts if shape.experts else MLP)(shape, out_std)
        self.dropout = shape.dropout

    def __call__(self, x: Array, context: Context) -> Array:
        x = self._add(x, self.attn(self.attn_norm(x), context), context, Site.AFTER_ATTENTION)
        return self._add(x, self.mlp(self.mlp_norm(x), context), context, Site.AFTER_MLP)

    def _add(self, x: Array, branch: Array, context: Context, site: Site) -> Array:
        # Without the barrier cuBLAS adds the branch in place, to a copy of `x`, which the backward pass still needs.
        return x + context.dropout(lax.optimization_barrier(branch).astype(x.dtype), self.dropout, site)


class GPT(nnx.Module):
    """Building one allocates nothing: `layers.bind` gives it values, whole or a device's shards."""

    def __init__(self, shape: Architecture, logits: np.dtype = FLOAT32) -> None:
        self.tokens = TokenEmbedding(shape.vocab, shape.width)
        self.positions = PositionEmbedding(shape.max_context, shape.width) if shape.family == "gpt2" else None
        self.blocks = nnx.List([Block(shape) for _ in range(shape.layers)])
        self.final_norm = _norm(shape)
        self.head = None if shape.tie_embeddings else TokenEmbedding(shape.vocab, shape.width)
        self.output = Logits(shape.vocab, logits)
        self.dropout = shape.dropout

    def __call__(self, tokens: Array) -> Array:
        """Float32 logits for `[batch, position]` tokens, without dropout."""
        x = self.embed(tokens, Context())
        for block in self.blocks:
            x = block(x, Context())
        return self.logits(x)

    def embed(self, tokens: Array, context: Context, dtype: DTypeLike = jnp.float32) -> Array:
        x = self.tokens(tokens, context.stream)
        if self.positions:
            x = x + self.positions(context.start + context.stream.positions(x.shape[1]))[None]
        return context.dropout(x, self.dropout, Site.EMBEDDING).astype(dtype)

    def logits(self, x: Array) -> Array:
        return self.output(self.final_norm(x), (self.head or self.tokens).table)

    def loss(self, x: Array, targets: Array, weights: Array, context: Context) -> Array:
        table = (self.head or self.tokens).table
        return self.output.cross_entropy(self.final_norm(x), table, targets, weights, context.stream)
