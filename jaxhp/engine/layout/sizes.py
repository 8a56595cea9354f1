"""How much of a model one device holds."""

import math
from collections.abc import Iterable

from jaxhp.base.config.layout import Layout
from jaxhp.core.outline import DeviceSizes, Held
from jaxhp.core.spmd import exact_sum
from jaxhp.engine.layout.partition import Partition
from jaxhp.engine.step.accumulate_exactly import few_terms


def device_sizes(partition: Partition) -> DeviceSizes:
    whole, trained, frozen = _held(partition), _held(partition.trained), partition.frozen
    if any(key.endswith(".lora_rows") for key in partition.trained.stored):  # their gradient is cut from the table's
        trained = trained._replace(table=whole.table)
    return DeviceSizes(
        *whole,
        trained=trained,
        frozen_bytes=sum(leaf.dtype.itemsize * _on_device(frozen, [key]) for key, leaf in frozen.stored.items()),
        layers=partition.repeats * partition.slots,
        scanned=partition.repeats > 1,
    )


def sum_bytes(layout: Layout) -> int:
    """For one parameter's sum of gradients."""
    if not layout.exact:
        return 4
    return 4 * count if (count := few_terms(layout)) else exact_sum.BYTES


def _held(partition: Partition) -> Held:
    rows, stored = partition.layout.interleave * partition.repeats, partition.stored
    slots = ([key for key in stored if key.startswith(f"slots.{slot}.")] for slot in range(partition.slots))
    tables = ([key] for key, leaf in stored.items() if "vocab" in leaf.declared.axes)
    return Held(
        whole=_on_device(partition, stored, unsplit="fsdp"),
        owned=_on_device(partition, stored),
        layer=max((_on_device(partition, keys, unsplit="fsdp") for keys in slots), default=0) // rows,
        table=max((_on_device(partition, keys, unsplit="fsdp") for keys in tables), default=0),
    )


def _on_device(partition: Partition, keys: Iterable[str], unsplit: str | None = None) -> int:
    """The parameters of these stored arrays, once they are gathered over the axis `unsplit`."""
    total = 0
    for leaf in (partition.stored[key] for key in keys):
        parts = [partition.sizes[axis] for axes in leaf.splits for axis in axes if axis != unsplit]
        total += math.prod(leaf.shape) // math.prod(parts)
    return total
