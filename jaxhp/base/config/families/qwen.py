"""Qwen2, Qwen3 and Qwen3.5."""

from dataclasses import replace

from jaxhp.base.config.families.llama import LLAMA, MISTRAL
from jaxhp.base.config.families.record import FULL, LINEAR, SLIDING, ExpertNames, Family, Traits, full_every, keys_like

_SINGLY = {layer: f"mlp.experts.{{expert}}.{layer}_proj" for layer in ("gate", "up", "down")}
EXPERTS = ExpertNames(singly=_SINGLY, in_peft=True)

QWEN2 = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    traits=Traits(qkv_bias=True),
    keys=keys_like(MISTRAL.keys, kv_heads=32, mlp_width=22016, max_context=32768, vocab=151936),
    window_switch="use_sliding_window",
    layer_type=lambda config, layer: SLIDING if layer >= config.get("max_window_layers", 28) else FULL,
    modules=LLAMA.modules,
)

QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    class_name="Qwen3ForCausalLM",
    traits=Traits(),
    blanks={"qk_norm": True},
    keys=keys_like(QWEN2.keys, head_width=128),
    fixed={"attention_bias": (False,)},
)

QWEN3_MOE = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    blanks={"qk_norm": True},
    keys=keys_like(QWEN2.keys, layers=24, width=2048, kv_heads=4)
    | {
        "mlp_width": ("moe_intermediate_size", 768),
        "experts": ("num_experts", 128),
        "experts_per_token": ("num_experts_per_tok", 8),
        "normalize_gates": ("norm_topk_prob", False),
    },
    aliases={"num_local_experts": "num_experts"},
    fixed={"attention_bias": (False,), "decoder_sparse_step": (1,), "mlp_only_layers": ([], None)},
    window_switch="use_sliding_window",
    modules=LLAMA.modules,
    experts=EXPERTS,
)

QWEN3_5 = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    wrapper="qwen3_5",
    traits=Traits(norm_offset=1.0, gated_attention=True),
    blanks={"qk_norm": True, "rope_share": 0.25, "delta_pattern": "DDDA"},
    keys=keys_like(LLAMA.keys, heads=16, kv_heads=4, head_width=256, mlp_width=12288, max_context=32768, vocab=248320)
    | {
        "delta_heads": ("linear_num_value_heads", 32),
        "delta_key_heads": ("linear_num_key_heads", 16),
        "delta_key_width": ("linear_key_head_dim", 128),
        "value_width": ("linear_value_head_dim", 128),
        "delta_taps": ("linear_conv_kernel_dim", 4),
    },
    fixed={"attention_bias": (False,), "hidden_act": ("silu", "swish"), "attn_output_gate": (True,)},
    layer_type=full_every(4, LINEAR, "full_attention_interval"),
    modules={
        **LLAMA.modules,
        "delta.query": "linear_attn.in_proj_qkv",
        "delta.key": "linear_attn.in_proj_qkv",
        "delta.value": "linear_attn.in_proj_qkv",
        "delta.gate": "linear_attn.in_proj_z",
        "delta.strength": "linear_attn.in_proj_b",
        "delta.decay": "linear_attn.in_proj_a",
        "delta.norm": "linear_attn.norm",
        "delta.out": "linear_attn.out_proj",
    },
    tensors={
        "delta.query_taps": "linear_attn.conv1d.weight",
        "delta.key_taps": "linear_attn.conv1d.weight",
        "delta.value_taps": "linear_attn.conv1d.weight",
        "delta.log_rate": "linear_attn.A_log",
        "delta.decay_bias": "linear_attn.dt_bias",
    },
    untouched=r"model\.mtp\..*",
    float32=("delta.log_rate", "delta.norm.scale"),
)

QWEN3_5_MOE = replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    class_name="Qwen3_5MoeForCausalLM",
    wrapper="qwen3_5_moe",
    traits=replace(QWEN3_5.traits, shared_gate=True),
    blanks={**QWEN3_5.blanks, "normalize_gates": True},
    keys=keys_like(QWEN3_5.keys, layers=40, width=2048, kv_heads=2)
    | {
        "mlp_width": ("moe_intermediate_size", 512),
        "shared_width": ("shared_expert_intermediate_size", 512),
        "experts": ("num_experts", 256),
        "experts_per_token": ("num_experts_per_tok", 8),
    },
    modules={
        **QWEN3_5.modules,
        **{f"mlp.shared.{layer}": f"mlp.shared_expert.{layer}_proj" for layer in ("gate", "up", "down")},
        "mlp.shared_gate": "mlp.shared_expert_gate",
    },
    experts=ExpertNames(singly=_SINGLY),
)

FAMILIES = QWEN2, QWEN3, QWEN3_MOE, QWEN3_5, QWEN3_5_MOE
