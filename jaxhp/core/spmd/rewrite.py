"""Replacing operations in a traced function, those that autodiff or a user's code made included."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend import core

from jaxhp.core.spmd.one_device import retype

Result = TypeVar("Result")
# Given an equation, returns a function from its inputs to a list of its outputs, or None to leave it as it is.
Rule = Callable[[core.JaxprEqn], Callable[..., list[Array]] | None]


def rewritten(function: Callable[..., Result], rules: Mapping[str, Rule]) -> Callable[..., Result]:
    """Wraps a function of arrays that is not differentiated. `rules` are keyed by the names of primitives.

    They apply at any depth, except inside a `shard_map` or a Pallas kernel that the function calls.
    """

    def call(*args: Any) -> Result:
        traced, results = jax.make_jaxpr(function, return_shape=True)(*args)
        leaves = core.jaxpr_as_fun(_Rewriter(rules).within(traced))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(results), leaves)

    return call


class _Rewriter:
    """A jaxpr that many equations call is rewritten once, so that JAX still lowers it once."""

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self._rules = rules
        self._done: dict[int, Any] = {}  # by the `id` of the original, which the traced function keeps alive

    def within(self, value: Any) -> Any:
        """`value` is a jaxpr, or a parameter of an equation that may hold some."""
        if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return tuple(map(self.within, value)) if type(value) is tuple else value
        if id(value) not in self._done:
            if isinstance(value, core.Jaxpr):
                self._done[id(value)] = value.replace(eqns=list(map(self._equation, value.eqns)))
            else:
                self._done[id(value)] = value.replace(jaxpr=self.within(value.jaxpr))
        return self._done[id(value)]

    def _equation(self, equation: core.JaxprEqn) -> core.JaxprEqn:
        if equation.primitive.name in ("shard_map", "pallas_call"):
            return equation
        rule = self._rules.get(equation.primitive.name)
        if rule and (replacement := rule(equation)):
            return _replaced(equation, replacement)
        return equation.replace(params={name: self.within(value) for name, value in equation.params.items()})


def _replaced(equation: core.JaxprEqn, replacement: Callable[..., list[Array]]) -> core.JaxprEqn:
    types: list[Any] = [var.aval for var in equation.outvars]

    def in_its_place(*inputs: Array) -> list[Array]:
        results = zip(replacement(*inputs), types, strict=True)
        return [retype(result.reshape(like.shape), like.manual_axis_type.varying) for result, like in results]

    (call,) = jax.make_jaxpr(jax.jit(in_its_place))(*(var.aval for var in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)
