"""Between the stored form and one sharded array for each parameter, without gathering a large model anywhere."""

import math
from collections.abc import Callable, Mapping
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxhp.base.runtime import cluster
from jaxhp.core.quantisation import Packing, pack
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd.noise import rounded_at_random, seed_of
from jaxhp.engine.layout.partition import Partition, Stored

PIECE_BYTES = 2**31  # on a device

# Reads the parameters of these names, each whole and with that sharding, in any floating dtype.
Read = Callable[[Mapping[str, jax.ShapeDtypeStruct]], dict[str, Array]]


class Resharder:
    """JAX cannot split a stack's rows into layers, nor 50,257 rows in two, while devices hold different rows.

    So the mesh axes over such a dimension first move to one that they divide, which is an all-to-all.

    Args:
      at_random: how `stack` rounds an array that is wider than its parameter: so, or to the nearest.
    """

    def __init__(self, partition: Partition, mesh: Mesh | AbstractMesh, at_random: bool = False) -> None:
        moved = {key: _moved(leaf, partition.sizes) for key, leaf in partition.stored.items()}
        self._partition, self._at_random = partition, at_random
        self._between = {key: NamedSharding(mesh, PartitionSpec(*splits)) for key, splits in moved.items()}
        self.logical = {
            name: jax.ShapeDtypeStruct(
                leaf.declared.shape,
                partition.declared[name].dtype,
                sharding=NamedSharding(mesh, PartitionSpec(*moved[key][leaf.stacked :])),
            )
            for key, leaf in partition.stored.items()
            for name in leaf.names
            if name
        }
        stored = {key: NamedSharding(mesh, spec) for key, spec in partition.specs.items()}
        self.shardings = {name: array.sharding for name, array in self.logical.items()}
        self.unstack = jax.jit(self._unstack, out_shardings=self.shardings)
        self.stack = jax.jit(self._stack, out_shardings=stored)

    def _unstack(self, stored: dict[str, Array]) -> dict[str, Array]:
        stored = {
            key: _by_column(stored[key], leaf.spec, self._between[key].mesh) if leaf.packing else stored[key]
            for key, leaf in self._partition.stored.items()
        }
        logical = self._partition.unstack(jax.lax.with_sharding_constraint(stored, self._between))
        return {name: array.astype(self.logical[name].dtype) for name, array in logical.items()}

    def _stack(self, logical: dict[str, Array]) -> dict[str, Array]:
        def cast(name: str, array: Array) -> Array:
            dtype = array.dtype if self._partition.declared[name].codec else self.logical[name].dtype
            return rounded_at_random(array, dtype, seed_of(name)) if self._at_random else array.astype(dtype)

        stored = self._partition.stack({name: cast(name, logical[name]) for name in self.logical}, jnp)
        return jax.lax.with_sharding_constraint(stored, self._between)


def pieces(partition: Partition) -> list[Partition]:
    """Parts of a model that a device has room to hold twice, while their form changes.

    A part has whole stacks, but for quantised ones, which a device need not have room to hold unpacked.
    """
    names: list[set[str]] = []
    size = 0
    for leaf in partition.stored.values():
        groups = [(name,) for name in leaf.names if name] if leaf.packing else [leaf.names]
        devices = math.prod(partition.sizes[axis] for axes in leaf.splits for axis in axes)
        for group in groups:
            more = 4 * leaf.size * len(group) // len(leaf.names) // devices
            if not names or size + more > PIECE_BYTES:
                names.append(set())
                size = 0
            names[-1].update(filter(None, group))
            size += more
    return [partition.only(piece) for piece in names]


def from_host(arrays: Mapping[str, np.ndarray], like: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Array]:
    """Arrays that every process holds, with the shardings of `like`."""
    return {
        name: jax.make_array_from_callback(a.shape, like[name].sharding, a.__getitem__) for name, a in arrays.items()
    }


def read_stored(
    read: Read, partition: Partition, mesh: Mesh | AbstractMesh, at_random: bool = False
) -> dict[str, Array]:
    """Reads the partition's parameters straight onto the mesh, in stored form."""
    quantised = {name for name, declared in partition.declared.items() if declared.codec}
    stored = _read_quantised(read, partition.only(quantised), mesh)
    for piece in pieces(partition.only(partition.declared.keys() - quantised)):
        resharder = Resharder(piece, mesh, at_random)
        stored |= jax.block_until_ready(cluster.call(resharder.stack, read(resharder.logical)))
    return stored


def _read_quantised(read: Read, partition: Partition, mesh: Mesh | AbstractMesh) -> dict[str, Array]:
    """Packs one matrix at a time, into its row of a stack."""
    shardings = {key: NamedSharding(mesh, spec) for key, spec in partition.specs.items()}
    stored = {key: jnp.zeros(leaf.shape, leaf.dtype, device=shardings[key]) for key, leaf in partition.stored.items()}

    @cache
    def writer(packing: Packing, sharding: NamedSharding, *types: jax.ShapeDtypeStruct) -> jax.stages.Compiled:
        write = jax.jit(partial(_with_row, packing, sharding), out_shardings=sharding, donate_argnums=0)
        return cluster.compiled(write, *types, np.int32(0))

    for piece in pieces(partition):
        matrices = read(Resharder(piece, mesh).logical)
        for key, leaf in piece.stored.items():
            for row, name in enumerate(leaf.names):
                if name:
                    inputs = stored[key], matrices.pop(name)
                    types = (jax.ShapeDtypeStruct(one.shape, one.dtype, sharding=one.sharding) for one in inputs)
                    write = writer(leaf.packing, shardings[key], *types)
                    stored[key] = jax.block_until_ready(write(*inputs, np.int32(row)))
    return stored


def _with_row(packing: Packing, sharding: NamedSharding, stack: Array, matrix: Array, row: Array) -> Array:
    """`stack.at[row].set(pack(matrix))`, for which no stage gathers the rows of another."""
    spec = sharding.spec

    @jax.shard_map(mesh=sharding.mesh, in_specs=(spec, jax.P(), jax.P(*spec[1:])), out_specs=spec)
    def written(rows: Array, row: Array, words: Array) -> Array:
        return rows.at[row - c.index("pipe") * len(rows)].set(words, mode="drop", wrap_negative_indices=False)

    return written(stack, row, _by_column(pack(matrix, packing, stack.shape[1:]), spec, sharding.mesh))


def _by_column(words: Array, stack: PartitionSpec, mesh: Mesh | AbstractMesh) -> Array:
    """A stack or a row of it, gathered over rows and inputs. XLA knows no direct way between the two forms of it."""
    _, *experts, _, columns = stack
    spec = jax.P(*[None] * (words.ndim == len(stack)), *experts, None, columns)
    return jax.lax.with_sharding_constraint(words, NamedSharding(mesh, spec))


def _moved(leaf: Stored, sizes: dict[str, int]) -> list[tuple[str, ...] | None]:
    """The axes over each dimension of the stored array, with none over its rows or over padding."""
    true_shape = (*[None] * leaf.stacked, *leaf.declared.shape)
    stays = [dim for dim, length in enumerate(leaf.shape) if length == true_shape[dim]]
    splits = [axes if dim in stays else () for dim, axes in enumerate(leaf.splits)]
    for axis in [axis for dim, axes in enumerate(leaf.splits) if dim not in stays for axis in axes]:
        fits = (dim for dim in stays if leaf.shape[dim] % math.prod(sizes[a] for a in (*splits[dim], axis)) == 0)
        if (dim := next(fits, None)) is not None:
            splits[dim] += (axis,)
    return [axes or None for axes in splits]
