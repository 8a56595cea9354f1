"""One verdict on overflow, wherever the arrays live."""

import itertools
from typing import TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxhp.base.errors import InputError
from jaxhp.core.precision.pytrees import PyTree
from jaxhp.core.spmd.collectives import mark_varying, varying_axes

T = TypeVar("T")


def all_finite(tree: PyTree) -> Array:
    """Whether every number in `tree` is finite.

    Inside `shard_map` all devices get the same answer. Outside `jit` the arrays may live on separate sub-meshes.

    Args:
      tree: any pytree of arrays, such as gradients.

    Returns:
      A boolean scalar, which is false if there is an infinity or a NaN.

    Raises:
      InputError: two of the arrays live on meshes that share only some of their devices.

    Example:
      >>> bool(jaxhp.all_finite({"kernel": jnp.ones(3), "bias": jnp.array([jnp.inf])}))
      False
    """
    return all_true([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)])


def all_true(verdicts: PyTree) -> Array:
    """Whether every boolean in `verdicts` is true, on every device."""
    leaves = jax.tree.leaves(verdicts)
    if spans_meshes(leaves):  # no one computation can take them all, so they meet on the host
        return jnp.asarray(all(np.all(leaf) for leaf in jax.device_get(leaves)))
    verdict = jnp.stack([jnp.asarray(leaf, bool).all() for leaf in [True, *leaves]]).all()
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if axes and varying_axes(lax.axis_index(axes)):  # with `check_vma`, only these can disagree
        axes = tuple(axis for axis in axes if axis in varying_axes(verdict))
    return lax.pmin(mark_varying(verdict.astype(jnp.int32), axes), axes) > 0 if axes else verdict


def spans_meshes(tree: PyTree) -> bool:
    """Whether the arrays of `tree` live in more than one place. Raises if two meshes share only some devices."""
    placed = [leaf for leaf in jax.tree.leaves(tree) if is_concrete(leaf)]
    meshes = {_device_ids(leaf.sharding.device_set) for leaf in placed}
    for first, second in itertools.combinations(sorted(meshes, key=sorted), 2):
        if first & second and min(len(first), len(second)) > 1:
            raise InputError(
                f"some arrays live on devices {sorted(first)} and others on {sorted(second)}, which partly overlap. "
                "Sub-meshes must be the same or share no device."
            )
    return len({leaf.sharding for leaf in placed}) > 1


def _device_ids(devices: set[jax.Device]) -> frozenset[int]:
    return frozenset(device.id for device in devices)


def portable(scalar: T) -> T | np.ndarray:
    """Frees a scalar from its devices, so that it can meet an array on any mesh."""
    return np.asarray(scalar) if is_concrete(scalar) and scalar.committed else scalar


def is_concrete(leaf: object) -> TypeGuard[Array]:
    """Whether `leaf` is a JAX array with values, and not a tracer."""
    return isinstance(leaf, Array) and not isinstance(leaf, jax.core.Tracer)
