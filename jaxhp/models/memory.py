"""A device's memory at the peak of the GPT's step, by formula. The state is exact; activations are an estimate."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp

from jaxhp.base.config.layout import Layout, round_up
from jaxhp.core.spmd import exact_sum
from jaxhp.data.sampling.source import MOST_DOCUMENTS
from jaxhp.engine.layout.partition import Partition
from jaxhp.engine.step.accumulate_exactly import few_terms
from jaxhp.layers.attention.blockwise import STRIP
from jaxhp.layers.attention.kernels import cudnn_call, key_heads
from jaxhp.layers.attention.workspace import PACKS_GROUPED_KEYS
from jaxhp.layers.logits import loss_chunks
from jaxhp.models.architecture import Architecture


class Held(NamedTuple):
    """Parameters on one device, before and after ZeRO splits them."""

    whole: int
    owned: int
    layer: int  # of `whole`, in one layer
    table: int  # of `whole`, in the token embedding

    @classmethod
    def of(cls, partition: Partition) -> "Held":
        rows = partition.layout.interleave * partition.repeats
        last_slot = [key for key in partition.stored if key.startswith(f"slots.{partition.slots - 1}.")]
        return cls(
            whole=parameters_on_device(partition, unsplit="fsdp"),
            owned=parameters_on_device(partition),
            layer=parameters_on_device(partition, last_slot, unsplit="fsdp") // rows,
            table=parameters_on_device(partition, partition.stored.keys() & {"tokens.embedding"}, unsplit="fsdp"),
        )


@dataclass(frozen=True)
class DeviceSizes:
    """A model on one device. The first four are as in `Held`, for all its parameters."""

    whole: int
    owned: int
    layer: int
    table: int
    trained: Held
    frozen_bytes: int
    layers: int  # in a chunk
    scanned: bool

    @classmethod
    def of(cls, partition: Partition) -> "DeviceSizes":
        whole, trained, frozen = Held.of(partition), Held.of(partition.trained), partition.frozen
        if "tokens.lora_rows" in partition.trained.stored:  # their gradient is cut from the whole table's
            trained = trained._replace(table=whole.table)
        return cls(
            *whole,
            trained=trained,
            frozen_bytes=sum(
                leaf.dtype.itemsize * parameters_on_device(frozen, [key]) for key, leaf in frozen.stored.items()
            ),
            layers=partition.repeats * partition.slots,
            scanned=partition.repeats > 1,
        )


def parameters_on_device(partition: Partition, keys: Iterable[str] | None = None, unsplit: str | None = None) -> int:
    """Of these stored arrays, or of all, once they are gathered over the axis `unsplit`."""
    total = 0
    for key in partition.stored if keys is None else keys:
        leaf = partition.stored[key]
        parts = [partition.sizes[axis] for axes in leaf.splits for axis in axes if axis != unsplit]
        total += math.prod(leaf.shape) // math.prod(parts)
    return total


def copies_and_sums(layout: Layout, held: DeviceSizes, compute: str) -> tuple[int, int]:
    """The bytes that any model holds throughout a step: the weights' copies for computing, and the gradient sums."""
    size, zero, trained = jnp.dtype(compute).itemsize, layout.zero_stage, held.trained
    cast = size * trained.owned if size < 4 else 0
    copies = size * held.whole if zero in (1, 2) else cast  # those two gather the frozen weights too
    return copies, sum_bytes(layout) * (trained.owned if zero > 1 else trained.whole)


def sum_bytes(layout: Layout) -> int:
    """For one parameter's sum of gradients."""
    if not layout.exact:
        return 4
    return 4 * count if (count := few_terms(layout)) else exact_sum.BYTES


def routed_rows(arch: Architecture) -> float:
    """How many rows of an MLP's input a token takes up: with experts, its choices and their spare room."""
    return arch.experts_per_token * (arch.capacity_factor or 2) if arch.experts else 1


