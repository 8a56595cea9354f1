"""Collectives that vanish over an axis of size 1 and outside `shard_map`, so one model serves every mesh."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

REPLICAS = ("data", "fsdp", "expert")  # the axes that split the batch
TARGETS = (*REPLICAS, "context")  # the axes that split the loss: by example, and then by position
VOCAB = ("pipe", "tensor")  # the axes that split the vocabulary
EVERY = TARGETS + VOCAB
# In generation one new position cannot be split. So the devices of the `context` axis take rows of their own, under
# this name, by which no layer knows them. That axis splits no parameter.
MORE_ROWS = "more rows"

Axes = str | tuple[str, ...]


def active(axes: Axes) -> tuple[str, ...]:
    mesh = jax.sharding.get_abstract_mesh()
    names = (axes,) if isinstance(axes, str) else axes
    return tuple(axis for axis in names if axis in mesh.manual_axes and mesh.shape[axis] > 1)


def size(axes: Axes) -> int:
    return math.prod(lax.axis_size(axis) for axis in active(axes))


def index(axes: Axes) -> Array | int:
    return lax.axis_index(active(axes)) if active(axes) else 0


def varying_axes(x: Any) -> frozenset[str]:
    """The axes along which devices may hold different values of `x`."""
    return jax.typeof(x).manual_axis_type.varying


def mark_varying(x: Array, axes: tuple[str, ...]) -> Array:
    """Moves no data. The transpose is a psum, so where this stands decides where gradients are reduced."""
    missing = tuple(axis for axis in axes if axis not in varying_axes(x))
    return lax.pcast(x, missing, to="varying") if missing else x


def vary(x: Array, axes: Axes) -> Array:
    return mark_varying(x, active(axes))


def psum(x: Any, axes: Axes) -> Any:
    return jax.tree.map(lambda leaf: lax.psum(vary(leaf, axes), active(axes)), x) if active(axes) else x


def pmax(x: Array, axes: Axes) -> Array:
    return lax.pmax(vary(x, axes), active(axes)) if active(axes) else x


def gather(x: Array, axis: Axes, dim: int, to: str = "varying") -> Array:
    return lax.all_gather(x, active(axis), axis=dim % x.ndim, tiled=True, to=to) if active(axis) else x


def psum_scatter(x: Array, axis: Axes, dim: int) -> Array:
    return lax.psum_scatter(x, active(axis), scatter_dimension=dim % x.ndim, tiled=True) if active(axis) else x


def all_to_all(x: Array, axis: Axes, split: int, join: int) -> Array:
    return lax.all_to_all(x, active(axis), split, join, tiled=True) if active(axis) else x


def own_part(x: Array, axis: Axes, dim: int) -> Array:
    """This device's share of an array that every device along `axis` holds whole."""
    if not active(axis):
        return x
    length = x.shape[dim] // size(axis)
    return lax.dynamic_slice_in_dim(vary(x, axis), index(axis) * length, length, dim % x.ndim)


def counted_once(x: Array) -> Array:
    """`x` on the first of the devices that hold copies of it and zero on the others, ready for a psum over all."""
    copies = tuple(axis for axis in active(EVERY) if axis not in varying_axes(x))
    return jnp.where(index(copies) == 0, x, jnp.zeros_like(x)) if copies else x
