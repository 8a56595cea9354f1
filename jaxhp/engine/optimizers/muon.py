"""Muon (Jordan et al., 2024): momentum, made orthogonal one whole matrix at a time.

Shards that are made orthogonal apart give an update that is about half wrong, and differs between layouts. So the
momentum stays sharded, and each step deals whole matrices out to the devices of their pipeline stage.
"""

import math
from collections import defaultdict
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh

from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd.opaque import sealed
from jaxhp.core.weights import Arrays
from jaxhp.engine.layout.partition import Partition, Stored

ITERATIONS, COEFFICIENTS, EPSILON = 5, (3.4445, -4.7750, 2.0315), 1e-8  # of the Newton-Schulz iteration, as in optax
RMS = 0.2  # of an update, which is about Adam's, so that one rate and decay serve both (Liu et al., 2025)

T = TypeVar("T")
Splits = tuple[tuple[str, ...], ...]  # the mesh axes over each dimension of `[matrix, row, column]`


class Muon:
    """The direction of each of the `partition`'s parameters: optax's, with Nesterov momentum and `consistent_rms`."""

    def __init__(self, partition: Partition, mesh: Mesh | AbstractMesh, beta: float, platform: str) -> None:
        self._partition, self._mesh, self._beta = partition, mesh, beta
        self._precision = _precision(mesh, platform)

    def update(self, gradients: Arrays, momentum: Arrays, count: Array) -> tuple[Arrays, Arrays]:
        """Returns the steps and the new momentum, in stored form. `count` includes this update."""
        if not gradients:
            return {}, {}
        beta, specs, unbiased = self._beta, self._partition.specs, optax.tree.bias_correction
        momentum = optax.tree.update_moment(gradients, momentum, beta, 1)
        ahead = optax.tree.update_moment(unbiased(gradients, beta, count), unbiased(momentum, beta, count + 1), beta, 1)
        directions = jax.shard_map(self._directions, mesh=self._mesh, in_specs=(specs,), out_specs=specs)(ahead)
        stored = self._partition.stored
        lengths = {key: max(map(math.prod, _sides(leaf, leaf.declared.shape)[1:])) for key, leaf in stored.items()}
        return {key: RMS * math.sqrt(length) * directions[key] for key, length in lengths.items()}, momentum

    def _directions(self, shards: Arrays) -> Arrays:
        """Matrices that are alike are dealt together, so that few devices are left without one."""
        stored = self._partition.stored
        groups: defaultdict[tuple[tuple[int, ...], Splits], Arrays] = defaultdict(dict)
        for key, shard in shards.items():
            stack = _upright(stored[key], shard.reshape(list(map(math.prod, _sides(stored[key], shard.shape)))))
            groups[stack.shape[1:], _splits(stored[key])][key] = stack

        directions = {}
        for (_, splits), stacks in groups.items():
            found, first = self._on_whole_matrices(jnp.concatenate(list(stacks.values())), splits), 0
            for key, stack in stacks.items():
                directions[key] = _upright(stored[key], found[first : first + len(stack)]).reshape(shards[key].shape)
                first += len(stack)
        return directions

    def _on_whole_matrices(self, stack: Array, splits: Splits) -> Array:
        """Makes each matrix orthogonal on one of the devices that hold a shard or a copy of it."""
        shards = [(axis, dim) for dim in (1, 2) for axis in reversed(splits[dim])]
        copies = [axis for axis in c.active(c.EVERY) if not any(axis in axes for axes in splits)]
        count, devices = len(stack), c.size((*splits[1], *splits[2], *copies))
        stack = jnp.pad(stack, [(0, -count % devices), (0, 0), (0, 0)])

        for axis in copies:
            stack = c.own_part(stack, axis, 0)
        for axis, dim in shards:
            # Without the barrier XLA's CPU compiler may send parts that differ in memory layout, and then reject them.
            stack = c.all_to_all(lax.optimization_barrier(stack), axis, 0, dim)
        # With the barriers a device that has one matrix, and so no loop, runs the kernels of one that has many.
        stack = lax.map(lambda matrix: sealed(_orthogonal(sealed(matrix), self._precision)), stack)
        for axis, dim in reversed(shards):
            stack = c.all_to_all(stack, axis, dim, 0)
        for axis in reversed(copies):
            stack = c.gather(stack, axis, 0, to="invarying")
        return stack[:count]


def _orthogonal(x: Array, precision: lax.PrecisionLike) -> Array:
    """Moves each singular value of a matrix near to 1. Rows and columns of padding stay zero, and change nothing."""
    if x.shape[0] > x.shape[1]:
        return _orthogonal(x.T, precision).T
    product, (linear, cubic, quintic) = partial(jnp.matmul, precision=precision), COEFFICIENTS

    def iterate(_: Array, x: Array) -> Array:
        gram = product(x, x.T)
        return linear * x + product(cubic * gram + quintic * product(gram, gram), x)

    return lax.fori_loop(0, ITERATIONS, iterate, x / (jnp.linalg.norm(x) + EPSILON))


def _is_turned(leaf: Stored) -> bool:
    """Whether it writes to the stream. Transposed, it is then like a matrix that reads from it."""
    return leaf.declared.axes[-1] == "width"


def _upright(leaf: Stored, array: Array) -> Array:
    return array.swapaxes(-1, -2) if _is_turned(leaf) else array


def _splits(leaf: Stored) -> Splits:
    outer, rows, columns = (sum(side, ()) for side in _sides(leaf, leaf.splits))
    return (outer, columns, rows) if _is_turned(leaf) else (outer, rows, columns)


def _sides(leaf: Stored, dims: tuple[T, ...]) -> tuple[tuple[T, ...], ...]:
    """Those of the dimensions that count the matrices, those that make up the rows, and those of the columns."""
    assert leaf.declared.matrix
    rows, columns = leaf.declared.matrix
    return dims[: -rows - columns], dims[-rows - columns : -columns], dims[-columns:]


def _precision(mesh: Mesh | AbstractMesh, platform: str) -> lax.PrecisionLike:
    """That of float32: in bfloat16 the iteration turns a gradient's rounding into 1% of the update.

    Where there are bfloat16 matrix units, six of their products give it sooner than one in float32.
    """
    capability = getattr(mesh.devices.flat[0], "compute_capability", 8) if isinstance(mesh, Mesh) else 8
    has_bfloat16 = platform != "cpu" and float(capability) >= 8
    return lax.DotAlgorithmPreset.BF16_BF16_F32_X6 if has_bfloat16 else lax.Precision.HIGHEST
