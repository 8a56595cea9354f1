"""Where each parameter lives. Everything follows from the logical axes that it declares."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jaxhp.config.layout import Layout, round_up
from jaxhp.parallel.collectives import REPLICAS, VOCAB

MESH_AXES = {"vocab": VOCAB, "heads": ("tensor",), "hidden": ("tensor",), "expert": ("expert",), "width": ("fsdp",)}
VOCAB_TILE = 128


@dataclass(frozen=True)
class Declared:
    """A parameter as the model states it: of one layer, unpadded, with no trace of a mesh."""

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    mean: float = 0.0  # of the initial values
    std: float = 0.0


@dataclass(frozen=True)
class Stored:
    """An array of the training state: one parameter, or a stack of the same parameter of several layers."""

    declared: Declared
    names: tuple[str | None, ...]  # the parameter in each row of the stack; None pads a short chunk
    stacked: bool
    shape: tuple[int, ...]
    splits: tuple[tuple[str, ...], ...]  # the mesh axes over each dimension

    @property
    def spec(self) -> PartitionSpec:
        return self.spec_without()

    def spec_without(self, *left_out: str) -> PartitionSpec:
        return PartitionSpec(*(tuple(axis for axis in axes if axis not in left_out) or None for axes in self.splits))

    @property
    def fsdp_dim(self) -> int | None:
        """Counted from the end, so that it holds for one row of a stack too."""
        return next((dim - len(self.shape) for dim, axes in enumerate(self.splits) if "fsdp" in axes), None)


def split_name(name: str) -> tuple[int | None, str]:
    """`blocks.3.mlp.up.kernel` is `(3, "mlp.up.kernel")`; a parameter outside the blocks has no layer."""
    match = re.fullmatch(r"blocks\.(\d+)\.(.+)", name)
    return (int(match[1]), match[2]) if match else (None, name)


class Partition:
    """The stored form of a model's parameters under a layout.

    A chunk of layers is `repeats` scanned turns through a row of unrolled slots. The array
    `slots.U.mlp.up.kernel` stacks slot U's layers by stage, chunk and repeat, and is split over `pipe` by row.
    """

    def __init__(self, declared: Mapping[str, Declared], layout: Layout, scan: bool = False) -> None:
        self.declared, self.layout, self.sizes = dict(declared), layout, layout.mesh.sizes
        self.layers = _place_layers(len({split_name(name)[0] for name in declared} - {None}), layout, scan)
        self.stored: dict[str, Stored] = {}
        for name, parameter in declared.items():
            layer, inner = split_name(name)
            if layer is None:
                self.stored[name] = self._store(parameter, (name,), stacked=False)
            for slot in range(self.slots if layer == 0 else 0):
                names = tuple(f"blocks.{n}.{inner}" if n >= 0 else None for n in self.layers[..., slot].flat)
                self.stored[f"slots.{slot}.{inner}"] = self._store(parameter, names, stacked=True)

    @property
    def parameters(self) -> int:
        return sum(math.prod(declared.shape) for declared in self.declared.values())

    @property
    def repeats(self) -> int:
        return self.layers.shape[2]

    @property
    def slots(self) -> int:
        return self.layers.shape[3]

    @property
    def specs(self) -> dict[str, PartitionSpec]:
        return {key: leaf.spec for key, leaf in self.stored.items()}

    @property
    def batch_spec(self) -> PartitionSpec:
        return PartitionSpec(self._present(REPLICAS) or None)

    @property
    def summed_over(self) -> tuple[str, ...]:
        """The axes whose devices see different tokens. A gradient is reduced over those that do not split it."""
        return self._present(REPLICAS + (("tensor",) if self.layout.sequence else ()))

    def stack(self, logical: Mapping[str, Any], xp: Any = np) -> dict[str, Any]:
        """From one array a parameter to the stored form, with NumPy or `jax.numpy`."""
        arrays = {}
        for key, leaf in self.stored.items():
            rows = [logical[name] if name else xp.zeros(leaf.declared.shape, xp.float32) for name in leaf.names]
            array = xp.stack(rows) if leaf.stacked else rows[0]
            arrays[key] = xp.pad(array, [(0, full - n) for full, n in zip(leaf.shape, array.shape, strict=True)])
        return arrays

    def unstack(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """The inverse of `stack`: drops all padding."""
        logical = {}
        for key, leaf in self.stored.items():
            trim = tuple(slice(n) for n in leaf.declared.shape)
            for row, name in enumerate(leaf.names):
                logical[name] = arrays[key][(row, *trim) if leaf.stacked else trim]
        return {name: logical[name] for name in self.declared}

    def reduce_rows(self, reduce: Callable[..., Any], *trees: Mapping[str, Any]) -> dict[str, Any]:
        """Calls `reduce(dims, *arrays)` on each stored array as a stack, where `dims` are all but the rows."""
        return {
            key: reduce(
                tuple(range(1, len(leaf.declared.shape) + 1)),
                *(tree[key] if leaf.stacked else tree[key][None] for tree in trees),
            )
            for key, leaf in self.stored.items()
        }

    def by_parameter(self, reduced: Mapping[str, Any]) -> dict[str, Any]:
        """Names the rows that `reduce_rows` returns."""
        rows = {
            name: jax.tree.map(itemgetter(row), reduced[key])
            for key, leaf in self.stored.items()
            for row, name in enumerate(leaf.names)
        }
        return {name: rows[name] for name in self.declared}

    def _present(self, axes: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(axis for axis in axes if self.sizes[axis] > 1)

    def _store(self, parameter: Declared, names: tuple[str | None, ...], stacked: bool) -> Stored:
        # Vectors stay whole under ZeRO: they are a sliver of the model, and each split would cost a collective.
        axes = [None if axis == "width" and len(parameter.shape) == 1 else axis for axis in parameter.axes]
        splits = [self._present(MESH_AXES.get(axis or "", ())) for axis in axes]
        parts = [math.prod(self.sizes[axis] for axis in split) for split in splits]
        shape = [
            part * _shard_length(axis, -(-n // part))
            for axis, n, part in zip(axes, parameter.shape, parts, strict=True)
        ]
        if stacked:
            shape, splits = [len(names), *shape], [self._present(("pipe",)), *splits]
        return Stored(parameter, names, stacked, tuple(shape), tuple(splits))


def _shard_length(axis: str | None, length: int) -> int:
    """A large vocabulary is padded to whole tiles of a matrix unit. Left as it is, XLA pads it at every product."""
    return round_up(length, VOCAB_TILE) if axis == "vocab" and length > 8 * VOCAB_TILE else length


def _place_layers(count: int, layout: Layout, scan: bool) -> np.ndarray:
    """The layer at each `[stage, chunk, repeat, slot]`, or -1 where a chunk is one layer short."""
    stages, chunks = layout.mesh.pipe, layout.interleave
    runs = np.array_split(np.arange(count, dtype=np.int32), stages * chunks)
    longest = len(runs[0])
    table = np.stack([np.pad(run, (0, longest - len(run)), constant_values=-1) for run in runs])
    scanned = scan or longest > layout.unroll
    return table.reshape(chunks, stages, -1, 1 if scanned else longest).swapaxes(0, 1)
