"""Calling a library's kernel inside `shard_map` with `check_vma` on.

Such a kernel talks to no other device, but does not say along which axes its results vary, and JAX offers no switch
for one call. So the kernel is traced with the check off, and wrapped in a primitive that states the types for it.
"""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import batching, mlir

from jaxhp.base.private import unchecked_vma

Lowering = Callable[[], AbstractContextManager[Any]]  # makes a context for a function to be lowered in


def locally(kernel: Callable[..., Array], *args: Array, given: tuple = (), lowering: Lowering = nullcontext) -> Array:
    """`kernel(*args, *given)`, which varies as `args[0]` does. Differentiable in `args`."""
    like, opaque = jax.typeof(args[0]), partial(call_opaque, lowering=lowering)

    def with_pullback(args: tuple, given: tuple) -> Any:
        return jax.vjp(lambda *args: kernel(*args, *given), *args)

    call = jax.custom_vjp(lambda args, given: opaque(kernel, like, *args, *given))
    call.defvjp(
        partial(opaque, with_pullback, like),
        lambda pullback, dy: (opaque(operator.call, like, pullback, dy), None),
    )
    return call(args, given)


def barrier(tree: Any) -> Any:
    """`lax.optimization_barrier`, which would mark each leaf as varying along every axis that any of them does."""
    return call_opaque(jax.lax.optimization_barrier, jax.tree.map(jax.typeof, tree), tree)


def apart(tree: Any) -> Any:
    """A barrier for each leaf, so that no kernel computes both it and what follows. An unused leaf is still dropped."""
    return jax.tree.map(jax.lax.optimization_barrier, tree)


def sealed(tree: Any) -> Any:
    """`apart`, through which not even the order of dimensions in memory passes.

    A collective can leave an array transposed there, and a sum over it then takes its terms in another order.
    """
    return jax.tree.map(lambda leaf: apart(leaf.ravel()).reshape(leaf.shape), tree)


def call_opaque(function: Callable[..., Any], like: Any, *inputs: Any, lowering: Lowering = nullcontext) -> Any:
    """`function(*inputs)`, whose results are taken on trust to vary as `like` does: a type, or one for each result."""
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), inputs)
    with unchecked_vma():
        traced, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
    likes = tuple(jax.tree.leaves(jax.tree.broadcast(like, results)))
    leaves = _opaque.bind(*jax.tree.leaves(inputs), traced=_Traced(traced, lowering), likes=likes)
    return jax.tree.unflatten(jax.tree.structure(results), leaves)


class _Traced:
    """Hides a jaxpr from transformations, which would trace it again with the check on."""

    def __init__(self, jaxpr: Any, lowering: Lowering) -> None:
        self.lowering = lowering
        self.inputs, self.outputs, self.run = jaxpr.in_avals, jaxpr.out_avals, core.jaxpr_as_fun(jaxpr)


def _types(*_: Any, traced: _Traced, likes: tuple) -> list:
    return [
        like.update(shape=out.shape, dtype=out.dtype, sharding=like.sharding.update(spec=jax.P()))
        for like, out in zip(likes, traced.outputs, strict=True)
    ]


def _lower(context: Any, *args: Any, traced: _Traced, likes: tuple) -> Any:
    with unchecked_vma(), traced.lowering():
        return mlir.lower_fun(traced.run)(context.replace(avals_in=traced.inputs, avals_out=traced.outputs), *args)


def _batched(args: tuple, dims: tuple, *, traced: _Traced, likes: tuple) -> tuple[list, list[int]]:
    results = call_opaque(jax.vmap(traced.run, dims), list(likes), *args, lowering=traced.lowering)
    return results, [0] * len(results)


_opaque = core.Primitive("opaque_kernel")
_opaque.multiple_results = True
_opaque.def_impl(lambda *args, traced, likes: traced.run(*args))
_opaque.def_abstract_eval(_types)
batching.primitive_batchers[_opaque] = _batched
mlir.register_lowering(_opaque, _lower)
