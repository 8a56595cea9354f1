"""The families of the built-in GPT. Each is one record: its blocks' traits, and Hugging Face's names for its parts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

FamilyName = Literal["gpt2", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma3", "smollm3"]


@dataclass(frozen=True)
class Traits:
    """What a family fixes. All else about a model is a setting. The defaults are Llama's."""

    rotary: bool = True  # or else a table of positions is learned
    layer_norm: bool = False  # or else RMSNorm
    norm_offset: float = 0.0  # a norm multiplies by this plus its scale
    post_norms: bool = False  # each branch is normalized again before it joins the residual stream
    scaled_embedding: bool = False  # by the square root of the width
    gated: bool = True  # the MLP has a gate
    qkv_bias: bool = False
    other_biases: bool = False  # on attention's output and in a dense MLP


@dataclass(frozen=True)
class Family:
    """A preset for training from scratch, and the form that its models take on Hugging Face.

    Attributes:
      model_type, class_name: as config.json gives them.
      blanks: the value of each setting that is left unset, where it is not Llama's.
      keys: for each setting, its key in config.json and what transformers assumes without it.
      modules: for each of our modules, its name in the safetensors. Blocks' modules are named from the block.
      aliases: other names that transformers takes for a key.
      fixed: keys that change what the model computes, with the values that jaxhp implements. Export writes the first.
      dropouts: the setting that export writes under each key. Import ignores them.
      window_switch: the key that must be true for `sliding_window` to apply.
      layer_windows: whether a layer has the window, given config.json, if that has no `layer_types`. None for a
        family whose layers are all alike.
    """

    model_type: str
    class_name: str
    keys: Mapping[str, tuple[str, Any]]
    modules: Mapping[str, str]
    traits: Traits = Traits()
    blanks: Mapping[str, Any] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    fixed: Mapping[str, tuple] = field(default_factory=dict)
    dropouts: Mapping[str, str] = field(default_factory=lambda: {"attention_dropout": "attention_dropout"})
    window_switch: str | None = None
    layer_windows: Callable[[Mapping[str, Any], int], bool] | None = None
    body: str = "model."  # the prefix of every tensor but the output layer's
    blocks: str = "layers"
    transposed: bool = True  # kernels are stored as [output, input]


def _keys(like: Mapping[str, tuple[str, Any]], **assumed: Any) -> dict[str, tuple[str, Any]]:
    """The keys of another family, with other assumed values."""
    return {setting: (key, assumed.get(setting, value)) for setting, (key, value) in like.items()}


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
        "attn.query": "attn.c_attn",  # modules of one name lie side by side in its tensor, in this order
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
    },
)

MISTRAL = Family(
    "mistral",
    "MistralForCausalLM",
    keys=_keys(LLAMA.keys, kv_heads=8, mlp_width=14336, max_context=131072)
    | {"sliding_window": ("sliding_window", 4096)},
    fixed={"layer_types": (None,)},
    modules=LLAMA.modules,
)

MIXTRAL = Family(
    "mixtral",
    "MixtralForCausalLM",
    blanks={"normalize_gates": True},
    keys=_keys(MISTRAL.keys, norm_eps=1e-5, rope_theta=1e6, sliding_window=None)
    | {"experts": ("num_local_experts", 8), "experts_per_token": ("num_experts_per_tok", 2)},
    aliases={"num_experts": "num_local_experts"},
    fixed={"router_jitter_noise": (0.0,)},
    modules={
        **LLAMA.modules,
        "mlp.router": "block_sparse_moe.gate",
        "mlp.gate": "block_sparse_moe.experts.{expert}.w1",
        "mlp.down": "block_sparse_moe.experts.{expert}.w2",
        "mlp.up": "block_sparse_moe.experts.{expert}.w3",
    },
)

QWEN2 = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    traits=Traits(qkv_bias=True),
    keys=_keys(MISTRAL.keys, kv_heads=32, mlp_width=22016, max_context=32768, vocab=151936),
    window_switch="use_sliding_window",
    layer_windows=lambda config, layer: layer >= config.get("max_window_layers", 28),
    modules=LLAMA.modules,
)

QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    class_name="Qwen3ForCausalLM",
    traits=Traits(),
    blanks={"qk_norm": True},
    keys=_keys(QWEN2.keys, head_width=128),
    fixed={"attention_bias": (False,)},
)

QWEN3_MOE = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    blanks={"qk_norm": True},
    keys=_keys(QWEN2.keys, layers=24, width=2048, kv_heads=4)
    | {
        "mlp_width": ("moe_intermediate_size", 768),
        "experts": ("num_experts", 128),
        "experts_per_token": ("num_experts_per_tok", 8),
        "normalize_gates": ("norm_topk_prob", False),
    },
    aliases={"num_local_experts": "num_experts"},
    fixed={"attention_bias": (False,), "decoder_sparse_step": (1,), "mlp_only_layers": ([], None)},
    window_switch="use_sliding_window",
    modules={
        **LLAMA.modules,
        "mlp.router": "mlp.gate",
        "mlp.gate": "mlp.experts.{expert}.gate_proj",
        "mlp.up": "mlp.experts.{expert}.up_proj",
        "mlp.down": "mlp.experts.{expert}.down_proj",
    },
)

GEMMA3 = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    traits=Traits(norm_offset=1.0, post_norms=True, scaled_embedding=True),
    blanks={"qk_norm": True, "activation": "gelu_tanh", "window_pattern": "SSSSSF"},
    keys=_keys(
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
    layer_windows=lambda config, layer: (layer + 1) % config.get("sliding_window_pattern", 6) > 0,
    modules={
        **LLAMA.modules,
        "attn_post_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_post_norm": "post_feedforward_layernorm",
    },
)  # fmt: skip

SMOLLM3 = Family(
    "smollm3",
    "SmolLM3ForCausalLM",
    blanks={"rope_pattern": "RRRN"},
    keys=_keys(
        LLAMA.keys, layers=36, width=2048, heads=16, kv_heads=4, max_context=32768, vocab=128256, rope_theta=2e6,
        tie_embeddings=True, padding_token=128004,
    )
    | {"rope_pattern": ("no_rope_layers", None)},
    fixed={**LLAMA.fixed, "use_sliding_window": (False,)},
    modules=LLAMA.modules,
)  # fmt: skip

FAMILIES: dict[FamilyName, Family] = {
    "gpt2": GPT2,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "mixtral": MIXTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
    "gemma3": GEMMA3,
    "smollm3": SMOLLM3,
}
