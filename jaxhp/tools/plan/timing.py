"""An estimate of a step's time. It ranks layouts; it has not been checked against real accelerators."""

import math
from collections import Counter

from jaxhp.base.config.chips import BETWEEN_HOSTS, HOST_GPUS, Chip
from jaxhp.base.config.layout import AXES
from jaxhp.core.outline import Costs, Placed
from jaxhp.tools.plan.counts import Counts

EFFICIENCY = 0.6  # of the peak, in large products


def estimate_seconds(counts: Counts, costs: Costs, placed: Placed, chip: Chip, compute: str) -> float:
    """Products, then the work that waits on memory, then collectives, with no overlap."""
    rate = chip.float32_flops if compute == "float32" else chip.flops
    six_pass_rate = chip.flops / 6 if chip.runs("bfloat16") else chip.float32_flops
    seconds = ((counts.flops - counts.six_pass_flops) / rate + counts.six_pass_flops / six_pass_rate) / EFFICIENCY
    seconds += costs.bytes_outside_products(placed) / chip.memory_rate
    sizes = placed.layout.mesh.sizes
    for (kind, axes), size in counts.traffic.items():
        members = math.prod(sizes[axis] for axis in axes)
        sent = size if kind == "permute" else size * (members - 1) / members * (2 if kind == "all-reduce" else 1)
        span = math.prod(sizes[axis] for axis in AXES[min(map(AXES.index, axes), default=len(AXES)) :])
        slow = chip.platform == "gpu" and span > HOST_GPUS
        seconds += sent / (min(BETWEEN_HOSTS, chip.link_rate) if slow else chip.link_rate)
    return seconds


def approximate_counts(costs: Costs, placed: Placed) -> Counts:
    traffic, flops = costs.traffic_and_flops(placed)
    return Counts(Counter({key: round(value) for key, value in traffic.items()}), round(flops))
