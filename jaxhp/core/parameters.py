"""Declaring a module's parameters, and giving them values."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import PathParts
from jax import Array
from jax.tree_util import keystr
from jax.typing import DTypeLike

from jaxhp.base.arithmetic import round_up
from jaxhp.base.config.layout import Layout
from jaxhp.base.names import split_name
from jaxhp.core.precision.policy import FLOAT32
from jaxhp.core.precision.tree import walk
from jaxhp.core.weights import Arrays, Weight

M = TypeVar("M", bound=nnx.Module)
T = TypeVar("T")

VOCAB_TILE = 128
_LIKELY_FSDP = 64  # a dimension that this divides needs no padding on the usual meshes


@dataclass(frozen=True)
class Declared:
    """A parameter as the model states it: of one layer, unpadded, with no trace of a mesh."""

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    drawn: bool = False  # the run draws its initial values, with this mean and deviation. Otherwise the model has them
    mean: float = 0.0
    std: float = 0.0
    matrix: tuple[int, int] | None = None  # for Muon: how many of its last dimensions are its rows, and its columns
    trains: bool = True
    decays: bool = True  # False if `optimizer.no_decay` covers it
    dtype: np.dtype = FLOAT32  # that it is held in; only a frozen one has another
    codec: str | None = None  # of a frozen matrix that is quantised. It is unpacked to `dtype`

    @property
    def as_built(self) -> "Declared":
        """Without the marks by which the rows of one stack may differ."""
        return replace(self, trains=True, decays=True, dtype=FLOAT32)


class Layer(nnx.Module):
    """One of jaxhp's own layers. In a `Model` its parameters are `Weight`s, where others have plain arrays."""

    dtype: DTypeLike | None = None  # as in Flax's layers: the dtype to compute in, where a parameter is a plain array
    writes_stream = False  # its result is the last of a branch, and so decides the dtype that the stream needs
    runs_user_code = False  # it calls that through `as_on_one_device`
    wraps_module = False  # it holds any Flax code, as `module`, and gives that its parameters and random streams

    def weight(self, parameter: nnx.Param) -> Weight:
        value = parameter.get_value()
        return value if isinstance(value, Weight) else Weight.plain(value, self.dtype)

    def has_loops(self, layout: Layout, length: int, training: bool) -> bool:
        """Whether it runs collectives inside a loop or a branch (see `spmd.ordering`), on sequences of that length."""
        return False


def layers_of(module: nnx.Module) -> Iterator[tuple[str, Layer]]:
    """Each of jaxhp's layers, by its path, but for those that another one wraps."""
    for node in walk(module):
        if isinstance(node.value, Layer):
            above = node.parent.lineage() if node.parent else ()
            if not any(isinstance(one.value, Layer) and one.value.wraps_module for one in above):
                yield node.path, node.value


def declare(mean: float = 0.0, std: float = 0.0, rngs: nnx.Rngs | None = None, **axes: int) -> nnx.Param:
    """A parameter with named logical axes, as in `declare(width=128, hidden=512)`.

    Its values are normal, drawn from `rngs`. Without `rngs` it has none, until a run draws them by its name.
    """
    shape = tuple(axes.values())
    if rngs is None:
        declared = Declared(shape, tuple(axes), True, mean, std)
        return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), declared=declared)
    value = mean + std * jax.random.normal(rngs.params(), shape, jnp.float32)
    return nnx.Param(value, declared=Declared(shape, tuple(axes), mean=mean))


def fixed(parameter: nnx.Param) -> nnx.Param:
    """Marks a declared parameter as one that is stored with the weights, and never trains."""
    parameter.set_metadata("declared", replace(parameter.get_metadata()["declared"], trains=False))
    return parameter


def keep_value(parameter: nnx.Param) -> None:
    """One that has been given a value since it was declared, as in a trained model, is not drawn again."""
    declared = parameter.get_metadata().get("declared")
    if declared and not isinstance(parameter.get_raw_value(), jax.ShapeDtypeStruct):
        parameter.set_metadata("declared", replace(declared, drawn=False, std=0.0))


def shard_length(axis: str | None, length: int) -> int:
    """A large vocabulary is padded to whole tiles of a matrix unit. Left as it is, XLA pads it at every product."""
    return round_up(length, VOCAB_TILE) if axis == "vocab" and length > 8 * VOCAB_TILE else length


def by_block(named: Mapping[str, T], count: int) -> list[dict[str, T]]:
    """The entries of each of the first `count` blocks, by the parameters' names within it."""
    blocks: list[dict[str, T]] = [{} for _ in range(count)]
    for name, entry in named.items():
        layer, inner = split_name(name)
        if layer is not None and layer < count:
            blocks[layer][inner] = entry
    return blocks


def is_adapter(name: str) -> bool:
    """Whether the parameter of this name is LoRA's: a factor, or the change to some rows of a table."""
    return is_factor(name) or name.rpartition(".")[2] == "lora_rows"


def is_factor(name: str) -> bool:
    return name.rpartition(".")[2] in ("lora_a", "lora_b")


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


def split_by_zero(shape: tuple[int, ...], dims: Collection[int]) -> tuple[str | None, ...]:
    """The axes of a parameter that names none. ZeRO alone splits it, along the largest of `dims` that divides best."""
    best = max(dims, key=lambda dim: (math.gcd(shape[dim], _LIKELY_FSDP), shape[dim]))
    return tuple("rows" if dim == best else None for dim in range(len(shape)))


def _declared(parameter: nnx.Param) -> Declared:
    shape = parameter.get_raw_value().shape
    if declared := parameter.get_metadata().get("declared"):
        stacked = len(shape) - len(declared.shape)  # `nnx.vmap` adds dimensions in front
        return replace(declared, shape=shape, axes=(*[None] * stacked, *declared.axes))
    return Declared(shape, split_by_zero(shape, range(len(shape))) if len(shape) > 1 else (None,) * len(shape))
