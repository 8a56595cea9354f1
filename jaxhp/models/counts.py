"""The channels and FLOPs of the GPT, for one token."""

from typing import NamedTuple

from jaxhp.models.architecture import Architecture, BlockShape


class Mixer(NamedTuple):
    """The sizes of a block's attention, or of what it has instead, for one token."""

    weights: int  # in its products
    projected: int  # channels, from all of them but the last
    mixed: int  # channels, into the last
    exchanged: int  # channels of queries, keys, values and results


def mixer_of(arch: Architecture, block: BlockShape) -> Mixer:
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


def _block_flops(arch: Architecture, block: BlockShape) -> tuple[int, int]:
    """Of one token's forward pass: the dense products, and the causal attention or the delta rule."""
    hidden = block.mlp_width + block.has_experts * (arch.experts_per_token * arch.expert_width + arch.shared_width)
    routers = block.has_experts * (arch.experts + arch.traits.shared_gate)
    columns = (3 if arch.traits.gated else 2) * hidden + routers + 3 * arch.layer_input_width
    mixer = mixer_of(arch, block)
    dense = 2 * (arch.width * columns + mixer.weights)
    if block.mixer == "delta":  # the state is read twice and written once
        return dense, 6 * arch.delta_key_width * mixer.mixed
    window = min(block.window or arch.context, arch.context)
    twice_the_keys = 2 * window - window**2 // arch.context  # until a window has filled, half of it on average
    return dense, (arch.heads * block.head_width + mixer.mixed) * twice_the_keys


def layer_flops(arch: Architecture) -> tuple[int, int]:
    """The same for an average block."""
    dense, attention = zip(*(_block_flops(arch, block) for block in arch.blocks), strict=True)
    return sum(dense) // arch.layers, sum(attention) // arch.layers


def token_flops(arch: Architecture, frozen: bool = False) -> int:
    """What training on one token needs, forward and backward, with nothing computed twice.

    With `frozen` weights, as under LoRA, a dense product's backward pass is one product and not two.
    """
    dense, attention = layer_flops(arch)
    passes = 2 if frozen else 3
    return passes * (arch.layers * dense + 2 * arch.width * arch.vocab) + 3 * arch.layers * attention
