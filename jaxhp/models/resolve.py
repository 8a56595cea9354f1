"""From the `model.` settings to an `Architecture`."""

import math
from typing import Any

from jaxhp.base.arithmetic import round_up
from jaxhp.base.config.families import FAMILIES
from jaxhp.base.config.families.record import yarn_growth
from jaxhp.base.config.model_settings import ModelSettings
from jaxhp.base.errors import InputError
from jaxhp.core.outline import RopeScaling, vocabulary
from jaxhp.models.architecture import Architecture
from jaxhp.models.checks import check


def resolve_architecture(
    model: ModelSettings, tokenizer_vocab: int | None, separate_documents: bool = False
) -> Architecture:
    vocab = vocabulary(model, tokenizer_vocab)
    if model.rope_scaling.kind == "yarn" and "original_context" not in model.rope_scaling.model_fields_set:
        raise InputError(
            "YaRN needs the context that the model had before. Give --model.rope-scaling.original-context."
        )
    filled: dict[str, Any] = model.model_dump() | blanks(model) | model.model_dump(exclude_none=True)
    scaling = {key: filled.pop(f"rope_scaling.{key}") for key in ("attention_factor", "query_growth")}
    scaling |= filled["rope_scaling"]
    filled |= {"vocab": vocab, "rope_scaling": RopeScaling(**scaling) if model.rope_scaling.kind else None}
    arch = Architecture(**filled, separate_documents=separate_documents)
    check(arch, has_own_head_width=bool(model.head_width))
    return arch


def blanks(model: ModelSettings) -> dict[str, Any]:
    """The value of each setting that follows from the others when it is left unset."""
    family, scaling = FAMILIES[model.family], model.rope_scaling
    head_width, is_latent = model.head_width or model.width // model.heads, "latent_width" in family.settings
    # A gated MLP has three matrices instead of two; 8/3 keeps the parameter count.
    mlp_width = round_up(8 * model.width, 3 * 64) // 3 if family.traits.gated else 4 * model.width
    expert_width = model.expert_width or model.mlp_width or mlp_width
    return {
        "kv_heads": model.heads,
        "head_width": model.width // model.heads,
        "score_width": head_width,
        "qk_norm": False,
        "window_pattern": "S",
        "activation": "silu",
        "mlp_width": mlp_width,
        "max_context": model.context,
        "attention_dropout": model.dropout,
        "rope_pattern": "R",
        "rope_scaling.attention_factor": yarn_growth(scaling.factor) if scaling.kind == "yarn" else 1.0,
        "rope_scaling.query_growth": 0.0,
        "normalize_gates": model.experts_per_token > 1,  # a lone gate would be 1, and teach the router nothing
        "delta_pattern": "A",
        "delta_heads": model.heads,
        "delta_key_heads": model.delta_heads or model.heads,
        "delta_key_width": head_width,
        "delta_taps": 4,
        "value_width": head_width,
        "latent_width": math.ceil(model.width / 4) if is_latent else 0,
        "rope_width": round_up(head_width, 4) // 2 if is_latent else 0,
        "full_head_width": head_width,
        "full_kv_heads": model.kv_heads or model.heads,
        "expert_width": expert_width,
        "shared_width": expert_width if "shared_width" in family.settings else 0,
        "expert_groups": 1,
        "groups_per_token": model.expert_groups or 1,
        **dict.fromkeys(("keys_as_values", "double_mlp"), False),
        **dict.fromkeys(("latent_query_width", "shared_kv_layers", "layer_input_width", "dense_layers"), 0),
        **dict.fromkeys(("rope_share", "gate_scale", "embedding_scale", "residual_scale", "logit_divisor"), 1.0),
        **family.blanks,
    }
