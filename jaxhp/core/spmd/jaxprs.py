"""Reading a traced function."""

from jax.extend import core

Atom = core.Var | core.Literal

PRODUCTS = ("dot_general", "conv_general_dilated")  # the primitives that run on matrix units


def opened(jaxpr: core.Jaxpr | core.ClosedJaxpr) -> core.Jaxpr:
    return jaxpr.jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else jaxpr


def inner_jaxprs(equation: core.JaxprEqn) -> list[core.Jaxpr | core.ClosedJaxpr]:
    """The function that it calls, or its loop's body, or its branches."""
    candidates = equation.params.get("branches", equation.params.values())
    return [inner for inner in candidates if isinstance(inner, core.Jaxpr | core.ClosedJaxpr)]


def shape_of(atom: Atom) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())  # a token has none
