"""Where each parameter lives. Everything follows from the logical axes that it declares."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from operator import itemgetter
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxhp.base.arithmetic import round_up
from jaxhp.base.config.layout import Layout
from jaxhp.base.names import split_name
from jaxhp.core.parameters import Declared, by_block, shard_length
from jaxhp.core.precision.policy import FLOAT32
from jaxhp.core.quantisation import WORD, Packing, pack, unpack
from jaxhp.core.spmd.collectives import REPLICAS, TARGETS, VOCAB
from jaxhp.engine.layout.slots import Kinds, numbered, place_blocks

# The mesh axes that split each logical axis. Any other is never split. One that they do not divide is padded.
MESH_AXES = {
    "vocab": VOCAB,
    "heads": ("tensor",),
    "hidden": ("tensor",),
    "expert": ("expert",),
    "width": ("fsdp",),
    "rows": ("fsdp",),  # in place of `width`, for a parameter that has none to split
}

AnyArray = TypeVar("AnyArray", np.ndarray, jax.Array)


@dataclass(frozen=True)
class Stored:
    """An array of the training state: one parameter, or a stack of the same parameter of several layers."""

    declared: Declared
    names: tuple[str | None, ...]  # the parameter in each row of the stack; None for a row of zeros
    stacked: bool
    shape: tuple[int, ...]
    splits: tuple[tuple[str, ...], ...]  # the mesh axes over each dimension
    dtype: np.dtype = FLOAT32
    packing: Packing | None = None  # of a quantised matrix, whose words are what `shape` and `dtype` describe

    @property
    def size(self) -> int:
        """The values that it holds."""
        size = math.prod(self.shape)
        return size // self.shape[-2] * self.declared.shape[-2] if self.packing else size

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape[self.stacked :]

    @property
    def spec(self) -> PartitionSpec:
        return self.spec_without()

    def spec_without(self, *left_out: str) -> PartitionSpec:
        return PartitionSpec(*(tuple(axis for axis in axes if axis not in left_out) or None for axes in self.splits))

    @property
    def fsdp_dim(self) -> int | None:
        """Counted from the end, so that it holds for one row of a stack too."""
        return next((dim - len(self.shape) for dim, axes in enumerate(self.splits) if "fsdp" in axes), None)

    def stack(self, logical: Mapping[str, AnyArray], xp: ModuleType = np) -> AnyArray:
        """This array, from the parameters by name."""
        given = (logical[name] if name else xp.zeros(self.declared.shape, self.dtype) for name in self.names)
        if self.packing:
            rows = [xp.asarray(pack(row, self.packing, self.row_shape)) for row in given]
        else:
            rows = [row.astype(self.dtype) for row in given]
        array = xp.stack(rows) if self.stacked else rows[0]
        if array.shape == self.shape:
            return array
        return xp.pad(array, [(0, full - n) for full, n in zip(self.shape, array.shape, strict=True)])

    def parameter(self, row: AnyArray) -> AnyArray:
        """From one row of this array, without its padding."""
        values: Any = row
        if self.packing:
            values = unpack(row, replace(self.packing, inputs=self.declared.shape[-2]), FLOAT32)
        return values[tuple(slice(n) for n in self.declared.shape)]


class Partition:
    """The stored form of a model's parameters under a layout.

    The layers `blocks.N` are dealt to the stages' slots (see `slots`). The array `slots.U.mlp.up.kernel` stacks slot
    U's layers by stage, chunk and repeat, and is split over `pipe` by row. With 8 equal layers unrolled on 2 stages,
    `slots.0.*` stacks layers 0 and 4.

    Args:
      kinds, lone_branches: as for `place_blocks`. By default blocks of one shape are of one kind. With no kinds, every
        parameter is stored under its own name, as for a model whose blocks cannot be run as a stack.
    """

    def __init__(
        self, declared: Mapping[str, Declared], layout: Layout, kinds: Kinds | None = None, lone_branches: bool = False
    ) -> None:
        self.declared, self.layout, self.sizes = dict(declared), layout, layout.mesh.sizes
        places = {name: (None, name) if kinds == () else split_name(name) for name in declared}
        self.depth = len(kinds or {layer for layer, _ in places.values()} - {None})
        blocks = by_block(declared, self.depth)
        # Rows of one stack may differ in whether they train or decay.
        shapes = numbered([{name: one.as_built for name, one in block.items()} for block in blocks])
        kinds = numbered(list(zip(shapes, kinds or shapes, strict=True)))
        self.layers = place_blocks(shapes, kinds, layout, lone_branches)
        slot_of = {layer: slot for (*_, slot), layer in np.ndenumerate(self.layers)}
        like = {slot: shapes[layer] for layer, slot in slot_of.items() if layer >= 0}  # the first block of its shape
        self.stored: dict[str, Stored] = {}
        for name, (layer, inner) in places.items():
            if layer is None:
                self.stored[name] = self._store(declared[name], (name,), stacked=False)
            for slot in sorted(slot for slot in like if like[slot] == layer):
                names = tuple(f"blocks.{n}.{inner}" if n >= 0 else None for n in self.layers[..., slot].flat)
                self.stored[f"slots.{slot}.{inner}"] = self._store(declared[name], names, stacked=True)

    def only(self, names: Collection[str]) -> "Partition":
        """The same places, for these parameters alone. A stack that has others too holds zeros in their rows."""
        part = copy.copy(self)
        part.declared = {name: declared for name, declared in self.declared.items() if name in names}
        part.stored = {}
        for key, leaf in self.stored.items():
            rows = tuple(name if name in part.declared else None for name in leaf.names)
            if dtypes := {part.declared[name].dtype for name in rows if name}:
                dtype = dtypes.pop() if len(dtypes) == 1 else FLOAT32
                part.stored[key] = replace(leaf, names=rows, dtype=WORD if leaf.packing else dtype)
        return part

    @property
    def trained(self) -> "Partition":
        return self.only({name for name, declared in self.declared.items() if declared.trains})

    @property
    def frozen(self) -> "Partition":
        return self.only({name for name, declared in self.declared.items() if not declared.trains})

    def select(self, part: "Partition", arrays: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """From arrays in this stored form to that of a `part` of it."""
        selected = {}
        for key, leaf in part.stored.items():
            array = arrays[key]
            rows_by_dtype: defaultdict[np.dtype, list[int]] = defaultdict(list)
            for row, name in enumerate(leaf.names):
                if name:
                    rows_by_dtype[WORD if leaf.packing else part.declared[name].dtype].append(row)
            if leaf.names == self.stored[key].names and len(rows_by_dtype) == 1:
                selected[key] = array.astype(leaf.dtype)
                continue
            selected[key] = jnp.zeros_like(array, leaf.dtype)
            for dtype, rows in rows_by_dtype.items():  # each row is rounded as it would be in a stack of its own
                chosen = np.isin(np.arange(len(array)), rows).reshape(-1, *[1] * (array.ndim - 1))
                selected[key] = jnp.where(chosen, array.astype(dtype).astype(leaf.dtype), selected[key])
        return selected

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
    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {key: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for key, leaf in self.stored.items()}

    @property
    def batch_spec(self) -> PartitionSpec:
        return PartitionSpec(self._present(REPLICAS) or None)

    @property
    def summed_over(self) -> tuple[str, ...]:
        """The axes whose devices see different tokens. A gradient is reduced over those that do not split it."""
        return self._present(TARGETS + (("tensor",) if self.layout.sequence else ()))

    def stack(self, logical: Mapping[str, AnyArray], xp: ModuleType = np) -> dict[str, AnyArray]:
        """From one array a parameter to the stored form, with NumPy or `jax.numpy`."""
        return {key: leaf.stack(logical, xp) for key, leaf in self.stored.items()}

    def unstack(self, arrays: Mapping[str, AnyArray]) -> dict[str, AnyArray]:
        """The inverse of `stack`: drops all padding."""
        logical = {}
        for key, leaf in self.stored.items():
            for row, name in enumerate(leaf.names):
                logical[name] = leaf.parameter(arrays[key][row] if leaf.stacked else arrays[key])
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
            part * shard_length(axis, math.ceil(n / part))
            for axis, n, part in zip(axes, parameter.shape, parts, strict=True)
        ]
        packing = None
        if parameter.codec:  # ZeRO gathers the words before they are unpacked, so it may cut them anywhere
            unpackers = 1 if "fsdp" in splits[-2] else parts[-2]
            packing = Packing.of(parameter.codec, math.ceil(parameter.shape[-2] / unpackers), unpackers)
            shape[-2] = round_up(unpackers * packing.words, parts[-2])
        if stacked:
            shape, splits = [len(names), *shape], [self._present(("pipe",)), *splits]
        return Stored(parameter, names, stacked, tuple(shape), tuple(splits), WORD if packing else FLOAT32, packing)
