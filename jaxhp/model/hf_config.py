"""Between Hugging Face's config.json and the `model.` settings."""

from typing import Any

from jaxhp.config.architecture import Architecture
from jaxhp.config.flat import Flat
from jaxhp.errors import InputError

# Our setting: its key in config.json, and what transformers assumes without it.
_KEYS: dict[str, dict[str, tuple[str, Any]]] = {
    "gpt2": {
        "layers": ("n_layer", 12),
        "width": ("n_embd", 768),
        "heads": ("n_head", 12),
        "mlp_width": ("n_inner", None),
        "max_context": ("n_positions", 1024),
        "vocab": ("vocab_size", 50257),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "tie_embeddings": ("tie_word_embeddings", True),
    },
    "llama": {
        "layers": ("num_hidden_layers", 32),
        "width": ("hidden_size", 4096),
        "heads": ("num_attention_heads", 32),
        "kv_heads": ("num_key_value_heads", None),
        "mlp_width": ("intermediate_size", 11008),
        "max_context": ("max_position_embeddings", 2048),
        "vocab": ("vocab_size", 32000),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "rope_theta": ("rope_theta", 10000.0),
        "tie_embeddings": ("tie_word_embeddings", False),
    },
}
# Keys that change what the model computes, with the values that jaxhp implements. Export writes the first.
_IMPLEMENTED: dict[str, dict[str, tuple]] = {
    "gpt2": {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    "llama": {"hidden_act": ("silu", "swish"), "attention_bias": (False,), "mlp_bias": (False,)},
}
_UNIMPLEMENTED = ("quantization_config", "pruned_heads", "rope_interleaved", "sliding_window")
_CLASSES = {"gpt2": "GPT2LMHeadModel", "llama": "LlamaForCausalLM"}


def settings_from(config: dict[str, Any], model: str) -> Flat:
    """A feature that jaxhp lacks is refused by name: ignoring it would give a model that is quietly wrong."""

    def require(key: str, value: Any, *implemented: Any) -> None:
        if value not in implemented:
            known = " or ".join(repr(option) for option in implemented if option is not None) or "models without it"
            raise InputError(f"{model}: {key} is {value!r:.100}, which jaxhp does not implement. It takes {known}.")

    family = config.get("model_type", "missing")
    require("model_type", family, *_KEYS)
    for key, implemented in _IMPLEMENTED[family].items():
        require(key, config.get(key, implemented[0]), *implemented)
    for key in _UNIMPLEMENTED:
        require(key, config.get(key) or None, None)
    for key in ("rope_scaling", "rope_parameters"):  # transformers 4 and 5
        rope = config.get(key) or {}
        require(key, rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else rope, "default")
        config = config | rope
    require("partial_rotary_factor", config.get("partial_rotary_factor"), None, 1.0)

    shape = {ours: config.get(theirs, default) for ours, (theirs, default) in _KEYS[family].items()}
    if config.get("head_dim") and isinstance(shape["width"], int) and shape["heads"]:
        require("head_dim", config["head_dim"], shape["width"] // shape["heads"])
    shape |= {"family": family, "context": shape["max_context"], "experts": 0}
    return {f"model.{key}": value for key, value in shape.items() if value is not None}


def config_for(shape: Architecture, eot: int | None, start: tuple[int, ...] = ()) -> dict[str, Any]:
    if shape.experts:
        raise InputError("the model has experts, which neither of transformers' GPT-2 and Llama classes can hold.")
    dropouts = {
        "gpt2": {"embd_pdrop": shape.dropout, "attn_pdrop": shape.attention_dropout, "resid_pdrop": shape.dropout},
        "llama": {"attention_dropout": shape.attention_dropout},
    }
    return {
        "architectures": [_CLASSES[shape.family]],
        "model_type": shape.family,
        **{theirs: getattr(shape, ours) for ours, (theirs, _) in _KEYS[shape.family].items()},
        **{key: implemented[0] for key, implemented in _IMPLEMENTED[shape.family].items()},
        **dropouts[shape.family],
        "bos_token_id": start[0] if start else eot,
        "eos_token_id": eot,
        "torch_dtype": "float32",
    }
