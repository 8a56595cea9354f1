"""Running a user's code inside `shard_map` as if it were on one device.

JAX types each array by the mesh axes along which it varies, and refuses a `scan` or `cond` that mixes such types, as
one does that starts from `jnp.zeros`. A user's code knows of no mesh, so it is given arrays whose types name none.
"""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxhp.core.spmd.collectives import MORE_ROWS, mark_varying, varying_axes

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def as_on_one_device(function: Callable[Arguments, Result], axes: tuple[str, ...]) -> Callable[Arguments, Result]:
    """Wraps `function`, which must use no collective over `axes`, so that it does not see them.

    Pass every array that needs a gradient as an argument: that of a closed-over one is not summed over `axes`.
    """

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        leaves = jax.tree.leaves((args, kwargs))
        hidden = tuple(axis for axis in (*axes, MORE_ROWS) if any(axis in varying_axes(leaf) for leaf in leaves))

        def hide(leaf: Array) -> Array:
            # Marked first, an argument that the devices share has its gradient summed over them.
            return retype(mark_varying(leaf, hidden), varying_axes(leaf).difference(hidden))

        def reveal(leaf: Array) -> Array:
            return retype(leaf, varying_axes(leaf).union(hidden))

        args, kwargs = jax.tree.map(hide, (args, kwargs))
        return jax.tree.map(reveal, function(*args, **kwargs))

    return call


def retype(x: Array, varying: frozenset[str]) -> Array:
    """`x`, taken on trust to vary along these axes. Unlike `lax.pcast`, it adds no psum to the backward pass."""
    return x if varying_axes(x) == varying else _retype.bind(x, varying=varying)


def _retyped(aval: Any, *, varying: frozenset[str]) -> Any:
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=varying))


def _transpose(cotangent: Array, x: Any, *, varying: frozenset[str]) -> list[Array]:
    return [retype(cotangent, x.aval.manual_axis_type.varying)]


_retype = core.Primitive("retype")
_retype.def_impl(lambda x, varying: x)
_retype.def_abstract_eval(_retyped)
ad.deflinear2(_retype, _transpose)
batching.defvectorized(_retype)
mlir.register_lowering(_retype, lambda context, x, varying: [x])
