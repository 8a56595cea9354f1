"""How much of a model one device holds."""

import math
from collections.abc import Callable, Iterable

from jaxhp.base.config.layout import Layout
from jaxhp.core.outline import DeviceSizes, Held
from jaxhp.core.spmd import exact_sum
from jaxhp.engine.layout.partition import Partition, Stored
from jaxhp.engine.step.accumulate_exactly import few_terms


def device_sizes(partition: Partition) -> DeviceSizes:
    whole, trained, frozen = _held(partition), _held(partition.trained), partition.frozen
    if any(key.endswith(".lora_rows") for key in partition.trained.stored):  # their gradient is cut from the table's
        trained = trained._replace(table=whole.table)
    packed = frozen.only({name for name, declared in frozen.declared.items() if declared.codec})
    rows = partition.layout.interleave * partition.repeats
    return DeviceSizes(
        *whole,
        trained=trained,
        frozen_bytes=_held(frozen, _bytes).owned,
        packed=_held(packed),
        packed_bytes=_held(packed, _bytes),
        largest_packed=max((_on_device(packed, [key], _values, "fsdp") for key in packed.stored), default=0) // rows,
        layers=partition.repeats * partition.slots,
        scanned=partition.repeats > 1,
    )


def second_bytes(partition: Partition) -> tuple[int, int]:
    """Of a reference's or a teacher's own weights: those that a device holds, and those that a whole step gathers.

    What ZeRO 3 gathers is gone before the backward pass, where the peak is.
    """
    held, zero = _held(partition, _bytes), partition.layout.zero_stage
    return held.owned, held.whole if zero in (1, 2) else 0


def sum_bytes(layout: Layout) -> int:
    """For one parameter's sum of gradients."""
    if not layout.exact:
        return 4
    return 4 * count if (count := few_terms(layout)) else exact_sum.BYTES


def _values(leaf: Stored) -> int:
    return leaf.size


def _bytes(leaf: Stored) -> int:
    return math.prod(leaf.shape) * leaf.dtype.itemsize


def _held(partition: Partition, count: Callable[[Stored], int] = _values) -> Held:
    rows, stored = partition.layout.interleave * partition.repeats, partition.stored
    slots = ([key for key in stored if key.startswith(f"slots.{slot}.")] for slot in range(partition.slots))
    tables = ([key] for key, leaf in stored.items() if "vocab" in leaf.declared.axes)
    return Held(
        whole=_on_device(partition, stored, count, unsplit="fsdp"),
        owned=_on_device(partition, stored, count),
        layer=max((_on_device(partition, keys, count, unsplit="fsdp") for keys in slots), default=0) // rows,
        table=max((_on_device(partition, keys, count, unsplit="fsdp") for keys in tables), default=0),
    )


def _on_device(
    partition: Partition, keys: Iterable[str], count: Callable[[Stored], int], unsplit: str | None = None
) -> int:
    """The `count` of these stored arrays, once they are gathered over the axis `unsplit`."""
    total = 0
    for leaf in (partition.stored[key] for key in keys):
        parts = [partition.sizes[axis] for axes in leaf.splits for axis in axes if axis != unsplit]
        total += count(leaf) // math.prod(parts)
    return total
