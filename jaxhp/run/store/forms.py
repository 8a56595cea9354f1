"""Between a tree of the training state and the named, whole arrays that a checkpoint holds."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxhp.base.runtime import cluster
from jaxhp.core.spmd import noise
from jaxhp.core.weights import Arrays
from jaxhp.engine.layout.partition import Partition
from jaxhp.engine.layout.reshard import Resharder

Saver = Callable[[Arrays], Arrays]  # from a tree of the state to the arrays to write


class Inspection(NamedTuple):
    checksums: dict[str, int]  # by name; the same on every mesh
    sound: bool  # False if it must not be saved


class Form(Protocol):
    """How one tree is held.

    Attributes:
      saved: the shape, dtype and sharding of each array as it is written and read.
    """

    saved: dict[str, jax.ShapeDtypeStruct]

    def saver(self, tree: Arrays) -> Saver:
        """Returns a function from `tree` to its saved arrays. Any compiling is done now, by all processes together."""

    def restored(self, saved: Arrays) -> Arrays:
        """The inverse of that function."""

    def inspect(self, tree: Arrays) -> Inspection:
        """Looks at every value of `tree`."""


class StoredForm:
    """A `Form` like the parameters': stacked, padded and split as the layout says."""

    def __init__(self, partition: Partition, resharder: Resharder, mesh: Mesh | AbstractMesh) -> None:
        self._partition, self._resharder = partition, resharder
        self._inspect = jax.jit(partial(partition.reduce_rows, _by_row), out_shardings=NamedSharding(mesh, jax.P()))
        self.saved = self._resharder.logical

    def saver(self, tree: Arrays) -> Saver:
        return cluster.compiled(self._resharder.unstack, tree)

    def restored(self, saved: Arrays) -> Arrays:
        return cluster.call(self._resharder.stack, saved)

    def inspect(self, tree: Arrays) -> Inspection:
        rows = self._partition.by_parameter(jax.device_get(cluster.call(self._inspect, tree)))
        checksums = {name: int(checksum) for name, (checksum, _) in rows.items()}
        return Inspection(checksums, all(finite for _, finite in rows.values()))


class PlainForm:
    """A `Form` for arrays that are whole already, of any dtype. An optimizer may hold an infinity on purpose."""

    def __init__(
        self,
        like: Mapping[str, jax.ShapeDtypeStruct],
        shardings: Mapping[str, NamedSharding],
        mesh: Mesh | AbstractMesh,
    ) -> None:
        def checksums(tree: Arrays) -> Arrays:
            return {name: _checksum(tuple(range(array.ndim)), array) for name, array in _numbers(tree).items()}

        self._like = like
        self._inspect = jax.jit(checksums, out_shardings=NamedSharding(mesh, jax.P()))
        self.saved = {name: a.update(sharding=shardings[name]) for name, a in jax.eval_shape(_numbers, like).items()}

    def saver(self, tree: Arrays) -> Saver:
        return _numbers

    def restored(self, saved: Arrays) -> Arrays:
        keys = {name: like.dtype for name, like in self._like.items() if _is_key(like)}
        return saved | {name: jax.random.wrap_key_data(saved[name], dtype=dtype) for name, dtype in keys.items()}

    def inspect(self, tree: Arrays) -> Inspection:
        checksums = jax.device_get(cluster.call(self._inspect, tree))
        return Inspection({name: int(checksum) for name, checksum in checksums.items()}, sound=True)


def _is_key(array: Array | jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _numbers(tree: Arrays) -> Arrays:
    """With each random key as its bits."""
    return {name: jax.random.key_data(array) if _is_key(array) else array for name, array in tree.items()}


def _by_row(dims: tuple[int, ...], stack: Array) -> tuple[Array, Array]:
    return _checksum(dims, stack), jnp.isfinite(stack).all(dims)


def _checksum(dims: tuple[int, ...], array: Array) -> Array:
    """The sum modulo 2^32 of the values' hashes, each times an odd hash of its index.

    A sum comes out the same on every mesh, padding's zeros add nothing, and any one changed value changes it.
    """
    if jnp.issubdtype(array.dtype, jnp.floating):
        bits = lax.bitcast_convert_type(array.astype(jnp.float32), jnp.uint32)
    else:
        bits = array.astype(jnp.uint32)
    index = noise.fold(0, *(lax.broadcasted_iota(jnp.uint32, array.shape, dim) for dim in dims))
    return (noise.mix(bits) * (index | 1)).sum(dims)
