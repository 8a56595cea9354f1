"""The GPT (Radford et al., 2019), with the traits of its family (`config.families`). It is a `Model` like any other."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from flax import nnx
from jax import Array, lax

from jaxhp.base.config.flat import Flat, build
from jaxhp.base.errors import InputError
from jaxhp.core.protocols import Call, Model, TokenOutput
from jaxhp.layers import (
    MLP,
    Attention,
    Experts,
    LayerNorm,
    Logits,
    PerExample,
    PositionEmbedding,
    RMSNorm,
    TokenEmbedding,
)
from jaxhp.models.architecture import Architecture, resolve_architecture

STD = 0.02  # of the initial matrices
ACTIVATIONS = {"silu": jax.nn.silu, "gelu": partial(jax.nn.gelu, approximate=False), "gelu_tanh": jax.nn.gelu}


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
        mlps = (PerExample(mlp(arch.width, rngs)) if mlp else _mlp(arch) for _ in range(arch.layers))
        self.blocks = nnx.List([Block(arch, _attention(arch, n, attend), one) for n, one in enumerate(mlps)])  # type: ignore[assignment]
        self.final_norm = _norm(arch)
        self.head = None if arch.tie_embeddings else TokenEmbedding(arch.vocab, arch.width, std=STD)
        self.output = Logits()
        self.embedding_scale = arch.width**0.5 if arch.traits.scaled_embedding else None
        self.dropout = arch.dropout

    def embed(self, tokens: Array, call: Call) -> Array:
        x = self.tokens(tokens, call)
        if self.embedding_scale:
            x = x * self.embedding_scale
        if self.positions:
            x = x + self.positions(call)
        return call.dropout(x, self.dropout)

    def read_out(self, x: Array, call: Call) -> TokenOutput:
        return self.output(self.final_norm(x), self.head or self.tokens, call)


class Block(nnx.Module):
    splits_positions = True

    def __init__(self, arch: Architecture, attention: Attention, mlp: MLP | PerExample) -> None:
        self.attn_norm, self.attn = _norm(arch), attention
        self.attn_post_norm = _norm(arch) if arch.traits.post_norms else None
        self.mlp_norm, self.mlp = _norm(arch), mlp
        self.mlp_post_norm = _norm(arch) if arch.traits.post_norms else None
        self.dropout = arch.dropout

    def __call__(self, x: Array, call: Call) -> Array:
        x = self._add(x, self.attn(self.attn_norm(x), call), self.attn_post_norm, call)
        return self._add(x, self.mlp(self.mlp_norm(x), call), self.mlp_post_norm, call)

    def _add(self, x: Array, branch: Array, post_norm: LayerNorm | RMSNorm | None, call: Call) -> Array:
        if branch.shape != x.shape:
            raise InputError(f"your mlp returns the shape {branch.shape[1:]}, but must return that of its input.")
        if post_norm:
            branch = post_norm(branch).astype(x.dtype)
        # Without the barrier cuBLAS adds the branch in place, to a copy of `x`, which the backward pass still needs.
        return x + call.dropout(lax.optimization_barrier(branch).astype(x.dtype), self.dropout)


def types_of(arch: Architecture) -> dict[str, jax.ShapeDtypeStruct]:
    """Each parameter's, by name."""
    state = nnx.to_flat_state(nnx.state(GPT(arch), nnx.Param))
    return {".".join(map(str, path)): parameter.get_raw_value() for path, parameter in state}


def types_for(settings: Flat) -> dict[str, jax.ShapeDtypeStruct]:
    return types_of(resolve_architecture(build(settings).model, None))


def _attention(arch: Architecture, layer: int, attend: Callable[..., Array] | None) -> Attention:
    window, rope = arch.attention_of(layer)
    return Attention(
        arch.width,
        arch.heads,
        causal=attend is None,
        kv_heads=arch.kv_heads,
        head_width=arch.head_width,
        rope=rope,
        window=window,
        qk_norm=arch.qk_norm and (arch.norm_eps, arch.traits.norm_offset),
        score_width=arch.score_width,
        dropout_rate=0.0 if attend else arch.attention_dropout,
        attend=attend,
        use_bias=arch.traits.qkv_bias,
        out_bias=arch.traits.other_biases,
        **_deviations(arch),
    )


def _mlp(arch: Architecture) -> MLP:
    shared: dict[str, Any] = {"activation": ACTIVATIONS[arch.activation], "gated": arch.traits.gated} | _deviations(
        arch
    )
    if not arch.experts:
        return MLP(arch.width, arch.mlp_width, use_bias=arch.traits.other_biases, **shared)
    return Experts(
        arch.width,
        arch.mlp_width,
        experts=arch.experts,
        per_token=arch.experts_per_token,
        normalize_gates=arch.normalize_gates,
        capacity_factor=arch.capacity_factor,
        balance_weight=arch.balance_weight,
        **shared,
    )


def _deviations(arch: Architecture) -> dict[str, Any]:
    """What writes to the stream starts smaller, so that the stream's variance does not grow with depth."""
    return {"std": STD, "out_std": STD / (2 * arch.layers) ** 0.5}


def _norm(arch: Architecture) -> LayerNorm | RMSNorm:
    if arch.traits.layer_norm:
        return LayerNorm(arch.width, arch.norm_eps)
    return RMSNorm(arch.width, arch.norm_eps, arch.traits.norm_offset)