def estimate_memory(
    arch: Architecture, layout: Layout, held: DeviceSizes, compute: str, platform: str, kernel: str
) -> dict[str, int]:
    mesh, size, zero, trained = layout.mesh, jnp.dtype(compute).itemsize, layout.zero_stage, held.trained
    copies, sums = copies_and_sums(layout, held, compute)
    # A scan returns its layers' gradients together, before they join the sums.
    fresh = sums // layout.interleave if held.scanned and (layout.accumulation > 1 or mesh.pipe > 1) else 0
    if layout.exact:  # a microbatch's gradients are whole, whatever the ZeRO stage
        fresh = 4 * trained.whole
    if arch.experts and not arch.capacity_factor:  # one layer's experts, gathered and then copied for their tiles
        copies, sums = copies + 3 * size * mesh.expert * held.layer, sums + 3 * 4 * mesh.expert * trained.layer
    layer = layer_activations(arch, layout, held, size, platform, kernel)
    kinds = {
        "masters": 4 * trained.owned,
        "moments": 8 * trained.owned,
        **({"frozen": held.frozen_bytes} if held.frozen_bytes else {}),
        "weights": copies + (size * max(held.layer, held.table) if zero == 3 else 0),
        "gradients": sums + fresh + 4 * (max(trained.layer, trained.table) if zero > 1 else trained.table),
        "activations": round(_activations(arch, layout, held, size, layer)),
        **({"workspace": workspace} if (workspace := _workspace(arch, layout, size, kernel)) else {}),
    }
    return kinds | {"total": sum(kinds.values())}


class LayerActivations(NamedTuple):
    """Bytes for one token in one layer."""

    needed: float  # by its backward pass
    kept: float  # from the forward pass; the rest is recomputed


def layer_activations(
    arch: Architecture, layout: Layout, held: DeviceSizes, size: int, platform: str, kernel: str
) -> LayerActivations:
    mesh = layout.mesh
    stream = size * arch.width / (mesh.tensor if layout.sequence else 1)
    heads = size * arch.heads * arch.head_width / mesh.tensor
    routed = routed_rows(arch)
    hidden = size * routed * arch.mlp_width / mesh.tensor
    inward = 2 if arch.traits.gated else 1
    dense_inputs = size * arch.width * (1 + routed * (2 if arch.experts else 1))
    # The input of `attn.out` is the kernel's result, which takes room of its own once it is transposed or stacked.
    attended = 0 if kernel == "cudnn" and mesh.pipe == mesh.context == 1 and not held.scanned else heads
    attention = _kept_by_attention(arch, key_heads(arch, mesh), kernel, size, platform) / mesh.tensor + attended
    norm_inputs = (4 if arch.traits.post_norms else 2) * stream
    if arch.qk_norm:
        norm_inputs += heads * (1 + arch.kv_heads / arch.heads)
    needed = norm_inputs + dense_inputs + attention + (inward + 1) * hidden
    products = 2 * stream + heads * (1 + 2 * arch.kv_heads / arch.heads) + inward * hidden
    return LayerActivations(needed, {"none": needed, "selective": products, "full": stream}[layout.recompute])


def _kept_by_attention(arch: Architecture, kv_heads: int, kernel: str, size: int, platform: str) -> float:
    """Bytes for one token: its query, key, value and result, and what the blockwise form adds."""
    channels = round_up(arch.head_width, 128) if platform == "tpu" else arch.head_width
    if kernel == "cudnn" and arch.separate_documents:  # a statistic for every document
        keys = kv_heads if PACKS_GROUPED_KEYS else arch.heads
        return size * channels * 2 * (arch.heads + keys) + 4 * MOST_DOCUMENTS * arch.heads
    if kernel != "blockwise" or arch.context > STRIP:
        return size * channels * 2 * (arch.heads + kv_heads)
    scores = (4 + size) * arch.heads * arch.context  # which a short sequence keeps
    return size * channels * 4 * arch.heads + scores


def _workspace(arch: Architecture, layout: Layout, size: int, kernel: str) -> int:
    """What attention needs for a moment, in one layer's backward pass."""
    if kernel == "cudnn":
        return cudnn_call(arch, layout).workspace
    if kernel == "splash" or arch.context <= STRIP:
        return 0
    heads = arch.heads // (layout.mesh.tensor * layout.mesh.context)
    keys = min(max(arch.windows) + STRIP, arch.context)
    return layout.micro * heads * STRIP * keys * (4 + 2 * size)  # a strip's scores, probabilities and their gradient


def _activations(arch: Architecture, layout: Layout, held: DeviceSizes, size: int, layer: LayerActivations) -> float:
    mesh, tokens = layout.mesh, layout.micro_tokens(arch.context)
    slots = 2 * layout.interleave * mesh.pipe if mesh.pipe > 1 else 1  # the ring, and the slot that is being read
    rows = held.table // arch.width
    logits = 2 * size * rows / loss_chunks(tokens, rows, arch.width)  # and their gradient
    # An unrolled layer is recomputed while the one after it is still finishing its weights' gradients.
    working = layer.needed * (1 if held.scanned or layout.recompute == "none" else 2)
    return tokens * (layer.kept * held.layers * slots + max(working, logits))
