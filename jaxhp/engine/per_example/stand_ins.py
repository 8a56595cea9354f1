"""Cuts a user's model around its `blocks`, without the model's help.

The user's loss calls the whole model. With each block replaced by a stand-in, that one call serves twice. To `embed`,
jaxhp keeps what the first block was given, and nothing reads the loss. For the `head`, the last block returns the
pipeline's result, and nothing reads what came before. The compiler drops whatever is not read.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.tree_util import PyTreeDef

from jaxhp.core.precision.casts import is_nnx
from jaxhp.core.protocols import Stream


class _Place(Enum):
    """Marks where an array goes among a block's further arguments."""

    FLOAT = auto()
    OTHER = auto()


class CannotCut(Exception):
    """Why a model's blocks cannot be run apart from the rest of it."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BlockInputs:
    """The arguments of `block(x, *args, **kwargs)`. All but `x` are the same for every block."""

    x: Stream
    floats: list[Array]  # these may have a gradient, so they pass from stage to stage with `x`
    others: list[Array]  # masks and integers, which each stage works out again
    structure: PyTreeDef = field(metadata={"static": True})
    leaves: tuple[Hashable, ...] = field(metadata={"static": True})  # each a `_Place` or a Python value

    @classmethod
    def of(cls, x: Stream, further: tuple[tuple[Any, ...], dict[str, Any]]) -> "BlockInputs":
        if not all(map(_is_float, jax.tree.leaves(x))):
            raise CannotCut("a block's first argument holds something other than floating arrays")
        leaves, structure = jax.tree.flatten(further, is_leaf=is_nnx)
        if shared := next(filter(is_nnx, leaves), None):
            raise CannotCut(f"the blocks are passed a {type(shared).__name__}, which they would share")
        floats = [leaf for leaf in leaves if _is_float(leaf)]
        others = [leaf for leaf in leaves if _is_array(leaf) and not _is_float(leaf)]
        places = (_Place.FLOAT if _is_float(leaf) else _Place.OTHER if _is_array(leaf) else leaf for leaf in leaves)
        return cls(x, floats, others, structure, tuple(places))

    @property
    def has_others(self) -> bool:
        return _Place.OTHER in self.leaves

    def pass_to(self, block: nnx.Module) -> Stream:
        arrays = {_Place.FLOAT: iter(self.floats), _Place.OTHER: iter(self.others)}
        leaves = [next(arrays[leaf]) if isinstance(leaf, _Place) else leaf for leaf in self.leaves]
        args, kwargs = jax.tree.unflatten(self.structure, leaves)
        return block(self.x, *args, **kwargs)  # type: ignore[operator]


def with_stand_ins(model: nnx.Module) -> nnx.Module:
    """A copy of `model` that holds none of its blocks."""
    copy = nnx.clone(model)
    count = len(blocks_of(copy))
    copy.blocks = nnx.List([_StandIn(number, number == count - 1) for number in range(count)])  # type: ignore[attr-defined]
    return copy


def blocks_of(model: nnx.Module) -> list[nnx.Module]:
    blocks = getattr(model, "blocks", None)
    if not isinstance(blocks, nnx.List | list | tuple) or len(blocks) < 2:
        raise CannotCut("it has no attribute `blocks` that is an nnx.List of two or more layers")
    return list(blocks)


def given_to_blocks(model: nnx.Module) -> BlockInputs:
    """What the first stand-in was given, once the model has been called."""
    last = blocks_of(model)[-1]
    assert isinstance(last, _StandIn)
    if last.inputs is None:
        raise CannotCut("the loss does not call its last block")
    return last.inputs


def return_from_blocks(model: nnx.Module, y: Stream) -> None:
    """Makes the last stand-in return `y`."""
    blocks_of(model)[-1].result = nnx.data(y)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class BlockOutput:
    """What a stand-in returns in place of an array. The next one is all that can use it."""

    number: int
    x: Stream  # as the first block got it
    further: tuple[tuple[Any, ...], dict[str, Any]]


class _StandIn(nnx.Module):
    def __init__(self, number: int, is_last: bool) -> None:
        self.number, self.is_last = number, is_last
        self.inputs: BlockInputs | None = nnx.data(None)
        self.result: Stream = nnx.data(None)

    def __call__(self, x: Stream, /, *args: Any, **kwargs: Any) -> Stream:
        if self.number > 0:
            if not isinstance(x, BlockOutput) or x.number != self.number - 1:
                raise CannotCut(f"blocks.{self.number} is not called on the result of blocks.{self.number - 1}")
            if not _same(x.further, (args, kwargs)):
                raise CannotCut(
                    f"blocks.{self.number} is given other arguments than blocks.0 (compute equal ones once, before the "
                    "first block)"
                )
            x = x.x
        if not self.is_last:
            return BlockOutput(self.number, x, (args, kwargs))
        if self.inputs is not None:
            raise CannotCut("the loss runs the blocks more than once")
        self.inputs = nnx.data(BlockInputs.of(x, (args, kwargs)))
        return x if self.result is None else self.result


def _same(one: object, other: object) -> bool:
    """Arrays must be the very same, and anything else equal."""

    def same_leaf(a: object, b: object) -> bool:
        return a is b if _is_array(a) or _is_array(b) else a == b

    structures: list[object] = [jax.tree.structure(one), jax.tree.structure(other)]
    return structures[0] == structures[1] and jax.tree.all(jax.tree.map(same_leaf, one, other))


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, Array | np.ndarray)


def _is_float(leaf: Any) -> bool:
    return _is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)
