"""Between Hugging Face's config.json and the `model.` settings, by the records in `config.families`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from jaxhp.base.config.families import FAMILIES, Family, FamilyName
from jaxhp.base.config.flat import Flat, build
from jaxhp.base.errors import InputError
from jaxhp.base.files.hub import JsonObject
from jaxhp.models.architecture import Architecture, resolve_architecture

_ACTIVATIONS = {  # export writes the first name of each
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
}
_LAYER_TYPES = {"S": "sliding_attention", "F": "full_attention"}
_SCALING_KEYS = {
    "linear": {"factor": "factor"},
    "llama3": {
        "factor": "factor",
        "original_context": "original_max_position_embeddings",
        "low_freq_factor": "low_freq_factor",
        "high_freq_factor": "high_freq_factor",
    },
}
# What any family's config may ask for, and jaxhp lacks.
_UNIMPLEMENTED = (
    *("quantization_config", "pruned_heads", "rope_interleaved", "per_layer_config"),
    *("transformers_weights", "configuration_files"),
)


class _Unimplemented(Exception):
    """Its text is the middle of a sentence about a model."""


def text_part(config: JsonObject) -> JsonObject:
    """The config of the language model alone, where Gemma 3 comes with one for images."""
    if config.get("model_type") != "gemma3" or not isinstance(config.get("text_config"), dict):
        return config
    outer = {key: value for key, value in config.items() if key in ("dtype", "torch_dtype", "eos_token_id")}
    family = FAMILIES["gemma3"]
    return config["text_config"] | outer | {"model_type": family.model_type, "architectures": [family.class_name]}


def half_dtype(config: JsonObject) -> str | None:
    """The half precision that a model was saved or trained in. jaxhp's wider exports record it."""
    dtypes = (config.get(key) for key in ("dtype", "torch_dtype", "original_dtype"))
    return min((dtype for dtype in dtypes if dtype in ("bfloat16", "float16")), default=None)


def settings_from(config: JsonObject, model: str) -> Flat:
    """Returns the `model.` settings that a config.json describes, and `precision.compute` if that is bfloat16.

    A feature that jaxhp lacks is refused by name: ignoring it would give a model that is quietly wrong.
    """
    config = text_part(config)
    try:
        arch = _read(config)
    except _Unimplemented as error:
        raise InputError(f"{model}: {error}") from None
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{model}: its config.json holds a value of the wrong kind ({error}).") from None
    settings = {f"model.{key}": value for key, value in arch.items() if value is not None}
    if half_dtype(config) == "bfloat16":
        settings["precision.compute"] = "bfloat16"
    return settings


def _read(config: JsonObject) -> Flat:
    names = {family.model_type: name for name, family in FAMILIES.items()}
    _require("model_type", config.get("model_type", "missing"), *names)
    name = names[config["model_type"]]
    family = FAMILIES[name]
    config = config | {key: config[alias] for alias, key in family.aliases.items() if alias in config}
    for key, implemented in {**family.fixed, "is_causal": (True, None)}.items():
        _require(key, config.get(key, implemented[0]), *implemented)
    for key in _UNIMPLEMENTED:
        _require(key, config.get(key) or None, None)

    arch = {ours: config.get(theirs, assumed) for ours, (theirs, assumed) in family.keys.items()}
    _require(family.keys["activation"][0], arch["activation"], *_ACTIVATIONS)
    arch |= {"family": name, "activation": _ACTIVATIONS[arch["activation"]]}
    sizes = build({f"model.{key}": arch[key] for key in ("layers", "max_context", "vocab")}).model  # checks them
    arch["context"] = sizes.max_context
    if arch.get("padding_token"):
        arch["padding_token"] %= sizes.vocab  # PyTorch counts a negative one from the end
    if family.traits.rotary:
        arch |= _read_rope(config, arch, sizes.layers)
    return arch | _read_windows(config, family, arch, sizes.layers) | _read_experts(config, arch)


