"""The GPT (Radford et al., 2019), with the traits of its family (`config.families`)."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jaxhp.core.call import LayerCall, Site
from jaxhp.core.weights import Weight
from jaxhp.layers.attention.causal import Attention
from jaxhp.layers.attention.layer import Attend
from jaxhp.layers.dense import INIT_STD
from jaxhp.layers.experts import Experts
from jaxhp.layers.gpt_mlp import MLP
from jaxhp.layers.logits import Logits
from jaxhp.layers.norms import LayerNorm, Norm, RMSNorm
from jaxhp.layers.vocabulary import PositionEmbedding, TokenEmbedding
from jaxhp.models.architecture import Architecture


def _norm(arch: Architecture) -> Norm:
    if arch.traits.layer_norm:
        return LayerNorm(arch.width, arch.norm_eps)
    return RMSNorm(arch.width, arch.norm_eps, arch.traits.norm_offset)


class Block(nnx.Module):
    def __init__(self, arch: Architecture, layer: int, attend: Attend | None, mlp: nnx.Module | None) -> None:
        out_std = INIT_STD / (2 * arch.layers) ** 0.5  # so that the stream's variance does not grow with depth
        self.attn_norm = _norm(arch)
        self.attn = Attention(arch, layer, out_std, attend)
        self.attn_post_norm = _norm(arch) if arch.traits.post_norms else None
        self.mlp_norm = _norm(arch)
        self.mlp: Any = mlp or (Experts if arch.experts else MLP)(arch, out_std)
        self.mlp_post_norm = _norm(arch) if arch.traits.post_norms else None
        self.dropout = arch.dropout

    def __call__(self, x: Array, call: LayerCall) -> Array:
        x = self._add(x, self.attn(self.attn_norm(x), call), self.attn_post_norm, call, Site.AFTER_ATTENTION)
        return self._add(x, self.mlp(self.mlp_norm(x), call), self.mlp_post_norm, call, Site.AFTER_MLP)

    def _add(self, x: Array, branch: Array, post_norm: Norm | None, call: LayerCall, site: Site) -> Array:
        if post_norm:
            branch = post_norm(branch).astype(x.dtype)
        # Without the barrier cuBLAS adds the branch in place, to a copy of `x`, which the backward pass still needs.
        return x + call.dropout(lax.optimization_barrier(branch).astype(x.dtype), self.dropout, site)


class GPT(nnx.Module):
    """Building one allocates nothing: `parameters.bind` gives it values, whole or a device's shards.

    Args:
      attend: a user's attention.
      mlps: a user's MLP for each block.
      blocks: False leaves them out, for code that runs them itself.
    """

    def __init__(
        self,
        arch: Architecture,
        attend: Attend | None = None,
        mlps: Sequence[nnx.Module] | None = None,
        blocks: bool = True,
    ) -> None:
        self.tokens = TokenEmbedding(arch.vocab, arch.width, arch.padding_token)
        self.positions = PositionEmbedding(arch.max_context, arch.width) if not arch.traits.rotary else None
        self.blocks = nnx.List(
            [Block(arch, n, attend, mlps[n] if mlps else None) for n in range(arch.layers if blocks else 0)]
        )
        self.final_norm = _norm(arch)
        self.head = None if arch.tie_embeddings else TokenEmbedding(arch.vocab, arch.width)
        self.output = Logits(arch.vocab)
        self.embedding_scale = arch.width**0.5 if arch.traits.scaled_embedding else None
        self.dropout = arch.dropout

    def __call__(self, tokens: Array) -> Array:
        """Float32 logits for `[batch, position]` tokens, without dropout."""
        x = self.embed(tokens, LayerCall())
        for block in self.blocks:
            x = block(x, LayerCall())
        return self.logits(x)

    def embed(self, tokens: Array, call: LayerCall, dtype: DTypeLike = jnp.float32) -> Array:
        x = self.tokens(tokens, call.residual)
        if self.embedding_scale:
            x = x * self.embedding_scale
        if self.positions:
            places = call.residual.positions(x.shape[1])  # in the sequence, of the tokens that this device holds
            x = x + self.positions(call.start + places[None] if call.positions is None else call.positions[:, places])
        return call.dropout(x, self.dropout, Site.EMBEDDING).astype(dtype)

    def logits(self, x: Array) -> Array:
        return self.output(self.final_norm(x), self.table)

    @property
    def table(self) -> Weight:
        """The output layer's weights."""
        return (self.head or self.tokens).table
