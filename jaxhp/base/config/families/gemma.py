"""Gemma 3 and Gemma 4."""

from dataclasses import replace
from typing import Any

from jaxhp.base.config.families.llama import LLAMA, MISTRAL
from jaxhp.base.config.families.record import (
    FULL,
    SLIDING,
    Derived,
    ExpertNames,
    Family,
    Json,
    Traits,
    full_every,
    keys_like,
)

GEMMA3 = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    wrapper="gemma3",
    traits=Traits(norm_offset=1.0, post_norms=True, scaled_embedding=True),
    blanks={"qk_norm": True, "activation": "gelu_tanh", "window_pattern": "SSSSSF"},
    keys=keys_like(
        MISTRAL.keys, layers=26, width=2304, heads=8, kv_heads=4, head_width=256, mlp_width=9216, vocab=262208,
        rope_theta=1e6, tie_embeddings=True, padding_token=0,
    )
    | {
        "score_width": ("query_pre_attn_scalar", 256),
        "activation": ("hidden_activation", "gelu_pytorch_tanh"),
        "window_rope_theta": ("rope_local_base_freq", 1e4),
    },
    fixed={
        "attention_bias": (False,),
        "attn_logit_softcapping": (None,),
        "final_logit_softcapping": (None,),
        "use_bidirectional_attention": (False, None),
    },
    layer_type=full_every(6, key="sliding_window_pattern"),
    rope={FULL: {}, SLIDING: {}},
    modules={
        **LLAMA.modules,
        "attn_post_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_post_norm": "post_feedforward_layernorm",
    },
)  # fmt: skip


def _of_full_layers(config: Json) -> Json:
    """The keys that the layers with no window override. Older files name them `global`."""
    if "per_layer_config" not in config:
        kv_heads = config.get("num_global_key_value_heads") if config["attention_k_eq_v"] else None
        return {"head_dim": config.get("global_head_dim", 512), "num_key_value_heads": kv_heads}
    given = {int(layer): keys for layer, keys in (config["per_layer_config"] or {}).items() if keys}
    full = [layer for layer, kind in enumerate(GEMMA4.layer_types(config)) if kind == FULL]
    keys = given.get(full[0], {})
    if given not in ({}, dict.fromkeys(full, keys)) or keys.keys() - {"head_dim", "num_key_value_heads"}:
        raise ValueError("per_layer_config may give only the full layers another head_dim and num_key_value_heads")
    return keys


def _for_full_layers(arch: Any) -> Json:
    keys = {"head_dim": arch.full_head_width, "num_key_value_heads": arch.full_kv_heads}
    return {"per_layer_config": {str(layer): keys for layer, block in enumerate(arch.blocks) if not block.window}}


def _layer_input_width(config: Json) -> int:
    width = config.get("hidden_size_per_layer_input", 256)
    if width and config.get("vocab_size_per_layer_input", 262144) != config["vocab_size"]:
        raise ValueError("vocab_size_per_layer_input differs from vocab_size, which jaxhp does not implement")
    return width


def _if_experts(key: str, setting: str) -> Derived:
    return Derived(
        lambda config: config.get(key) if config.get("enable_moe_block") else None,
        lambda arch: {"enable_moe_block": True, key: getattr(arch, setting)} if arch.experts else {},
    )


GEMMA4 = Family(
    "gemma4_text",
    "Gemma4ForCausalLM",
    wrapper="gemma4",
    traits=Traits(
        proportional_rope=True, scaled_embedding=True, post_norms=True, layer_gain=True, ends_full=True,
        value_norm=True, router="normed", experts_beside=True,
    ),
    blanks={**GEMMA3.blanks, "score_width": 1, "rope_share": 0.25, "normalize_gates": True},
    keys=keys_like(GEMMA3.keys, "score_width", "window_rope_theta", layers=30, vocab=262144, sliding_window=512)
    | {
        "keys_as_values": ("attention_k_eq_v", False),
        "shared_kv_layers": ("num_kv_shared_layers", 0),
        "double_mlp": ("use_double_wide_mlp", False),
        "logit_cap": ("final_logit_softcapping", None),
    },
    derived={
        "full_head_width": Derived(lambda config: _of_full_layers(config).get("head_dim"), _for_full_layers),
        "full_kv_heads": Derived(lambda config: _of_full_layers(config).get("num_key_value_heads"), _for_full_layers),
        "layer_input_width": Derived(
            _layer_input_width,
            lambda arch: {
                "hidden_size_per_layer_input": arch.layer_input_width, "vocab_size_per_layer_input": arch.vocab
            },
        ),
        "experts": _if_experts("num_experts", "experts"),
        "experts_per_token": _if_experts("top_k_experts", "experts_per_token"),
        "expert_width": _if_experts("moe_intermediate_size", "expert_width"),
    },
    fixed={"attention_bias": (False,), "use_bidirectional_attention": (None, "vision")},
    layer_type=full_every(6),
    rope={
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        SLIDING: {"rope_theta": 1e4},
    },
    modules={
        **GEMMA3.modules,
        "layer_inputs.tokens": "embed_tokens_per_layer",
        "layer_inputs.projection": "per_layer_model_projection",
        "layer_inputs.norm": "per_layer_projection_norm",
        "input.gate": "per_layer_input_gate",
        "input.out": "per_layer_projection",
        "input_post_norm": "post_per_layer_input_norm",
        "dense_post_norm": "post_feedforward_layernorm_1",
        "experts_norm": "pre_feedforward_layernorm_2",
        "experts_post_norm": "post_feedforward_layernorm_2",
        "experts.router": "router.proj",
    },
    tensors={
        "gain.value": "layer_scalar",
        "experts.router.scale": "router.scale",
        "experts.router.expert_scale": "router.per_expert_scale",
    },
    experts=ExpertNames("experts"),
    untouched=r".*\.self_attn\.[kv]_(proj|norm)\.weight",  # of the layers that reuse keys and values
)  # fmt: skip

GEMMA4_UNIFIED = replace(
    GEMMA4,
    model_type="gemma4_unified_text",
    class_name="Gemma4UnifiedForCausalLM",
    wrapper="gemma4_unified",
    keys=keys_like(GEMMA4.keys, max_context=262144, sliding_window=1024),
    derived={setting: GEMMA4.derived[setting] for setting in ("full_head_width", "full_kv_heads")},
)

FAMILIES = GEMMA3, GEMMA4, GEMMA4_UNIFIED