def _read_rope(config: JsonObject, arch: Flat, layers: int) -> Flat:
    """Transformers 4 writes `rope_theta` and `rope_scaling`, and 5 `rope_parameters`, by layer type if they differ."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope, found = config.get(key) or {}, {}
    if "window_rope_theta" in arch:
        by_type = config.get("rope_parameters") or {}
        rope, in_window = (by_type.get(_LAYER_TYPES[letter]) or {} for letter in "FS")
        rope = rope | (config.get("rope_scaling") or {})
        _require("rope_parameters", in_window.get("rope_type", "default"), "default")
        found["window_rope_theta"] = in_window.get("rope_theta", arch["window_rope_theta"])
    elif rope.keys() & _LAYER_TYPES.values():
        _require(key, rope, None)
    kind = rope.get("rope_type", rope.get("type", "default"))
    _require(key, kind, "default", *_SCALING_KEYS)
    _require("partial_rotary_factor", (config | rope).get("partial_rotary_factor"), None, 1.0)
    found["rope_theta"] = rope.get("rope_theta", arch["rope_theta"])
    if kind != "default":
        original = "original_max_position_embeddings"
        rope = {original: arch["max_context"]} | rope | ({original: config[original]} if original in config else {})
        if missing := [theirs for theirs in _SCALING_KEYS[kind].values() if theirs not in rope]:
            raise _Unimplemented(f"{key} is {kind!r}, but has no {missing[0]}.")
        found["rope_scaling.kind"] = kind
        found |= {f"rope_scaling.{ours}": rope[theirs] for ours, theirs in _SCALING_KEYS[kind].items()}
    if "rope_pattern" in arch:  # despite its name, `no_rope_layers` has a 1 for each layer that has rotary positions
        interval = config.get("no_rope_layer_interval", 4)
        has_rope = arch["rope_pattern"] or [(layer + 1) % interval for layer in range(layers)]
        found["rope_pattern"] = _shortest("".join("R" if has else "N" for has in has_rope[:layers]))
    return found


def _read_windows(config: JsonObject, family: Family, arch: Flat, layers: int) -> Flat:
    none = dict.fromkeys(("sliding_window", "window_rope_theta"))
    if "sliding_window" not in arch:
        _require("sliding_window", config.get("sliding_window") or None, None)
        return none
    if not arch["sliding_window"] or (family.window_switch and not config.get(family.window_switch)):
        return none
    if not family.layer_windows:
        return {}
    by_default = (_LAYER_TYPES["S" if family.layer_windows(config, layer) else "F"] for layer in range(layers))
    types = config.get("layer_types") or list(by_default)
    for kind in types:
        _require("layer_types", kind, *_LAYER_TYPES.values())
    pattern = _shortest("".join("S" if kind == _LAYER_TYPES["S"] else "F" for kind in types))
    return none if pattern == "F" else {"window_pattern": pattern}


def _read_experts(config: JsonObject, arch: Flat) -> Flat:
    if "experts" not in arch:
        return {"experts": 0}
    # Transformers adds a balancing loss only if asked. It sums over a token's choices, and averages over the layers.
    weight = config.get("router_aux_loss_coef", 0.001) if config.get("output_router_logits") else 0
    return {"balance_weight": weight * arch["experts_per_token"] / arch["layers"]}


def _shortest(pattern: str) -> str:
    """The shortest text that gives `pattern` when it is repeated."""
    starts = (pattern[:length] for length in range(1, len(pattern) + 1))
    return next((start for start in starts if (start * len(pattern)).startswith(pattern)), pattern)


def _require(key: str, value: object, *implemented: object) -> None:
    if value not in implemented:
        known = " or ".join(repr(option) for option in implemented if option is not None) or "models without it"
        raise _Unimplemented(f"{key} is {value!r:.100}, which jaxhp does not implement. It takes {known}.")


def config_for(arch: Architecture, original: JsonObject | None = None) -> tuple[FamilyName, JsonObject]:
    """Returns a family that can hold the model, and its config.json: the `original` one, if that still describes it.

    Each candidate is read back, and taken only if it computes what `arch` does.
    """
    ours, differences = _computation(arch), []
    for config in _candidates(arch, original):
        theirs = resolve_architecture(build(settings_from(config, "the export")).model, None)
        different = [key for key, value in _computation(theirs).items() if value != ours[key]]
        if not different:
            return theirs.family, config
        differences.append(different)
    nearest = min(differences, key=len)
    raise InputError(f"no family of transformers can hold this model. The nearest differs in {', '.join(nearest)}.")


def same_rope(arch: Architecture, config: JsonObject) -> bool:
    """Whether the model of a config.json has the rotary positions of `arch`."""
    theirs = resolve_architecture(build(settings_from(config, "the base model")).model, None)
    return all(theirs.attention_of(layer) == arch.attention_of(layer) for layer in range(arch.layers))


def _candidates(arch: Architecture, original: JsonObject | None) -> Iterator[JsonObject]:
    if original:
        yield original | {"vocab_size": arch.vocab}
        yield original | {"vocab_size": arch.vocab, "max_position_embeddings": arch.max_context}
    for name in dict.fromkeys([arch.family, *FAMILIES]):
        family = FAMILIES[name]
        needs_experts = "experts" in family.keys
        if family.traits == arch.traits and (arch.experts or not needs_experts):
            yield _written(arch, family)


def _written(arch: Architecture, family: Family) -> JsonObject:
    attentions = [arch.attention_of(layer) for layer in range(arch.layers)]
    values: dict[str, Any] = asdict(arch) | {
        "activation": next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == arch.activation),
        "rope_pattern": [int(bool(attention.rope)) for attention in attentions],
        "window_rope_theta": arch.window_rope_theta or arch.rope_theta,
    }
    config = {"architectures": [family.class_name], "model_type": family.model_type}
    config |= {theirs: values[ours] for ours, (theirs, _) in family.keys.items()}
    config |= {key: implemented[0] for key, implemented in family.fixed.items() if implemented[0] is not None}
    config |= {theirs: values[ours] for theirs, ours in family.dropouts.items()}
    if "n_positions" in config:  # llama.cpp knows only its older name
        config["n_ctx"] = config["n_positions"]
    return config | _written_attention(arch, family, [bool(attention.window) for attention in attentions])


def _written_attention(arch: Architecture, family: Family, has_window: list[bool]) -> JsonObject:
    config: JsonObject = {}
    if scaling := arch.rope_scaling:
        numbers = {theirs: getattr(scaling, ours) for ours, theirs in _SCALING_KEYS[scaling.kind].items()}
        config["rope_scaling"] = {"rope_type": scaling.kind, **numbers}
    if family.window_switch:
        config[family.window_switch] = any(has_window)
    if family.layer_windows:
        config["layer_types"] = [_LAYER_TYPES["S" if has else "F"] for has in has_window]
        config["sliding_window"] = arch.sliding_window or arch.max_context
    return config


def _computation(arch: Architecture) -> dict[str, object]:
    """All that decides the logits, given the weights."""
    keys = ["layers", "width", "heads", "kv_heads", "head_width", "score_width", "qk_norm", "activation", "mlp_width"]
    keys += ["max_context", "vocab", "norm_eps", "tie_embeddings", "experts"]
    attentions = [arch.attention_of(layer) for layer in range(arch.layers)]
    return {f"model.{key}": getattr(arch, key) for key in keys} | {
        "its blocks": arch.traits,
        "its sliding windows": [attention.window for attention in attentions],
        "its rotary positions": [attention.rope for attention in attentions],
        "its routing": arch.experts and (arch.experts_per_token, arch.normalize_gates),
    }
