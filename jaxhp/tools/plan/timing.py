"""An estimate of a step's time. It ranks layouts; it has not been checked against real accelerators."""

import math
from collections import Counter

import jax.numpy as jnp

from jaxhp.base.config.chips import BETWEEN_HOSTS, HOST_GPUS, Chip
from jaxhp.base.config.layout import AXES, Layout
from jaxhp.layers.attention.kernels import kernel_on, key_heads
from jaxhp.models.architecture import Architecture
from jaxhp.models.memory import DeviceSizes, layer_activations, routed_rows, sum_bytes
from jaxhp.tools.plan.counts import Counts

EFFICIENCY = 0.6  # of the peak, in large products


def estimate_seconds(
    counts: Counts, arch: Architecture, layout: Layout, held: DeviceSizes, chip: Chip, compute: str
) -> float:
    """Products, then the work that waits on memory, then collectives, with no overlap."""
    rate = chip.float32_flops if compute == "float32" else chip.flops
    six_pass_rate = chip.flops / 6 if chip.runs("bfloat16") else chip.float32_flops
    seconds = ((counts.flops - counts.six_pass_flops) / rate + counts.six_pass_flops / six_pass_rate) / EFFICIENCY
    seconds += _bytes_outside_products(arch, layout, held, chip, compute) / chip.memory_rate
    sizes = layout.mesh.sizes
    for (kind, axes), size in counts.traffic.items():
        members = math.prod(sizes[axis] for axis in axes)
        sent = size if kind == "permute" else size * (members - 1) / members * (2 if kind == "all-reduce" else 1)
        span = math.prod(sizes[axis] for axis in AXES[min(map(AXES.index, axes), default=len(AXES)) :])
        slow = chip.platform == "gpu" and span > HOST_GPUS
        seconds += sent / (min(BETWEEN_HOSTS, chip.link_rate) if slow else chip.link_rate)
    return seconds


def _bytes_outside_products(arch: Architecture, layout: Layout, held: DeviceSizes, chip: Chip, compute: str) -> float:
    """The numbers of passes over each array are those of a step compiled for an H100."""
    mesh, size, tokens = layout.mesh, jnp.dtype(compute).itemsize, layout.micro_tokens(arch.context)
    kernel = kernel_on(chip, arch, layout, compute).name
    # Bytes for one token in one layer: norms and residuals, the activation function, and scores in blockwise form.
    stream = 26 * size * arch.width / (mesh.tensor if layout.sequence else 1)
    hidden = (8 if arch.traits.gated else 5) * size * routed_rows(arch) * arch.mlp_width / mesh.tensor
    scores = 20 * arch.heads * arch.context / mesh.tensor if kernel == "blockwise" else 0
    # A scan, and a pipeline's ring, each copy what is kept into a stack and out again.
    stacks = held.scanned + (mesh.pipe > 1)
    copies = 4 * stacks * layer_activations(arch, layout, held, size, chip.platform, kernel).kept
    layer = (stream + hidden + scores) * (1 if layout.recompute == "none" else 1.4) + copies
    logits = 4 * size * held.table / arch.width
    ticks = layout.interleave * layout.accumulation + mesh.pipe - 1
    activations = tokens * (layer * held.layers * ticks + logits * layout.accumulation)
    to_add = 2 * sum_bytes(layout) + 8 * layout.exact  # an exact sum cannot be added to inside a product
    weights_and_sums = layout.accumulation * (2 * size * held.whole + to_add * held.trained.whole)
    return activations + weights_and_sums


def approximate_counts(arch: Architecture, layout: Layout, held: DeviceSizes, compute: str) -> Counts:
    """The main terms of `counts.count_step`, quickly enough for a search over thousands of layouts."""
    mesh, size, tokens = layout.mesh, jnp.dtype(compute).itemsize, layout.micro_tokens(arch.context)
    microbatches, stream = layout.accumulation, tokens * arch.width * size
    ticks = layout.interleave * microbatches + mesh.pipe - 1
    passes, again = ticks * held.layers, layout.recompute == "full"
    dense, attention = arch.layer_flops()
    trained = held.trained
    forward = (
        dense * (2 + trained.layer / held.layer + again) + attention * (3.5 + (layout.recompute != "none"))
    ) / mesh.tensor
    copies = tuple(axis for axis in ("data", "expert", "context") if mesh.sizes[axis] > 1)
    heads = tokens * size * 2 * (arch.heads + key_heads(arch, mesh)) * arch.head_width / mesh.tensor  # q, k, v and y
    zero = layout.zero_stage
    each_tick = passes * held.layer + microbatches * 2 * held.table
    scattered = passes * trained.layer + microbatches * 2 * trained.table
    traffic = {
        ("all-reduce", ("tensor",)): (passes * (4 + again) + 2 * microbatches) * stream,
        ("all-gather", ("tensor",)): (2 * ticks + 5 * microbatches) * stream * (mesh.pipe > 1 and not layout.sequence),
        ("permute", ("pipe",)): 2 * ticks * stream / mesh.tensor * (mesh.pipe > 1),
        ("all-reduce", ("pipe",)): 4 * microbatches * stream / mesh.tensor,
        ("all-to-all", ("expert",)): passes * (4 + 2 * again) * stream * arch.experts_per_token * arch.capacity_factor,
        ("all-gather", ("fsdp",)): size * ((2 + again) * each_tick if zero == 3 else held.whole),
        ("reduce-scatter", ("fsdp",)): 4 * scattered if zero > 1 else sum_bytes(layout) * trained.whole,
        ("all-to-all", ("context",)): passes * (2 + (layout.recompute != "none")) * heads,
        ("all-reduce", copies): sum_bytes(layout) * trained.owned,
    }
    if arch.experts and not arch.capacity_factor:  # the experts travel, and not the tokens
        traffic["all-gather", ("expert",)] = passes * 2 * size * mesh.expert * held.layer
        traffic["reduce-scatter", ("expert",)] = passes * 4 * mesh.expert * trained.layer
    flops = tokens * (passes * forward + microbatches * (4 * held.table + 2 * trained.table))
    return Counts(Counter({key: round(value) for key, value in traffic.items()}), round(flops))
