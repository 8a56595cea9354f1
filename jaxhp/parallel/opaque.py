"""Calling a library's kernel inside `shard_map` with `check_vma` on.

Such a kernel talks to no other device, but does not say along which axes its results vary, and JAX offers no switch
for one call. So the kernel is traced with the check off, and wrapped in a primitive that states the types for it.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array
from jax._src.config import _check_vma
from jax.extend import core
from jax.interpreters import mlir


def locally(kernel: Callable[..., Array], *args: Array) -> Array:
    """`kernel(*args)`, which varies as `args[0]` does. Differentiable."""
    like = jax.typeof(args[0])
    call = jax.custom_vjp(partial(call_opaque, kernel, like))
    call.defvjp(partial(call_opaque, partial(jax.vjp, kernel), like), partial(call_opaque, operator.call, like))
    return call(*args)


def barrier(tree: Any) -> Any:
    """`lax.optimization_barrier`, which would mark each leaf as varying along every axis that any of them does."""
    return call_opaque(jax.lax.optimization_barrier, jax.tree.map(jax.typeof, tree), tree)


def call_opaque(function: Callable[..., Any], like: Any, *inputs: Any) -> Any:
    """`function(*inputs)`, whose results are taken on trust to vary as `like` does: a type, or one for each result."""
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), inputs)
    with _check_vma(False):
        traced, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
    likes = tuple(jax.tree.leaves(jax.tree.broadcast(like, results)))
    leaves = _opaque.bind(*jax.tree.leaves(inputs), traced=_Traced(traced), likes=likes)
    return jax.tree.unflatten(jax.tree.structure(results), leaves)


class _Traced:
    """Hides a jaxpr from transformations, which would trace it again with the check on."""

    def __init__(self, jaxpr: Any) -> None:
        self.inputs, self.outputs, self.run = jaxpr.in_avals, jaxpr.out_avals, core.jaxpr_as_fun(jaxpr)


def _types(*_: Any, traced: _Traced, likes: tuple) -> list:
    return [
        like.update(shape=out.shape, dtype=out.dtype, sharding=like.sharding.update(spec=jax.P()))
        for like, out in zip(likes, traced.outputs, strict=True)
    ]


def _lower(context: Any, *args: Any, traced: _Traced, likes: tuple) -> Any:
    with _check_vma(False):
        return mlir.lower_fun(traced.run)(context.replace(avals_in=traced.inputs, avals_out=traced.outputs), *args)


_opaque = core.Primitive("opaque_kernel")
_opaque.multiple_results = True
_opaque.def_impl(lambda *args, traced, likes: traced.run(*args))
_opaque.def_abstract_eval(_types)
mlir.register_lowering(_opaque, _lower)
