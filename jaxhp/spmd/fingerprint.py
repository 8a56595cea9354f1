"""Telling whether two functions compute the same."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from jaxhp.spmd.jaxprs import inner_jaxprs, opened

_SAMPLED = 4096  # values of each array that the function holds


def fingerprint(function: Callable[..., Any], *arguments: Any) -> str:
    """Of the operations that the result depends on, and of their numbers.

    Names and the order of the code do not count. Nor does a fourth digit, in which platforms may differ.
    """
    traced = jax.make_jaxpr(function)(*arguments)
    live, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    return hashlib.sha256(repr(sorted(_facts(core.ClosedJaxpr(live, traced.consts)))).encode()).hexdigest()[:16]


def _facts(function: core.Jaxpr | core.ClosedJaxpr) -> Iterator[str]:
    jaxpr = opened(function)
    read = {id(atom) for atom in jaxpr.outvars} | {id(atom) for equation in jaxpr.eqns for atom in equation.invars}
    held = zip(jaxpr.constvars, getattr(function, "consts", ()), strict=False)
    yield from (_size(value) for variable, value in held if id(variable) in read)
    yield from (_size(atom.val) for atom in jaxpr.outvars if isinstance(atom, core.Literal))
    for equation in jaxpr.eqns:
        numbers = [_size(atom.val) if isinstance(atom, core.Literal) else "" for atom in equation.invars]
        options = sorted((name, value) for name, value in equation.params.items() if type(value) in (int, float))
        yield f"{equation.primitive.name} {numbers} {options}"
        for inner in inner_jaxprs(equation):
            yield from _facts(inner)


def _size(value: Any) -> str:
    """A number, or the norm of an array's first values."""
    is_numeric = any(jnp.issubdtype(jax.typeof(value).dtype, kind) for kind in (jnp.number, jnp.bool_))
    if not is_numeric or not getattr(value, "is_fully_addressable", True):
        return "an array"
    values = np.asarray(value).real.ravel()[:_SAMPLED].astype(np.float64)
    return f"{values[0] if values.size == 1 else np.linalg.norm(values[np.isfinite(values)]):.3g}"
