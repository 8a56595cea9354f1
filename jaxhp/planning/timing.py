"""An estimate of a step's time. It ranks layouts; it has not been checked against real accelerators."""

import math
from collections import Counter

import jax.numpy as jnp

from jaxhp.config.architecture import Architecture
from jaxhp.config.chips import BETWEEN_HOSTS, HOST_GPUS, Chip
from jaxhp.config.layout import AXES, Layout
from jaxhp.model.kernels import kernel_on
from jaxhp.planning.counts import Counts
from jaxhp.training.memory import Share, layer_activations

EFFICIENCY = 0.6  # of the peak, in large products
FLOAT32_SLOWDOWN = 8


def estimate_seconds(
    counts: Counts, shape: Architecture, layout: Layout, share: Share, chip: Chip, compute: str
) -> float:
    """Products, then the work that waits on memory, then collectives, with no overlap."""
    seconds = counts.flops / (EFFICIENCY * chip.flops) * (FLOAT32_SLOWDOWN if compute == "float32" else 1)
    seconds += _bytes_outside_products(shape, layout, share, chip, compute) / chip.memory_rate
    sizes = layout.mesh.sizes
    for (kind, axes), size in counts.traffic.items():
        members = math.prod(sizes[axis] for axis in axes)
        sent = size if kind == "permute" else size * (members - 1) / members * (2 if kind == "all-reduce" else 1)
        span = math.prod(sizes[axis] for axis in AXES[min(map(AXES.index, axes), default=len(AXES)) :])
        slow = chip.platform == "gpu" and span > HOST_GPUS
        seconds += sent / (min(BETWEEN_HOSTS, chip.link_rate) if slow else chip.link_rate)
    return seconds


def _bytes_outside_products(shape: Architecture, layout: Layout, share: Share, chip: Chip, compute: str) -> float:
    """The numbers of passes over each array are those of a step compiled for an H100."""
    mesh, size, tokens = layout.mesh, jnp.dtype(compute).itemsize, layout.micro * shape.context
    kernel = kernel_on(chip, shape, compute).name
    routed = shape.experts_per_token * shape.capacity_factor if shape.experts else 1
    # Bytes for one token in one layer: norms and residuals, the activation function, and scores in blockwise form.
    stream = 26 * size * shape.width / (mesh.tensor if layout.sequence else 1)
    hidden = (8 if shape.family == "llama" else 5) * size * routed * shape.mlp_width / mesh.tensor
    scores = 50 * shape.heads * shape.context / mesh.tensor if kernel == "blockwise" else 0
    # A scan, and a pipeline's ring, each copy what is kept into a stack and out again.
    stacks = share.scanned + (mesh.pipe > 1)
    copies = 4 * stacks * layer_activations(shape, layout, share, size, chip.platform, kernel).kept
    layer = (stream + hidden + scores) * (1 if layout.recompute == "none" else 1.4) + copies
    logits = 4 * size * share.table / shape.width
    ticks = layout.interleave * layout.accumulation + mesh.pipe - 1
    activations = tokens * (layer * share.layers * ticks + logits * layout.accumulation)
    weights_and_sums = layout.accumulation * share.whole * (2 * size + 8)
    return activations + weights_and_sums


def approximate_counts(shape: Architecture, layout: Layout, share: Share, compute: str) -> Counts:
    """The main terms of `counts.count_step`, quickly enough for a search over thousands of layouts."""
    mesh, size, tokens = layout.mesh, jnp.dtype(compute).itemsize, layout.micro * shape.context
    microbatches, stream = layout.accumulation, layout.micro * shape.context * shape.width * size
    ticks = layout.interleave * microbatches + mesh.pipe - 1
    passes, again = ticks * share.layers, layout.recompute == "full"
    dense, attention = shape.layer_flops()
    forward = (dense * (3 + again) + attention * (3.5 + (layout.recompute != "none"))) / mesh.tensor
    replicas = tuple(axis for axis in ("data", "fsdp", "expert") if mesh.sizes[axis] > 1)
    zero = layout.zero if mesh.fsdp > 1 else 0
    each_tick = passes * share.layer + microbatches * 2 * share.table
    traffic = {
        ("all-reduce", ("tensor",)): (passes * (4 + again) + 2 * microbatches) * stream,
        ("all-gather", ("tensor",)): (2 * ticks + 5 * microbatches) * stream * (mesh.pipe > 1 and not layout.sequence),
        ("permute", ("pipe",)): 2 * ticks * stream / mesh.tensor * (mesh.pipe > 1),
        ("all-reduce", ("pipe",)): 4 * microbatches * stream / mesh.tensor,
        ("all-to-all", ("expert",)): passes
        * (4 + 2 * again)
        * stream
        * shape.experts_per_token
        * shape.capacity_factor,
        ("all-gather", ("fsdp",)): size * ((2 + again) * each_tick if zero == 3 else share.whole),
        ("reduce-scatter", ("fsdp",)): 4 * (each_tick if zero > 1 else share.whole),
        ("all-reduce", tuple(axis for axis in replicas if axis != "fsdp")): 4 * share.owned,
    }
    flops = tokens * (passes * forward + microbatches * 6 * share.table)
    return Counts(Counter({key: round(value) for key, value in traffic.items()}), round(flops))
