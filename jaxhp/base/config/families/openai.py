"""GPT-2 and gpt-oss."""

from jaxhp.base.config.families.llama import LLAMA, MIXTRAL
from jaxhp.base.config.families.record import ExpertNames, Family, Traits, full_every, keys_like

GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    traits=Traits(rotary=False, layer_norm=True, gated=False, qkv_bias=True, other_biases=True),
    blanks={"activation": "gelu_tanh"},
    keys={
        "layers": ("n_layer", 12),
        "width": ("n_embd", 768),
        "heads": ("n_head", 12),
        "mlp_width": ("n_inner", None),
        "activation": ("activation_function", "gelu_new"),
        "max_context": ("n_positions", 1024),
        "vocab": ("vocab_size", 50257),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "tie_embeddings": ("tie_word_embeddings", True),
    },
    aliases={
        "num_hidden_layers": "n_layer",
        "hidden_size": "n_embd",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
    },
    fixed={"scale_attn_weights": (True,), "scale_attn_by_inverse_layer_idx": (False,), "add_cross_attention": (False,)},
    dropouts={"embd_pdrop": "dropout", "attn_pdrop": "attention_dropout", "resid_pdrop": "dropout"},
    modules={
        "tokens": "wte",
        "positions": "wpe",
        "final_norm": "ln_f",
        "attn_norm": "ln_1",
        "mlp_norm": "ln_2",
        "attn.query": "attn.c_attn",
        "attn.key": "attn.c_attn",
        "attn.value": "attn.c_attn",
        "attn.out": "attn.c_proj",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    },
    body="transformer.",
    blocks="h",
    transposed=False,
)

GPT_OSS = Family(
    "gpt_oss",
    "GptOssForCausalLM",
    traits=Traits(sinks=True, qkv_bias=True, other_biases=True, expert_biases=True),
    blanks={"activation": "clamped_swiglu", "normalize_gates": True, "window_pattern": "SF"},
    keys=keys_like(
        MIXTRAL.keys, "activation", layers=36, width=2880, heads=64, head_width=64, mlp_width=2880, vocab=201088,
        rope_theta=150000.0, sliding_window=128, experts=128, experts_per_token=4,
    ),
    aliases=MIXTRAL.aliases,
    fixed={"attention_bias": (True,), "swiglu_limit": (7.0,), "swiglu_alpha": (1.702,)},
    layer_type=full_every(2),
    rope={"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096},
    modules={**LLAMA.modules, "mlp.router": "mlp.router"},
    tensors={"attn.sinks": "self_attn.sinks"},
    experts=ExpertNames(interleaved=True),
)  # fmt: skip

FAMILIES = GPT2, GPT_OSS
