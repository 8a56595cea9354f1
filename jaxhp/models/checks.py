"""Refuses `model.` settings that do not fit together."""

from jaxhp.base.arithmetic import divisors, one_of, round_up
from jaxhp.base.config.families import FAMILIES
from jaxhp.base.errors import InputError
from jaxhp.models.architecture import Architecture

_DIVIDES = {"kv_heads": "heads", "full_kv_heads": "heads", "delta_key_heads": "delta_heads", "expert_groups": "experts"}
_AT_MOST = {"groups_per_token": "expert_groups", "dense_layers": "layers", "rope_width": "head_width"}


def check(arch: Architecture, has_own_head_width: bool) -> None:
    _check_heads(arch, has_own_head_width)
    for part, whole in _DIVIDES.items():
        size = getattr(arch, whole)
        fix = f"Make model.{part} {one_of(divisors(size or 1))}"
        _require_multiple(f"model.{whole}", size, f"model.{part}", getattr(arch, part), fix)
    for key, bound in (_AT_MOST | ({"value_width": "head_width"} if arch.latent_width else {})).items():
        if (value := getattr(arch, key)) > (most := getattr(arch, bound)):
            raise InputError(f"model.{key} is {value}, but must be at most model.{bound} ({most}).")
    _check_positions(arch)
    _check_experts(arch)
    if arch.activation == "clamped_swiglu" and (arch.layer_input_width or not arch.traits.gated):
        raise InputError("model.activation is clamped_swiglu, which is only for gated MLPs. Choose another.")
    kept = {block.window for block in arch.blocks if block.sharing == "keeps"}
    if any(block.sharing == "reuses" and block.window not in kept for block in arch.blocks):
        raise InputError(
            f"model.shared_kv_layers is {arch.shared_kv_layers}, but each of those layers needs an earlier one with "
            "its window, whose keys and values it reuses. Use fewer."
        )


def _require_multiple(key: str, value: int, of: str, divisor: int, fix: str) -> None:
    if value % divisor:
        raise InputError(f"{key} is {value}, but must be a multiple of {of} ({divisor}). {fix}.")


def _check_heads(arch: Architecture, has_own_head_width: bool) -> None:
    pair = 2 if arch.traits.rotary else 1  # rotary positions turn pairs of channels
    if not has_own_head_width:
        of, channels = "2 x model.heads" if arch.traits.rotary else "model.heads", pair * arch.heads
        _require_multiple("model.width", arch.width, of, channels, f"Use {round_up(arch.width, channels)}")
    for key in "head_width", "full_head_width", "rope_width":
        if getattr(arch, key) % pair:
            raise InputError(f"model.{key} is {getattr(arch, key)}, but rotary positions need an even number.")
    if arch.latent_width and arch.kv_heads != arch.heads:
        raise InputError(
            f"model.kv_heads is {arch.kv_heads}, but latent attention has keys for each head. Leave it out."
        )


def _check_positions(arch: Architecture) -> None:
    scaling = arch.rope_scaling
    for low, high in ("low_freq_factor", "high_freq_factor"), ("beta_slow", "beta_fast"):
        if scaling and getattr(scaling, low) >= getattr(scaling, high):
            raise InputError(
                f"model.rope_scaling.{low} is {getattr(scaling, low):g}, but must be below its "
                f"{high} ({getattr(scaling, high):g})."
            )
    if scaling and scaling.kind == "yarn" and arch.rope_theta <= 1:
        raise InputError(f"model.rope_theta is {arch.rope_theta:g}, but YaRN needs one above 1.")
    if arch.window_rope_theta and not arch.traits.rotary:
        raise InputError(f"model.window_rope_theta is set, but {arch.family} has no rotary positions. Leave it out.")
    if arch.context > arch.max_context:
        longer = ", or in a new run raise --model.max-context" if arch.traits.rotary else ""
        raise InputError(
            f"model.context is {arch.context}, but the model takes {arch.max_context} tokens at most "
            f"(model.max_context). Use {arch.max_context} or less{longer}."
        )


def _check_experts(arch: Architecture) -> None:
    if "experts" in FAMILIES[arch.family].keys and not arch.experts:
        raise InputError(f"model.family is {arch.family}, whose blocks have experts. Set --model.experts.")
    within_reach = arch.experts // arch.expert_groups * arch.groups_per_token
    if arch.experts and arch.experts_per_token > within_reach:
        where = " in a token's groups" if within_reach < arch.experts else ""
        raise InputError(
            f"model.experts_per_token is {arch.experts_per_token}, but there are only {within_reach} experts{where}. "
            f"Use {within_reach} or less."
        )
