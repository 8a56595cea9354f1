"""Tells whether two traced results are computed in the same way, without computing them (value numbering)."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, linear_util

from jaxhp.core.spmd.jaxprs import Atom, inner_jaxprs, opened, shape_of

_CONTROL = frozenset({"jit", "remat2", "checkpoint", "closed_call", "scan", "while", "cond"})


def numbered(function: Callable[..., Any], *arguments: object) -> Any:
    """Traces `function`, and returns its result with a number in place of each array.

    Two arrays have one number if the same operations make them from the same arguments and constants. All random keys
    count as one.
    """
    traced, result = jax.make_jaxpr(function, return_shape=True)(*arguments)
    expressions: dict[Hashable, int] = {}
    numbers: dict[Atom, int] = {}
    constants = dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))

    def number(atom: Atom) -> int:
        expression: Hashable
        if jnp.issubdtype(getattr(atom.aval, "dtype", bool), jax.dtypes.prng_key):
            expression = "a random key"
        elif isinstance(atom, core.Literal) or atom in constants:
            value = atom.val if isinstance(atom, core.Literal) else constants[atom]
            expression = str(atom.aval), np.asarray(value).tobytes()
        elif atom in numbers:
            return numbers[atom]
        else:
            expression = atom  # an argument
        return expressions.setdefault(expression, len(expressions))

    for equation in traced.jaxpr.eqns:
        operation = equation.primitive, _options(equation), tuple(map(number, equation.invars))
        copies = _copies(equation)
        for place, var in enumerate(equation.outvars):
            if var in copies:
                numbers[var] = number(copies[var])
            else:
                numbers[var] = expressions.setdefault((operation, place), len(expressions))
    return jax.tree.unflatten(jax.tree.structure(result), map(number, traced.jaxpr.outvars))


def _options(equation: core.JaxprEqn) -> str:
    """Without Python functions, such as a custom gradient, which are made anew in each call."""
    options = equation.params.items()
    return repr([item for item in options if not callable(item[1]) and not isinstance(item[1], linear_util.WrappedFun)])


def _copies(equation: core.JaxprEqn) -> dict[Atom, Atom]:
    """The operand for each result that a call, loop or branch only hands back, as `nnx.remat` does a module's state."""
    bodies = [opened(inner) for inner in inner_jaxprs(equation) if len(opened(inner).outvars) == len(equation.outvars)]
    if not bodies or equation.primitive.name not in _CONTROL:
        return {}
    copies: dict[Atom, Atom] = {}
    for result, place, *in_other_branches in zip(equation.outvars, *map(_handed_back, bodies), strict=True):
        if place is not None and all(other == place for other in in_other_branches):
            operand = equation.invars[place]
            if shape_of(operand) == shape_of(result):  # a scan may stack what it is given, or keep its last row
                copies[result] = operand
    return copies


def _handed_back(body: core.Jaxpr) -> list[int | None]:
    """For each result, the place of the argument that it is. Places count from the end, as operands align."""
    places: dict[Atom, int | None] = {var: place - len(body.invars) for place, var in enumerate(body.invars)}

    def place_of(atom: Atom) -> int | None:
        return None if isinstance(atom, core.Literal) else places.get(atom)

    for equation in body.eqns:
        places |= {result: place_of(operand) for result, operand in _copies(equation).items()}
    return list(map(place_of, body.outvars))
