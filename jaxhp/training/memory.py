"""A device's memory at the peak of a step. The state is exact; activations are an estimate."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp

from jaxhp.config.architecture import Architecture
from jaxhp.config.layout import Layout, round_up
from jaxhp.model.blockwise import TILE
from jaxhp.model.logits import loss_chunks
from jaxhp.parallel.partition import Partition


@dataclass(frozen=True)
class Share:
    """The parameters on one device, before and after ZeRO splits them."""

    whole: int
    owned: int
    layer: int  # of `whole`, in one layer
    table: int  # of `whole`, in the token embedding
    layers: int  # in a chunk
    scanned: bool

    @classmethod
    def of(cls, partition: Partition) -> "Share":
        def size(key: str, *unsplit: str) -> int:
            leaf = partition.stored[key]
            parts = [partition.sizes[axis] for axes in leaf.splits for axis in axes if axis not in unsplit]
            return math.prod(leaf.shape) // math.prod(parts)

        keys, rows = partition.stored, partition.layout.interleave * partition.repeats
        return cls(
            whole=sum(size(key, "fsdp") for key in keys),
            owned=sum(map(size, keys)),
            layer=sum(size(key, "fsdp") for key in keys if key.startswith("slots.0.")) // rows,
            table=size("tokens.embedding", "fsdp"),
            layers=partition.repeats * partition.slots,
            scanned=partition.repeats > 1,
        )


def estimate_memory(
    shape: Architecture, layout: Layout, share: Share, compute: str, platform: str, kernel: str
) -> dict[str, int]:
    mesh, size = layout.mesh, jnp.dtype(compute).itemsize
    zero = layout.zero if mesh.fsdp > 1 else 0
    copy = size * (share.owned if zero == 3 else share.whole) if size < 4 or zero in (1, 2) else 0
    sums = 4 * (share.owned if zero > 1 else share.whole)
    # A scan returns its layers' gradients together, before they join the sums.
    fresh = sums // layout.interleave if share.scanned and (layout.accumulation > 1 or mesh.pipe > 1) else 0
    layer = layer_activations(shape, layout, share, size, platform, kernel)
    kinds = {
        "masters": 4 * share.owned,
        "moments": 8 * share.owned,
        "weights": copy + (size * max(share.layer, share.table) if zero == 3 else 0),
        "gradients": sums + fresh + 4 * (max(share.layer, share.table) if zero > 1 else share.table),
        "activations": round(_activations(shape, layout, share, size, layer)),
    }
    return kinds | {"total": sum(kinds.values())}


class LayerActivations(NamedTuple):
    """Bytes for one token in one layer."""

    needed: float  # by its backward pass
    kept: float  # from the forward pass; the rest is recomputed


def layer_activations(
    shape: Architecture, layout: Layout, share: Share, size: int, platform: str, kernel: str
) -> LayerActivations:
    mesh = layout.mesh
    stream = size * shape.width / (mesh.tensor if layout.sequence else 1)
    heads = size * shape.width / mesh.tensor
    routed = shape.experts_per_token * shape.capacity_factor if shape.experts else 1
    hidden = size * routed * shape.mlp_width / mesh.tensor
    inward = 2 if shape.family == "llama" else 1
    dense_inputs = size * shape.width * (1 + routed * (2 if shape.experts else 1))
    # The input of `attn.out` is the kernel's result, which takes room of its own once it is transposed or stacked.
    attended = 0 if kernel == "cudnn" and mesh.pipe == 1 and not share.scanned else heads
    attention = _kept_by_attention(shape, kernel, size, platform) / mesh.tensor + attended
    needed = 2 * stream + dense_inputs + attention + (inward + 1) * hidden
    products = 2 * stream + heads * (1 + 2 * shape.kv_heads / shape.heads) + inward * hidden
    return LayerActivations(needed, {"none": needed, "selective": products, "full": stream}[layout.recompute])


def _kept_by_attention(shape: Architecture, kernel: str, size: int, platform: str) -> float:
    """Bytes for one token: its query, key, value and result, and what the blockwise form adds."""
    channels = round_up(shape.head_width, 128) if platform == "tpu" else shape.head_width
    if kernel != "blockwise":
        return size * channels * 2 * (shape.heads + shape.kv_heads)
    scores = (4 + size) * shape.heads * shape.context
    tiled_copies = 3 * size * shape.width  # as much as the GPU compiler's peak shows
    return size * channels * 4 * shape.heads + (scores if shape.context <= TILE else tiled_copies)


def _activations(shape: Architecture, layout: Layout, share: Share, size: int, layer: LayerActivations) -> float:
    mesh, tokens = layout.mesh, layout.micro * shape.context
    slots = 2 * layout.interleave * mesh.pipe if mesh.pipe > 1 else 1  # the ring, and the slot that is being read
    rows = share.table // shape.width
    logits = 2 * size * rows / loss_chunks(tokens, rows, shape.width)  # and their gradient
    # An unrolled layer is recomputed while the one after it is still finishing its weights' gradients.
    working = layer.needed * (1 if share.scanned or layout.recompute == "none" else 2)
    return tokens * (layer.kept * share.layers * slots + max(working, logits))
