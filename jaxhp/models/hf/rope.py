"""Rotary positions in config.json.

Transformers 4 writes `rope_theta` and `rope_scaling`, and 5 `rope_parameters`, by layer type if they can differ.
"""

from jaxhp.base.config.families.record import FULL, SLIDING, Family, rope_of, yarn_growth
from jaxhp.base.config.flat import Flat
from jaxhp.base.files.hub import JsonObject
from jaxhp.models.architecture import Architecture
from jaxhp.models.hf.refusal import Unimplemented, require

KEYS = "rope_theta", "rope_scaling", "rope_parameters"
_ORIGINAL, _SHARE, _GROWTH = "original_max_position_embeddings", "partial_rotary_factor", "llama_4_scaling_beta"
_NUMBERS = {  # for each kind of scaling, their key of each of our settings
    "default": {},
    "linear": {"factor": "factor"},
    "llama3": {"original_context": _ORIGINAL} | {key: key for key in ("factor", "low_freq_factor", "high_freq_factor")},
    "yarn": {"original_context": _ORIGINAL} | {key: key for key in ("factor", "beta_fast", "beta_slow", "truncate")},
}


def read_rope(config: JsonObject, family: Family, arch: Flat) -> Flat:
    """`arch` has the values of the family's plain keys."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = dict(rope_of(config) or family.rope)
    found: Flat = {}
    if FULL in family.rope:
        rope, found["window_rope_theta"] = _by_layer_type(config, family, arch)
    elif rope.keys() & {FULL, SLIDING}:
        require(key, rope, None)
    kind, share = rope.get("rope_type", rope.get("type", "default")), (config | rope).get(_SHARE)
    if kind == "proportional" and family.traits.proportional_rope:
        kind = "linear" if rope.get("factor", 1) != 1 else "default"
    elif family.traits.proportional_rope and share not in (None, 1):
        raise Unimplemented(f"transformers has no {kind} rotary positions for a part of a head's channels.")
    elif "rope_share" not in family.settings:
        require(_SHARE, share, None, 1.0)
    require(key, kind, *_NUMBERS)
    found["rope_theta"] = rope.get("rope_theta", arch["rope_theta"])
    if "rope_share" in family.settings:
        found["rope_share"] = share or (1.0 if family.traits.proportional_rope else None)

    rope = {_ORIGINAL: arch["max_context"]} | rope | ({_ORIGINAL: config[_ORIGINAL]} if _ORIGINAL in config else {})
    growth = rope.get(_GROWTH) or None if _GROWTH in family.rope else None
    if kind == "yarn":
        rope = _with_yarn_defaults(rope, arch["max_context"])
        found |= {"rope_scaling.attention_factor": _attention_factor(rope), "rope_scaling.query_growth": growth}
    else:
        require(_GROWTH, growth, None)
    if missing := [theirs for theirs in _NUMBERS[kind].values() if theirs not in rope]:
        raise Unimplemented(f"{key} is {kind!r}, but has no {missing[0]}.")
    found["rope_scaling.kind"] = None if kind == "default" else kind
    return found | {f"rope_scaling.{ours}": rope[theirs] for ours, theirs in _NUMBERS[kind].items()}


def _by_layer_type(config: JsonObject, family: Family, arch: Flat) -> tuple[JsonObject, float]:
    """The parameters of the layers with no window, and the others' base."""
    by_type = config.get("rope_parameters") or family.rope
    if by_type.keys() - {FULL, SLIDING}:
        raise Unimplemented(f"rope_parameters must be given by layer type: {FULL} and {SLIDING}.")
    full, in_window = (by_type.get(kind) or {} for kind in (FULL, SLIDING))
    require("rope_parameters", in_window.get("rope_type", "default"), "default")
    theta = (family.rope[SLIDING] | in_window).get("rope_theta", arch.get("window_rope_theta"))
    return full | (config.get("rope_scaling") or {}) | {"truncate": True}, theta  # transformers reads none by type


def _with_yarn_defaults(rope: JsonObject, max_context: int) -> JsonObject:
    defaults = {"factor": max_context / rope[_ORIGINAL], "beta_fast": 32.0, "beta_slow": 1.0}
    return {"truncate": True} | rope | {key: value for key, value in defaults.items() if not rope.get(key)}


def _attention_factor(rope: JsonObject) -> float | None:
    """None for the usual one, which then follows the factor."""
    if rope.get("attention_factor") is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        return yarn_growth(rope["factor"], rope["mscale"]) / yarn_growth(rope["factor"], rope["mscale_all_dim"])
    return rope.get("attention_factor")


def written_rope(arch: Architecture, family: Family, more: JsonObject) -> JsonObject:
    """In the form of transformers 4 if the family has one, which 5 reads too. `more` goes among the parameters."""
    scaling = arch.rope_scaling
    kind = scaling.kind if scaling else "default"
    rope = {"rope_type": kind} | {theirs: getattr(scaling, ours) for ours, theirs in _NUMBERS[kind].items()} | more
    if scaling and kind == "yarn" and scaling.attention_factor != yarn_growth(scaling.factor):
        rope["attention_factor"] = scaling.attention_factor
    if _GROWTH in family.rope:
        rope = {_ORIGINAL: arch.max_context, _GROWTH: scaling.query_growth if scaling else 0.0} | rope
    if "rope_share" in family.settings:
        rope[_SHARE] = arch.rope_share
    if family.traits.proportional_rope and kind in ("default", "linear"):
        rope["rope_type"] = "proportional"
    if FULL in family.rope and "window_rope_theta" not in family.keys:
        in_window = {"rope_type": "default", "rope_theta": arch.window_rope_theta or arch.rope_theta}
        return {"rope_parameters": {FULL: rope | {"rope_theta": arch.rope_theta}, SLIDING: in_window}}
    is_assumed = rope == {"rope_type": "default"} and "rope_type" not in family.rope
    return {"rope_theta": arch.rope_theta} | ({} if is_assumed else {"rope_scaling": rope})
