"""From Hugging Face's config.json to the `model.` settings, by the records in `config.families`."""

from jaxhp.base.config.families import FAMILIES
from jaxhp.base.config.families.record import FULL, LINEAR, SLIDING, Family
from jaxhp.base.config.flat import Flat, build
from jaxhp.base.errors import InputError
from jaxhp.base.files.hub import JsonObject
from jaxhp.models.hf.refusal import Unimplemented, require
from jaxhp.models.hf.rope import read_rope

ACTIVATIONS = {  # export writes the first name of each
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
}
# What any family's config may ask for, and jaxhp lacks.
_UNIMPLEMENTED = "pruned_heads", "rope_interleaved", "transformers_weights", "configuration_files"
_OF_THE_WHOLE = "dtype", "torch_dtype", "original_dtype", "eos_token_id", "tie_word_embeddings", "quantization_config"


def text_part(config: JsonObject) -> JsonObject:
    """The config of the language model alone, where it comes with others for images or sound."""
    held = [family for family in FAMILIES.values() if family.wrapper and family.wrapper == config.get("model_type")]
    if not held or not isinstance(text := config.get("text_config"), dict):
        return config
    family = next((one for one in held if one.model_type == text.get("model_type")), held[0])
    outer = {key: config[key] for key in _OF_THE_WHOLE if config.get(key) is not None}
    if text.get("tie_word_embeddings") is False:  # transformers saves Mistral 3 as tied, even with a head of its own
        outer["tie_word_embeddings"] = False
    return {"model_type": family.model_type} | text | outer | {"architectures": [family.class_name]}


def half_dtype(config: JsonObject) -> str | None:
    """The half precision that a model was saved or trained in. jaxhp's wider exports record it."""
    dtypes = (config.get(key) for key in ("dtype", "torch_dtype", "original_dtype"))
    assumed = "bfloat16" if config.get("quantization_config") else None  # gpt-oss names none
    return min((dtype for dtype in dtypes if dtype in ("bfloat16", "float16")), default=assumed)


def settings_from(config: JsonObject, model: str) -> Flat:
    """Returns the `model.` settings that a config.json describes, and `precision.compute` if that is bfloat16.

    A feature that jaxhp lacks is refused by name: ignoring it would give a model that is quietly wrong.
    """
    config = text_part(config)
    try:
        arch = _read(config)
    except Unimplemented as error:
        raise InputError(f"{model}: {error}") from None
    except (TypeError, AttributeError, LookupError, ArithmeticError) as error:
        raise InputError(f"{model}: its config.json holds a value of the wrong kind ({error}).") from None
    settings = {f"model.{key}": value for key, value in arch.items() if value is not None}
    if half_dtype(config) == "bfloat16":
        settings["precision.compute"] = "bfloat16"
    return settings


def _read(config: JsonObject) -> Flat:
    families = {family.model_type: family for family in FAMILIES.values()}
    require("model_type", config.get("model_type", "missing"), *families)
    family = families[config["model_type"]]
    config = config | {key: config[alias] for alias, key in family.aliases.items() if alias in config}
    _require_implemented(config, family)
    config = dict(family.keys.values()) | config

    arch = {"family": family.name} | {ours: config[theirs] for ours, (theirs, _) in family.keys.items()}
    if "activation" in arch:
        require(family.keys["activation"][0], arch["activation"], *ACTIVATIONS)
        arch["activation"] = ACTIVATIONS[arch["activation"]]
    sizes = build({f"model.{key}": arch[key] for key in ("layers", "max_context", "vocab")}).model  # checks them
    arch["context"] = sizes.max_context
    if arch.get("padding_token"):
        arch["padding_token"] %= sizes.vocab  # PyTorch counts a negative one from the end
    if family.traits.rotary:
        arch |= read_rope(config, family, arch)
    try:
        arch |= {ours: derived.read(config) for ours, derived in family.derived.items()}
    except ValueError as error:
        raise Unimplemented(f"{error}.") from None
    arch |= _read_layers(config, family, arch) | _read_experts(config, arch)
    return arch | {key: _shortest(pattern) for key, pattern in arch.items() if key.endswith("_pattern")}


def _require_implemented(config: JsonObject, family: Family) -> None:
    for key, implemented in {**family.fixed, "is_causal": (True, None)}.items():
        require(key, config.get(key, implemented[0]), *implemented)
    for key in *_UNIMPLEMENTED, *([] if "full_head_width" in family.settings else ["per_layer_config"]):
        require(key, config.get(key) or None, None)
    if quantized := config.get("quantization_config"):
        require("quantization_config", quantized.get("quant_method", quantized), "mxfp4", "fp8")


def _read_layers(config: JsonObject, family: Family, arch: Flat) -> Flat:
    """Which have a sliding window, and which the delta rule."""
    none = dict.fromkeys(("sliding_window", "window_rope_theta"))
    if "sliding_window" not in arch:
        require("sliding_window", config.get("sliding_window") or None, None)
    if "delta_pattern" in family.settings:
        return {"delta_pattern": _pattern(config, family, {LINEAR: "D", FULL: "A"})}
    if not arch.get("sliding_window") or (family.window_switch and not config.get(family.window_switch)):
        return none
    if not family.layer_type:
        return {}
    pattern = _pattern(config, family, {SLIDING: "S", FULL: "F"})
    return {"window_pattern": pattern} if "S" in pattern else none


def _pattern(config: JsonObject, family: Family, letters: dict[str, str]) -> str:
    for kind in (types := family.layer_types(config)):
        require("layer_types", kind, *letters)
    return "".join(letters[kind] for kind in types)


def _read_experts(config: JsonObject, arch: Flat) -> Flat:
    if not arch.get("experts"):
        return {"experts": 0}
    # Transformers adds a balancing loss only if asked. It sums over a token's choices, and averages over the layers.
    weight = config.get("router_aux_loss_coef", 0.001) if config.get("output_router_logits") else 0
    return {"balance_weight": weight * arch["experts_per_token"] / arch["layers"]}


def _shortest(pattern: str) -> str:
    """The shortest text that gives `pattern` when it is repeated."""
    starts = (pattern[:length] for length in range(1, len(pattern) + 1))
    return next((start for start in starts if (start * len(pattern)).startswith(pattern)), pattern)
