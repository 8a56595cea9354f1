"""Reads a traced program."""

import jax
import jax.extend
from jax.interpreters.partial_eval import dce_jaxpr


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def operands(function, *args, of=("dot_general", "conv_general_dilated")):
    """The types of each such operation's operands."""
    jitted = function if isinstance(function, jax.stages.Wrapped) else jax.jit(function)
    found = equations(jitted.trace(*args).jaxpr.jaxpr)
    return [[operand.aval for operand in equation.invars] for equation in found if equation.primitive.name in of]


def used_operands(jitted, *args):
    """The same for the products whose results are used."""
    jaxpr = jitted.trace(*args).jaxpr.jaxpr
    found = equations(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])
    return [[operand.aval for operand in one.invars] for one in found if one.primitive.name == "dot_general"]


def dtypes(types):
    return {operand.dtype.name for operand in types}
