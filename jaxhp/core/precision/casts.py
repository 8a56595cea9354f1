"""The casts that carry out a layer's rule when it is called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxhp.base.errors import InputError
from jaxhp.core.precision.policy import FLOAT32, Rule
from jaxhp.core.precision.pytrees import Args, Kwargs, PyTree

T = TypeVar("T")

ROUNDING = "jaxhp_rounding"  # the named scope of the casts that are made for the sake of a half-precision product
ARGUMENT = "jaxhp_argument"  # the scope, around that one, of the cast of a call's first argument


@dataclass(frozen=True)
class Casts:
    compute: np.dtype  # the layer's own dtype
    parameters: tuple[tuple[str, Rule], ...]  # its own parameters' rules, by their path from it
    inputs: np.dtype | None  # float32 widens all its arguments, a half dtype rounds the first, and None leaves them
    all_float32: bool  # nothing in or under the layer is half precision

    def parameter(self, path: str, value: PyTree, wide: bool) -> PyTree:
        """One of the layer's own parameters as its code should see it: in float32 if `wide`, else by its rule."""
        rule = dict(self.parameters).get(path)
        if rule is None:
            return value
        if wide:
            return cast(value, FLOAT32)
        return _round(value, rule.compute) if getattr(value, "ndim", 0) > 1 else cast(value, rule.compute)

    def call(self, function: Callable[..., T], args: Args, kwargs: Kwargs, wide: bool) -> T:
        """Calls `function` with the arguments cast by `inputs`, or to float32 if `wide`."""
        inputs = FLOAT32 if wide else self.inputs
        if inputs is None:
            return function(*args, **kwargs)
        given = [*args, *kwargs.values()]
        if inputs == FLOAT32:
            passed = [cast(argument, FLOAT32) for argument in given]
        else:  # later arguments may be targets, times or masks, which rounding would harm
            with jax.named_scope(ARGUMENT):
                passed = [_round(first, inputs) for first in args[:1]] + given[len(args[:1]) :]
        copies = [new for old, new in zip(given, passed, strict=True) if new is not old]
        before = _leaves(copies)
        result = function(*passed[: len(args)], **dict(zip(kwargs, passed[len(args) :], strict=True)))
        if list(map(id, _leaves(copies))) != list(map(id, before)):
            raise InputError(
                "a decorated layer changes a list or dict in place, of which it was given a copy in another dtype. "
                "Return the new value, or keep it in an nnx.Cache."
            )
        return result


def cast(tree: PyTree, dtype: np.dtype) -> PyTree:
    """`tree` with its floating arrays in `dtype`: the same object if they all are already."""

    def needs_cast(leaf: object) -> bool:
        if not isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
            return False
        return jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype != dtype

    def cast_leaf(leaf: Any) -> Any:
        if not needs_cast(leaf):
            return leaf
        return leaf.update(dtype=dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf.astype(dtype)

    return jax.tree.map(cast_leaf, tree, is_leaf=is_nnx) if any(map(needs_cast, _leaves(tree))) else tree


def is_nnx(value: object) -> bool:
    """Whether `value` is a module or a variable. Those are pytrees too, but as arguments they keep their own rules."""
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _leaves(tree: PyTree) -> list:
    return jax.tree.leaves(tree, is_leaf=is_nnx)


def _round(tree: PyTree, dtype: np.dtype) -> PyTree:
    with jax.named_scope(ROUNDING):
        return cast(tree, dtype)
