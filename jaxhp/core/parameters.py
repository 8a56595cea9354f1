"""Declaring a module's parameters, and giving them values."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import PathParts
from jax import Array
from jax.tree_util import keystr

from jaxhp.core.weights import Arrays, Weight
from jaxhp.engine.layout.partition import Declared

M = TypeVar("M", bound=nnx.Module)

_LIKELY_FSDP = 64  # a dimension that this divides needs no padding on the usual meshes


def declare(mean: float = 0.0, std: float = 0.0, rngs: nnx.Rngs | None = None, **axes: int) -> nnx.Param:
    """A parameter with named logical axes, as in `declare(width=128, hidden=512)`.

    Its values are normal, drawn from `rngs`. Without `rngs` it has none until `bind`.
    """
    shape = tuple(axes.values())
    value: Array | jax.ShapeDtypeStruct
    if rngs is None:
        value = jax.ShapeDtypeStruct(shape, jnp.float32)
    else:
        value = mean + std * jax.random.normal(rngs.params(), shape, jnp.float32)
    return nnx.Param(value, declared=Declared(shape, tuple(axes), mean, std))


def by_name(state: nnx.State) -> dict[str, tuple[PathParts, Any]]:
    """Each variable or bare array of a module's state with its path, by that path in dotted form."""
    return {".".join(map(str, path)): (path, leaf) for path, leaf in nnx.to_flat_state(state)}


def is_trained(leaf: object) -> bool:
    return isinstance(leaf, nnx.Param) and jnp.issubdtype(leaf.get_raw_value().dtype, jnp.inexact)


def declarations(module: nnx.Module) -> dict[str, Declared]:
    """The shape and logical axes of each parameter, by dotted path."""
    return {name: _declared(leaf) for name, (_, leaf) in by_name(nnx.state(module)).items() if is_trained(leaf)}


def parameters(module: nnx.Module) -> Arrays:
    """The value of each parameter, by dotted path."""
    return {name: leaf.get_raw_value() for name, (_, leaf) in by_name(nnx.state(module)).items() if is_trained(leaf)}


def is_constant(leaf: object) -> bool:
    return not is_trained(leaf) and not isinstance(leaf, nnx.RngState)


def constants(module: nnx.Module) -> Arrays:
    """Each array that is neither a parameter nor a random stream's, by dotted path."""
    state = nnx.to_pure_dict(nnx.state(module, lambda _, leaf: is_constant(leaf)))
    return {keystr(path, simple=True, separator="."): array for path, array in jax.tree.leaves_with_path(state)}


def bind(module: M, values: Mapping[str, Array | Weight]) -> M:
    """A copy of `module` with these values, by dotted path."""
    graph, state = nnx.split(module)
    filled = [
        (path, variable.replace(values[name]) if name in values else variable)
        for name, (path, variable) in by_name(state).items()
    ]
    return nnx.merge(graph, nnx.from_flat_state(filled))


def _declared(parameter: nnx.Param) -> Declared:
    """One that names no axes is split by ZeRO alone, along its largest dimension of those that divide best."""
    shape = parameter.get_raw_value().shape
    if declared := parameter.get_metadata().get("declared"):
        stacked = len(shape) - len(declared.shape)  # `nnx.vmap` adds dimensions in front
        return replace(declared, shape=shape, axes=(*[None] * stacked, *declared.axes))
    if len(shape) < 2:
        return Declared(shape, (None,) * len(shape))
    best = max(range(len(shape)), key=lambda dim: (math.gcd(shape[dim], _LIKELY_FSDP), shape[dim]))
    return Declared(shape, tuple("rows" if dim == best else None for dim in range(len(shape))))
