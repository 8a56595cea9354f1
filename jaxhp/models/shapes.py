"""What differs from one block of the GPT to the next, and the sizes that follow from it."""

from typing import TYPE_CHECKING, Literal, NamedTuple

from jaxhp.core.outline import Rope

if TYPE_CHECKING:
    from jaxhp.models.architecture import Architecture


class BlockShape(NamedTuple):
    mixer: Literal["attention", "latent", "delta"]
    window: int | None
    rope: Rope | None
    head_width: int
    kv_heads: int
    keys_as_values: bool
    sharing: Literal["keeps", "reuses"] | None  # its keys and values, for or from other blocks with its window
    mlp_width: int  # 0 if it has only experts
    has_experts: bool


class Mixer(NamedTuple):
    """The sizes of a block's attention, or of what it has instead, for one token."""

    weights: int  # in its products
    projected: int  # channels, from all of them but the last
    mixed: int  # channels, into the last
    exchanged: int  # channels of queries, keys, values and results


def block_shapes(arch: "Architecture") -> tuple[BlockShape, ...]:
    blocks = [_shape(arch, layer) for layer in range(arch.layers)]
    last_owners = {block.window: layer for layer, block in enumerate(blocks) if not block.sharing}
    for window in {block.window for block in blocks if block.sharing} & last_owners.keys():
        blocks[last_owners[window]] = blocks[last_owners[window]]._replace(sharing="keeps")
    return tuple(blocks)


def _shape(arch: "Architecture", layer: int) -> BlockShape:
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


def _rope(arch: "Architecture", has_window: bool) -> Rope:
    if has_window and arch.window_rope_theta:
        return Rope(arch.window_rope_theta, None)
    share = 1.0 if has_window else arch.rope_share
    return Rope(arch.rope_theta, arch.rope_scaling, share, arch.traits.proportional_rope and share < 1)


def mixer_of(arch: "Architecture", block: BlockShape) -> Mixer:
    queries, keys = arch.heads * block.head_width, block.kv_heads * block.head_width
    if block.mixer == "delta":
        keys, values = arch.delta_key_heads * arch.delta_key_width, arch.delta_heads * arch.value_width
        projected = 2 * (keys + values + arch.delta_heads)
        return Mixer(arch.width * (projected + values), projected, values, 2 * (keys + values))
    if block.mixer == "latent":
        values, narrow = arch.heads * arch.value_width, arch.latent_query_width + arch.latent_width + arch.rope_width
        up = queries - arch.heads * arch.rope_width + values
        weights = arch.width * (narrow + values) + (arch.latent_query_width or arch.width) * queries
        return Mixer(weights + arch.latent_width * up, narrow + queries + up, values, 4 * queries)
    projections = 0 if block.sharing == "reuses" else 2 - block.keys_as_values
    projected = queries * (1 + arch.traits.gated_attention) + projections * keys
    return Mixer(arch.width * (projected + queries), projected, queries, 2 * (queries + keys))


def block_flops(arch: "Architecture", block: BlockShape) -> tuple[int, int]:
    """Of one token's forward pass: the dense products, and the causal attention or the delta rule."""
    hidden = block.mlp_width + block.has_experts * (arch.experts_per_token * arch.expert_width + arch.shared_width)
    columns = (3 if arch.traits.gated else 2) * hidden + block.has_experts * arch.experts + 3 * arch.layer_input_width
    mixer = mixer_of(arch, block)
    dense = 2 * (arch.width * columns + mixer.weights)
    if block.mixer == "delta":  # the state is read twice and written once
        return dense, 6 * arch.delta_key_width * mixer.mixed
    window = min(block.window or arch.context, arch.context)
    twice_the_keys = 2 * window - window**2 // arch.context  # until a window has filled, half of it on average
    return dense, (arch.heads * block.head_width + mixer.mixed) * twice_the_keys
