"""A sum of as many terms as the data asks for, which autodiff can go through.

Shapes are fixed, so work of unknown size is a first pass, which usually does all of it, and then a loop of rounds.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

OVERFLOW = "overflow_rounds"  # the scope of those loops, by which `plan` knows them

Term = tuple[Array, dict[str, Array]]  # what is summed, and statistics of which the largest is kept
_Inputs = dict[int, Any]  # what the functions close over, numbered in order of use


def in_rounds(first: Callable[[], Term], later: Callable[[Array], Term], count: Array) -> Term:
    """`first() + later(0) + ... + later(count - 1)`, differentiable in whatever the two close over.

    The backward pass computes each round again, and adds its gradients to those of `first`, in place.
    """
    closed_over: _Inputs = {}
    open_first, open_later = _opened(first, closed_over), _opened(later, closed_over, jnp.int32(0))

    def add_rounds(term: Term, inputs: _Inputs, count: Array) -> Term:
        def add(number: Array, so_far: Term) -> Term:
            more, peaks = open_later(inputs, number)
            return so_far[0] + more, jax.tree.map(jnp.maximum, so_far[1], peaks)

        return _loop(count, add, term)

    def forward(marked: _Inputs, marked_count: Any) -> tuple[Term, Any]:
        varied = {key: one.value for key, one in marked.items() if one.perturbed}
        fixed = {key: one.value for key, one in marked.items() if not one.perturbed}
        y, pullback, peaks = jax.vjp(lambda varied: open_first(varied | fixed), varied, has_aux=True)
        count = marked_count.value
        return add_rounds((y, peaks), varied | fixed, count), (pullback, varied, fixed, count)

    def backward(saved: Any, cotangents: Term) -> tuple[_Inputs, None]:
        (pullback, varied, fixed, count), dy = saved, cotangents[0]

        def add(number: Array, gradients: _Inputs) -> _Inputs:
            _, pullback = jax.vjp(lambda varied: open_later(varied | fixed, number)[0], varied)
            return jax.tree.map(operator.add, gradients, *pullback(dy))

        return _loop(count, add, *pullback(dy)) | dict.fromkeys(fixed), None

    total = jax.custom_vjp(lambda inputs, count: add_rounds(open_first(inputs), inputs, count))
    total.defvjp(forward, backward, symbolic_zeros=True)
    return total(closed_over, count)


def _loop(count: Array, turn: Callable[[Array, Any], Any], carry: Any) -> Any:
    with jax.named_scope(OVERFLOW):
        return lax.fori_loop(jnp.int32(0), count, turn, carry)


def _opened(function: Callable[..., Term], closed_over: _Inputs, *example: Array) -> Callable[..., Term]:
    """The function with what it closes over as its first argument. Those values are added to `closed_over`."""
    traced, results = jax.make_jaxpr(function, return_shape=True)(*example)
    numbers = {id(value): number for number, value in closed_over.items()}
    used = [numbers.setdefault(id(value), len(numbers)) for value in traced.consts]
    closed_over.update(zip(used, traced.consts, strict=True))
    jaxpr, unflatten = traced.jaxpr, partial(jax.tree.unflatten, jax.tree.structure(results))
    return lambda inputs, *args: unflatten(jax.core.eval_jaxpr(jaxpr, [inputs[n] for n in used], *args))
