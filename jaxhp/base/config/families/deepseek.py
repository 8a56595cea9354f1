"""DeepSeek-V3."""

import math
from typing import Any

from jaxhp.base.config.families.llama import LLAMA
from jaxhp.base.config.families.qwen import EXPERTS
from jaxhp.base.config.families.record import Derived, Family, Json, Traits, keys_like, rope_of, yarn_growth


def _head_width(config: Json) -> int:
    return config.get("qk_nope_head_dim", 128) + config["qk_rope_head_dim"]


def _score_width(config: Json) -> float:
    """With YaRN's `mscale_all_dim`, the scores grow by the square of an attention factor."""
    rope = rope_of(config)
    is_scaled = rope.get("rope_type", rope.get("type", "default")) != "default"
    growth = yarn_growth(rope["factor"], rope.get("mscale_all_dim") or 0) if is_scaled else 1
    return _head_width(config) / growth**4


def _mscale(arch: Any) -> Json:
    growth, factor = (arch.head_width / arch.score_width) ** 0.25 - 1, arch.rope_scaling and arch.rope_scaling.factor
    return {"rope_scaling": {"mscale_all_dim": 10 * growth / math.log(factor)}} if growth and (factor or 1) > 1 else {}


DEEPSEEK_V3 = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    traits=Traits(router="grouped"),
    keys=keys_like(
        LLAMA.keys, "head_width", layers=61, width=7168, heads=128, kv_heads=128, mlp_width=18432, max_context=4096,
        vocab=129280,
    )
    | {
        "latent_width": ("kv_lora_rank", 512),
        "rope_width": ("qk_rope_head_dim", 64),
        "value_width": ("v_head_dim", 128),
        "experts": ("n_routed_experts", 256),
        "experts_per_token": ("num_experts_per_tok", 8),
        "expert_width": ("moe_intermediate_size", 2048),
        "dense_layers": ("first_k_dense_replace", 3),
        "expert_groups": ("n_group", 8),
        "groups_per_token": ("topk_group", 4),
        "normalize_gates": ("norm_topk_prob", True),
        "gate_scale": ("routed_scaling_factor", 2.5),
    },
    derived={
        "head_width": Derived(_head_width, lambda arch: {"qk_nope_head_dim": arch.head_width - arch.rope_width}),
        "score_width": Derived(_score_width, _mscale),
        "latent_query_width": Derived(
            lambda config: config.get("q_lora_rank", 1536),
            lambda arch: {"q_lora_rank": arch.latent_query_width or None},
        ),
        "shared_width": Derived(
            lambda config: config.get("n_shared_experts", 1) * config["moe_intermediate_size"],
            lambda arch: {"n_shared_experts": max(arch.shared_width // arch.expert_width, 1)},
        ),
    },
    aliases={"num_local_experts": "n_routed_experts"},
    fixed={
        "attention_bias": (False,),
        "rope_interleave": (True,),
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "moe_layer_freq": (1,),
    },
    modules={
        **LLAMA.modules,
        "attn.query_down": "self_attn.q_a_proj",
        "attn.query_down_norm": "self_attn.q_a_layernorm",
        "attn.query_up": "self_attn.q_b_proj",
        "attn.down": "self_attn.kv_a_proj_with_mqa",
        "attn.down_norm": "self_attn.kv_a_layernorm",
        "attn.up": "self_attn.kv_b_proj",
        **{f"mlp.shared.{layer}": f"mlp.shared_experts.{layer}_proj" for layer in ("gate", "up", "down")},
    },
    tensors={"mlp.router.choice_bias": "mlp.gate.e_score_correction_bias"},
    experts=EXPERTS,
    untouched=r"model\.layers\.{layers}\..*",  # it predicts a second token
    float32=("router.choice_bias",),
)  # fmt: skip

FAMILIES = (DEEPSEEK_V3,)
