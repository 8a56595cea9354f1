"""From an `Architecture` to a config.json."""

from collections.abc import Iterator
from dataclasses import replace

from jaxhp.base.config.families import FAMILIES, FamilyName
from jaxhp.base.config.families.record import FULL, LINEAR, SLIDING, Family, rope_of
from jaxhp.base.config.flat import build
from jaxhp.base.errors import InputError
from jaxhp.base.files.hub import JsonObject
from jaxhp.models.architecture import Architecture
from jaxhp.models.hf import rope
from jaxhp.models.hf.config import ACTIVATIONS, settings_from
from jaxhp.models.resolve import resolve_architecture

_OF_TRAINING = "context", "dropout", "attention_dropout", "padding_token", "capacity_factor", "z_loss", "balance_weight"
_COMPARED_OTHERWISE = (
    *("family", "separate_documents", "experts_per_token", "normalize_gates", "sliding_window", "window_pattern"),
    *("rope_theta", "window_rope_theta", "rope_pattern", "rope_scaling", "rope_share", "delta_pattern"),
)


def config_for(arch: Architecture, original: JsonObject | None = None) -> tuple[FamilyName, JsonObject]:
    """Returns a family that can hold the model, and its config.json: the `original` one, changed as little as may be.

    Each candidate is read back, and taken only if it computes what `arch` does.
    """
    ours, differences, refusals = _computation(arch), [], []
    for config in _candidates(arch, original):
        try:
            theirs = _architecture(config)
        except InputError as error:
            refusals.append(error)
            continue
        different = [key for key, value in _computation(theirs).items() if value != ours[key]]
        if not different:
            return theirs.family, config
        differences.append(different)
    differences.sort(key=len)
    why = f"The nearest differs in {', '.join(differences[0])}." if differences else refusals[0]
    raise InputError(f"no family of transformers can hold this model. {why}")


def same_rope(arch: Architecture, config: JsonObject) -> bool:
    """Whether the model of a config.json has the rotary positions of `arch`."""
    return _ropes(_architecture(config)) == _ropes(arch)


def _architecture(config: JsonObject) -> Architecture:
    return resolve_architecture(build(settings_from(config, f"As {config.get('model_type')}")).model, None)


def _candidates(arch: Architecture, original: JsonObject | None) -> Iterator[JsonObject]:
    if original:
        yield _changed(original, arch)
    for name in dict.fromkeys([arch.family, *FAMILIES]):
        family = FAMILIES[name]
        needs_experts = "experts" in family.keys
        if family.traits == arch.traits and (arch.experts or not needs_experts):
            yield _written(arch, family, {})


def _changed(original: JsonObject, arch: Architecture) -> JsonObject:
    """With other values for the keys that describe what a run has changed."""
    was = replace(_architecture(original), **{key: getattr(arch, key) for key in _OF_TRAINING})
    family, for_images = FAMILIES[was.family], {k: v for k, v in rope_of(original).items() if k.startswith("mrope")}
    before, after = (_written(one, family, for_images) for one in (was, arch))
    changes = {key: value for key, value in after.items() if value != before.get(key)}
    if _ropes(was) == _ropes(arch):
        return original | {key: value for key, value in changes.items() if key not in rope.KEYS}
    kept = {key: value for key, value in original.items() if key not in rope.KEYS}
    # Transformers' YaRN fails on the null `head_dim` that it saves.
    return kept | changes | {key: value for key, value in after.items() if "rope" in key or key == "head_dim"}


def _written(arch: Architecture, family: Family, in_rope: JsonObject) -> JsonObject:
    values = vars(arch) | {
        "activation": next((key for key, ours in ACTIVATIONS.items() if ours == arch.activation), arch.activation),
        "score_width": int(arch.score_width) if arch.score_width % 1 == 0 else arch.score_width,  # as its key must be
        "window_rope_theta": arch.window_rope_theta or arch.rope_theta,
    }
    config: JsonObject = {"architectures": [family.class_name], "model_type": family.model_type}
    config |= {theirs: values[ours] for ours, (theirs, _) in family.keys.items() if ours != "rope_theta"}
    config |= {key: implemented[0] for key, implemented in family.fixed.items() if implemented[0] is not None}
    config |= {theirs: values[ours] for theirs, ours in family.dropouts.items()}
    for derived in family.derived.values():
        config |= derived.write(arch)
    if "n_positions" in config:  # llama.cpp knows only its older name
        config["n_ctx"] = config["n_positions"]
    if family.traits.rotary:
        config |= rope.written_rope(arch, family, in_rope | config.pop("rope_scaling", {}))
    if family.window_switch:
        config[family.window_switch] = any(block.window for block in arch.blocks)
    if family.layer_type:
        kinds = [LINEAR if block.mixer == "delta" else SLIDING if block.window else FULL for block in arch.blocks]
        config["layer_types"] = kinds
        config |= {"sliding_window": arch.sliding_window or arch.max_context} if "sliding_window" in config else {}
    return config


def _computation(arch: Architecture) -> dict[str, object]:
    """All that decides the logits, given the weights."""
    keys = [key for key in arch.__dataclass_fields__ if key not in (*_OF_TRAINING, *_COMPARED_OTHERWISE)]
    return {f"model.{key}": _rounded(getattr(arch, key)) for key in keys} | {
        "its blocks": (arch.traits, [block.mixer for block in arch.blocks]),
        "its sliding windows": [block.window for block in arch.blocks],
        "its rotary positions": _ropes(arch),
        "its routing": arch.experts and (arch.experts_per_token, arch.normalize_gates),
    }


def _ropes(arch: Architecture) -> object:
    return _rounded(tuple(block.rope for block in arch.blocks))


def _rounded(value: object) -> object:
    """Some numbers are written as their roots or logarithms."""
    if isinstance(value, tuple):
        return tuple(map(_rounded, value))
    return float(f"{value:.10g}") if isinstance(value, float) else value
