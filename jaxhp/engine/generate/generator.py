"""The compiled loop of generation, for one task on one mesh."""

import math
from functools import cache, cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxhp.base.errors import InputError
from jaxhp.base.runtime.flags import compiler_options
from jaxhp.core.spmd.collectives import MORE_ROWS
from jaxhp.core.weights import Arrays
from jaxhp.engine.cut import ModelCut
from jaxhp.engine.generate.decoder import ROWS, Cache, Decoder, ExactDecoder, Rows
from jaxhp.engine.generate.sampling import Rules
from jaxhp.engine.layout.partition import Partition
from jaxhp.engine.task import Task

LEAST_CAPACITY = 256
CACHE_SHARE = 0.4  # of what the weights leave. The rows whose prompts are being read have a second copy
HOST_CACHE_BYTES = 2**32
MOST_ROWS = 64  # on each replica, unless they are given


class Generator:
    """Raises InputError if the model cannot be run a token at a time.

    Args:
      alike: as in `Decoder`.

    Attributes:
      replicas: the groups of devices that have rows of their own.
      advance: `(params, frozen, step, cache, rows, rules, most) -> (cache, rows)`, as in `Decoder`. The parameters are
        a training state's, in any floating dtype. It donates the cache, and compiles once for each shape of `rows`.
    """

    def __init__(self, task: Task, mesh: Mesh | AbstractMesh, platform: str, alike: int = 1) -> None:
        if not isinstance(task.cut, ModelCut):
            raise InputError("only a jaxhp.Model that has no loss of its own can generate.")
        task.cut.require_splits_positions("generation")
        layout, names = task.partition.layout, tuple(MORE_ROWS if axis == "context" else axis for axis in mesh.shape)
        self.decoder = (ExactDecoder if layout.exact else Decoder)(task, platform, alike)
        self.replicas = layout.mesh.replicas * layout.mesh.context
        grid: Any = mesh.devices if isinstance(mesh, Mesh) else mesh.axis_sizes
        self._mesh, self._specs = type(mesh)(grid, names, mesh.axis_types), task.partition.specs
        self._row_types = cache(self._row_types)  # type: ignore[method-assign]
        self.advance = jax.jit(
            self._advance, donate_argnums=3, compiler_options=compiler_options(platform, layout.exact)
        )

    def cache_types(self, rows: int, capacity: int) -> Cache:
        """For that many `rows` on each replica. The devices that hold different parts lie along the first dimension."""

        def whole(row: Any) -> jax.ShapeDtypeStruct:
            axes = tuple(axis for axis in self._mesh.shape if axis in row.manual_axis_type.varying)
            shape = (rows * math.prod(self._mesh.shape[axis] for axis in axes), *row.shape[1:])
            return jax.ShapeDtypeStruct(shape, row.dtype, sharding=NamedSharding(self._mesh, P(axes or None)))

        return jax.tree.map(whole, self._row_types(capacity))

    def empty_cache(self, rows: int, capacity: int) -> Cache:
        types = self.cache_types(rows, capacity)
        return jax.tree.map(lambda one: jnp.zeros(one.shape, one.dtype, device=one.sharding), types)

    @cached_property
    def held(self) -> Partition:
        """The parameters in the dtypes that they compute in, or quantised: the `frozen` of `advance`."""
        return self.decoder.task.held(self.decoder.partition.declared)

    @property
    def weight_bytes(self) -> int:
        """Of those, on each device."""
        shards = ((NamedSharding(self._mesh, leaf.spec), leaf) for leaf in self.held.stored.values())
        return sum(math.prod(sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for sharding, leaf in shards)

    def row_bytes(self, capacity: int) -> int:
        """Of one row's cache, on each device of its replica."""
        return sum(row.size * row.dtype.itemsize for row in jax.tree.leaves(self._row_types(capacity)))

    def _row_types(self, capacity: int) -> Cache:
        """As a device sees them, with the mesh axes that each varies along."""
        found = []

        def note(weights: Arrays) -> None:
            found.append(jax.tree.map(jax.typeof, self.decoder.first_cache(capacity, {}, weights)))

        on_each = jax.shard_map(note, mesh=self._mesh, in_specs=(self._specs,), out_specs=None)
        jax.eval_shape(on_each, self.decoder.partition.shapes)
        return found[0]

    def _advance(
        self, params: Arrays, frozen: Arrays, step: Array, cache: Cache, rows: Rows, rules: Rules, most: Array
    ) -> tuple[Cache, Rows]:
        shardings = jax.tree.map(lambda one: one.sharding, self.cache_types(1, rows.tokens.shape[1] - 1))
        weights = [{key: self._specs[key] for key in arrays} for arrays in (params, frozen)]
        by_row = P(tuple(axis for axis in ROWS if self._mesh.shape[axis] > 1) or None)
        state = jax.tree.map(lambda sharding: sharding.spec, shardings), by_row
        on_each = partial(jax.shard_map, mesh=self._mesh, in_specs=(*weights, P(), *state, P(), P()), out_specs=state)
        cache, rows = on_each(self.decoder.as_compiled(self.decoder.advance))(
            params, frozen, step, cache, rows, rules, most
        )
        return jax.lax.with_sharding_constraint((cache, rows), (shardings, NamedSharding(self._mesh, P())))


def rows_that_fit(generator: Generator, capacity: int, free: float | None) -> int:
    """The default on each replica, whose devices each have that many bytes `free`, or None on CPU."""
    room = HOST_CACHE_BYTES if free is None else max(CACHE_SHARE * free, 0)
    return min(int(room) // max(generator.row_bytes(capacity), 1), MOST_ROWS)


def capacity_for(tokens: int, most_positions: int) -> int:
    """One of a few lengths, so that a new prompt seldom compiles: 256, 384, 512, 768 and so on."""
    power = max(1 << (tokens - 1).bit_length(), LEAST_CAPACITY)
    return min(power * 3 // 4 if LEAST_CAPACITY < power >= tokens * 4 / 3 else power, most_positions)
