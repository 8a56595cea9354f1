"""Llama, and the families that differ little from it."""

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

LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    keys={
        "layers": ("num_hidden_layers", 32),
        "width": ("hidden_size", 4096),
        "heads": ("num_attention_heads", 32),
        "kv_heads": ("num_key_value_heads", None),
        "head_width": ("head_dim", None),
        "mlp_width": ("intermediate_size", 11008),
        "activation": ("hidden_act", "silu"),
        "max_context": ("max_position_embeddings", 2048),
        "vocab": ("vocab_size", 32000),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "rope_theta": ("rope_theta", 10000.0),
        "tie_embeddings": ("tie_word_embeddings", False),
        "padding_token": ("pad_token_id", None),
    },
    fixed={"attention_bias": (False,), "mlp_bias": (False,)},
    modules={
        "tokens": "embed_tokens",
        "final_norm": "norm",
        "attn_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
        "attn.query": "self_attn.q_proj",
        "attn.key": "self_attn.k_proj",
        "attn.value": "self_attn.v_proj",
        "attn.out": "self_attn.o_proj",
        "attn.query_norm": "self_attn.q_norm",
        "attn.key_norm": "self_attn.k_norm",
        "mlp.gate": "mlp.gate_proj",
        "mlp.up": "mlp.up_proj",
        "mlp.down": "mlp.down_proj",
        "mlp.router": "mlp.gate",
    },
)

MISTRAL = Family(
    "mistral",
    "MistralForCausalLM",
    wrapper="mistral3",
    keys=keys_like(LLAMA.keys, kv_heads=8, mlp_width=14336, max_context=131072)
    | {"sliding_window": ("sliding_window", 4096)},
    fixed={"layer_types": (None,)},
    modules=LLAMA.modules,
)

MIXTRAL = Family(
    "mixtral",
    "MixtralForCausalLM",
    blanks={"normalize_gates": True},
    keys=keys_like(MISTRAL.keys, norm_eps=1e-5, rope_theta=1e6, sliding_window=None)
    | {"experts": ("num_local_experts", 8), "experts_per_token": ("num_experts_per_tok", 2)},
    aliases={"num_experts": "num_local_experts"},
    fixed={"router_jitter_noise": (0.0,)},
    modules=LLAMA.modules,
    experts=ExpertNames(
        singly={
            "router": "block_sparse_moe.gate",
            "gate": "block_sparse_moe.experts.{expert}.w1",
            "down": "block_sparse_moe.experts.{expert}.w2",
            "up": "block_sparse_moe.experts.{expert}.w3",
        },
        in_peft=True,
    ),
)

MINISTRAL3 = Family(
    "ministral3",
    "Ministral3ForCausalLM",
    wrapper="mistral3",
    keys=keys_like(
        MISTRAL.keys, layers=34, head_width=128, max_context=262144, vocab=131072, norm_eps=1e-5, padding_token=11,
        sliding_window=None,
    ),
    rope={
        "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384,
        "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
    },
    modules=LLAMA.modules,
)  # fmt: skip


def _rope_pattern(config: Json) -> str:
    """Despite its name, `no_rope_layers` has a 1 for each layer that has rotary positions."""
    layers, interval = config["num_hidden_layers"], config.get("no_rope_layer_interval", 4)
    has_rope = config.get("no_rope_layers") or [(layer + 1) % interval for layer in range(layers)]
    return "".join("R" if has else "N" for has in has_rope[:layers])


SMOLLM3 = Family(
    "smollm3",
    "SmolLM3ForCausalLM",
    blanks={"rope_pattern": "RRRN"},
    keys=keys_like(
        LLAMA.keys, layers=36, width=2048, heads=16, kv_heads=4, max_context=32768, vocab=128256, rope_theta=2e6,
        tie_embeddings=True, padding_token=128004,
    ),
    derived={
        "rope_pattern": Derived(
            _rope_pattern, lambda arch: {"no_rope_layers": [int(bool(block.rope)) for block in arch.blocks]}
        )
    },
    fixed={**LLAMA.fixed, "use_sliding_window": (False,)},
    modules=LLAMA.modules,
)  # fmt: skip

OLMO3 = Family(
    "olmo3",
    "Olmo3ForCausalLM",
    traits=Traits(pre_norms=False, post_norms=True, qk_norm_across_heads=True),
    blanks={"qk_norm": True, "window_pattern": "SSSF"},
    keys=keys_like(
        MISTRAL.keys, kv_heads=None, mlp_width=11008, max_context=2048, vocab=50304, norm_eps=1e-5, rope_theta=5e5,
        padding_token=1,
    ),
    fixed={"attention_bias": (False,)},
    layer_type=full_every(4),
    rope={FULL: {}, SLIDING: {"rope_theta": 5e5}},
    modules={
        **{ours: theirs for ours, theirs in LLAMA.modules.items() if ours not in ("attn_norm", "mlp_norm")},
        "attn_post_norm": "post_attention_layernorm",
        "mlp_post_norm": "post_feedforward_layernorm",
    },
)  # fmt: skip

GRANITE = Family(
    "granite",
    "GraniteForCausalLM",
    keys={
        **LLAMA.keys,
        "embedding_scale": ("embedding_multiplier", 1.0),
        "residual_scale": ("residual_multiplier", 1.0),
        "logit_divisor": ("logits_scaling", 1.0),
    },
    derived={
        "score_width": Derived(
            lambda config: config.get("attention_multiplier", 1.0) ** -2,
            lambda arch: {"attention_multiplier": arch.score_width**-0.5},
        )
    },
    fixed=LLAMA.fixed,
    modules=LLAMA.modules,
)

FAMILIES = LLAMA, MISTRAL, MIXTRAL, SMOLLM3, MINISTRAL3, OLMO3, GRANITE
