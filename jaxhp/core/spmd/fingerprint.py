"""Telling whether two functions compute the same."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from jaxhp.core.spmd.jaxprs import inner_jaxprs, opened

_SAMPLED = 4096  # values of each array that the function holds


def fingerprint(function: Callable[..., Any], *arguments: Any) -> str:
    """Of the operations that the result depends on, and of their numbers.

    Names and the order of the code do not count. Nor does a fourth digit, in which platforms may differ.
    """
    traced = jax.make_jaxpr(function)(*arguments)
    live, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    return _digest(core.ClosedJaxpr(live, traced.consts))


def _digest(function: core.Jaxpr | core.ClosedJaxpr) -> str:
    """Each value is named by the operation that makes it and by the names of its operands."""
    jaxpr = opened(function)
    names = {id(variable): f"argument {number}" for number, variable in enumerate(jaxpr.invars)}
    held = dict(zip(map(id, jaxpr.constvars), getattr(function, "consts", ()), strict=False))

    def name_of(atom: Any) -> str:
        if isinstance(atom, core.Literal):
            return _size(atom.val)
        return names.get(id(atom)) or _size(held.get(id(atom), 0))

    for equation in jaxpr.eqns:
        options = sorted((name, value) for name, value in equation.params.items() if _is_plain(value))
        inner = [_digest(one) for one in inner_jaxprs(equation)]
        made = _hashed(equation.primitive.name, options, inner, [name_of(atom) for atom in equation.invars])
        names |= {id(variable): f"{made} {number}" for number, variable in enumerate(equation.outvars)}
    return _hashed(*map(name_of, jaxpr.outvars))


def _is_plain(option: object) -> bool:
    """Whether it is numbers, such as axes or the bounds of a slice."""
    return all(map(_is_plain, option)) if type(option) is tuple else type(option) in (int, float)


def _hashed(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _size(value: Any) -> str:
    """A number, or two norms of an array's first values that tell their signs and order too."""
    is_numeric = any(jnp.issubdtype(jax.typeof(value).dtype, kind) for kind in (jnp.number, jnp.bool_))
    if not is_numeric or not getattr(value, "is_fully_addressable", True):
        return "an array"
    values = np.asarray(value).real.ravel()[:_SAMPLED].astype(np.float64)
    if values.size == 1:
        return f"{values[0]:.3g}"
    ramped = np.where(np.isfinite(values), values, 0) * np.linspace(1, 2, values.size)
    return " ".join(f"{np.linalg.norm(np.maximum(part, 0)):.3g}" for part in (ramped, -ramped))
