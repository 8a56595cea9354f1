"""The public layers, as an `Architecture` asks for them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array

from jaxhp.base.errors import InputError
from jaxhp.layers import (
    MLP,
    Attention,
    ClampedSwiGLU,
    Experts,
    GatedDeltaNet,
    GroupedRouter,
    LatentAttention,
    LayerNorm,
    NormedRouter,
    RMSNorm,
    Router,
)
from jaxhp.models.architecture import Architecture, BlockShape

STD = 0.02  # of the initial matrices
ACTIVATIONS: dict[str, Any] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "clamped_swiglu": ClampedSwiGLU(),
}

Norm = LayerNorm | RMSNorm


def norm(arch: Architecture) -> Norm:
    if arch.traits.layer_norm:
        return LayerNorm(arch.width, arch.norm_eps)
    return RMSNorm(arch.width, arch.norm_eps, arch.traits.norm_offset)


def attention(
    arch: Architecture, shape: BlockShape, attend: Callable[..., Array] | None
) -> Attention | LatentAttention:
    traits = arch.traits
    if attend and (traits.sinks or shape.mixer == "latent"):
        raise InputError(f"a CustomGPT's attention cannot take the place of {arch.family}'s. Choose another family.")
    common: dict[str, Any] = _deviations(arch) | {
        "head_width": shape.head_width,
        "rope": shape.rope,
        "window": shape.window,
        "score_width": arch.score_width,
        "dropout_rate": 0.0 if attend else arch.attention_dropout,
    }
    if shape.mixer == "latent":
        return LatentAttention(
            arch.width,
            arch.heads,
            latent_width=arch.latent_width,
            query_width=arch.latent_query_width,
            rope_width=arch.rope_width,
            value_width=arch.value_width,
            **common,
        )
    return Attention(
        arch.width,
        arch.heads,
        causal=attend is None,
        kv_heads=shape.kv_heads,
        qk_norm=arch.qk_norm and (arch.norm_eps, traits.norm_offset),
        norm_across_heads=traits.qk_norm_across_heads,
        value_norm=arch.norm_eps if traits.value_norm else None,
        keys=shape.sharing != "reuses",
        values=not shape.keys_as_values,
        gated=traits.gated_attention,
        sinks=traits.sinks,
        attend=attend,
        use_bias=traits.qkv_bias,
        out_bias=traits.other_biases,
        **common,
    )


def delta(arch: Architecture) -> GatedDeltaNet:
    return GatedDeltaNet(
        arch.width,
        arch.delta_heads,
        key_heads=arch.delta_key_heads,
        key_width=arch.delta_key_width,
        value_width=arch.value_width,
        taps=arch.delta_taps,
        eps=arch.norm_eps,
        **_deviations(arch),
    )


def mlp(arch: Architecture, hidden: int) -> MLP:
    return MLP(arch.width, hidden, use_bias=arch.traits.other_biases, **_as_any_mlp(arch))


def experts(arch: Architecture) -> Experts:
    return Experts(
        arch.width,
        arch.expert_width,
        experts=arch.experts,
        per_token=arch.experts_per_token,
        use_bias=arch.traits.expert_biases,
        normalize_gates=arch.normalize_gates,
        router=_router(arch),
        shared=arch.shared_width,
        shared_gate=arch.traits.shared_gate,
        capacity_factor=arch.capacity_factor,
        balance_weight=arch.balance_weight,
        **_as_any_mlp(arch),
    )


def _router(arch: Architecture) -> Router | None:
    match arch.traits.router:
        case "grouped":
            groups = {"groups": arch.expert_groups, "groups_per_token": arch.groups_per_token}
            return GroupedRouter(arch.width, arch.experts, scale=arch.gate_scale, rngs=None, **groups)
        case "normed":
            return NormedRouter(arch.width, arch.experts, arch.norm_eps)
    return None


def _as_any_mlp(arch: Architecture) -> dict[str, Any]:
    return {"activation": ACTIVATIONS[arch.activation], "gated": arch.traits.gated} | _deviations(arch)


def _deviations(arch: Architecture) -> dict[str, Any]:
    """What writes to the stream starts smaller, so that the stream's variance does not grow with depth."""
    return {"std": STD, "out_std": STD / (2 * arch.layers) ** 0.5}
