"""The shape of the model, with every blank filled."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jaxhp.base.arithmetic import round_up
from jaxhp.base.config.families import FAMILIES, FamilyName
from jaxhp.base.config.families.record import Traits, yarn_growth
from jaxhp.base.config.model_settings import ModelSettings
from jaxhp.base.errors import InputError
from jaxhp.core.outline import RopeScaling, vocabulary
from jaxhp.models.checks import check
from jaxhp.models.shapes import BlockShape, block_flops, block_shapes


@dataclass(frozen=True)
class Architecture:
    """The `model.` settings by their names, and the one other that changes what the model computes."""

    family: FamilyName
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    score_width: float
    qk_norm: bool
    sliding_window: int | None
    window_pattern: str
    activation: str
    mlp_width: int
    context: int
    max_context: int
    dropout: float
    attention_dropout: float
    vocab: int
    norm_eps: float
    rope_theta: float
    window_rope_theta: float | None
    rope_pattern: str
    rope_scaling: RopeScaling | None
    padding_token: int | None
    tie_embeddings: bool
    experts: int
    experts_per_token: int
    normalize_gates: bool
    capacity_factor: float
    z_loss: float
    balance_weight: float
    rope_share: float
    delta_pattern: str
    delta_heads: int
    delta_key_heads: int
    delta_key_width: int
    delta_taps: int
    value_width: int
    latent_width: int  # 0 without latent attention
    latent_query_width: int
    rope_width: int
    full_head_width: int
    full_kv_heads: int
    keys_as_values: bool
    shared_kv_layers: int
    double_mlp: bool
    layer_input_width: int
    expert_width: int
    shared_width: int  # 0 without a shared expert
    dense_layers: int
    expert_groups: int
    groups_per_token: int
    gate_scale: float
    embedding_scale: float
    residual_scale: float
    logit_divisor: float
    logit_cap: float | None
    separate_documents: bool = False

    @property
    def traits(self) -> Traits:
        return FAMILIES[self.family].traits

    @cached_property
    def blocks(self) -> tuple[BlockShape, ...]:
        return block_shapes(self)

    def layer_flops(self) -> tuple[int, int]:
        """Of one token's forward pass through an average block: its dense products, and its causal attention."""
        dense, attention = zip(*(block_flops(self, block) for block in self.blocks), strict=True)
        return sum(dense) // self.layers, sum(attention) // self.layers

    def token_flops(self, frozen: bool = False) -> int:
        """What training on one token needs, forward and backward, with nothing computed twice.

        With `frozen` weights, as under LoRA, a dense product's backward pass is one product and not two.
        """
        dense, attention = self.layer_flops()
        passes = 2 if frozen else 3
        return passes * (self.layers * dense + 2 * self.width * self.vocab) + 3 * self.layers * attention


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
