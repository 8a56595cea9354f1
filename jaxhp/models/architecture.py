"""The shape of the model, with every blank filled."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from jaxhp.base.config.families import FAMILIES, FamilyName
from jaxhp.base.config.families.record import Traits
from jaxhp.core.outline import Rope, RopeScaling


class BlockShape(NamedTuple):
    """What may differ from one block to the next."""

    mixer: Literal["attention", "latent", "delta"]
    window: int | None
    rope: Rope | None
    head_width: int
    kv_heads: int
    keys_as_values: bool
    sharing: Literal["keeps", "reuses"] | None  # its keys and values, for or from other blocks with its window
    mlp_width: int  # 0 if it has only experts
    has_experts: bool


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
        return _block_shapes(self)


def _block_shapes(arch: Architecture) -> tuple[BlockShape, ...]:
    blocks = [_shape(arch, layer) for layer in range(arch.layers)]
    last_owners = {block.window: layer for layer, block in enumerate(blocks) if not block.sharing}
    for window in {block.window for block in blocks if block.sharing} & last_owners.keys():
        blocks[last_owners[window]] = blocks[last_owners[window]]._replace(sharing="keeps")
    return tuple(blocks)


def _shape(arch: Architecture, layer: int) -> BlockShape:
    def letter(pattern: str) -> str:
        return pattern[layer % len(pattern)]

    is_delta, is_last = letter(arch.delta_pattern) == "D", layer == arch.layers - 1
    is_full = is_delta or letter(arch.window_pattern) == "F" or (is_last and arch.traits.ends_full)
    window = None if is_full else arch.sliding_window
    has_rope = arch.traits.rotary and letter(arch.rope_pattern) == "R" and not is_delta
    reuses = layer >= arch.layers - arch.shared_kv_layers
    has_experts = bool(arch.experts) and layer >= arch.dense_layers
    has_mlp = arch.traits.experts_beside or not has_experts
    return BlockShape(
        mixer="delta" if is_delta else "latent" if arch.latent_width else "attention",
        window=window,
        rope=_rope(arch, bool(window)) if has_rope else None,
        head_width=arch.head_width if window else arch.full_head_width,
        kv_heads=arch.kv_heads if window else arch.full_kv_heads,
        keys_as_values=arch.keys_as_values and not window,
        sharing="reuses" if reuses else None,
        mlp_width=has_mlp * arch.mlp_width * (2 if reuses and arch.double_mlp else 1),
        has_experts=has_experts,
    )


def _rope(arch: Architecture, has_window: bool) -> Rope:
    if has_window and arch.window_rope_theta:
        return Rope(arch.window_rope_theta, None)
    share = 1.0 if has_window else arch.rope_share
    return Rope(arch.rope_theta, arch.rope_scaling, share, arch.traits.proportional_rope and share < 1)
