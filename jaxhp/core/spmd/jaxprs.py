"""Reading a traced function."""

import jax
from jax.extend import core

Atom = core.Var | core.Literal

PRODUCTS = ("dot_general", "conv_general_dilated")  # the primitives that run on matrix units
COLLECTIVES = {  # the kind of each primitive that moves data between devices
    "psum": "all-reduce",
    "psum_invariant": "all-reduce",
    "pmax": "all-reduce",
    "pmin": "all-reduce",
    "all_gather": "all-gather",
    "all_gather_invariant": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "all_to_all": "all-to-all",
    "ppermute": "permute",
}


def opened(jaxpr: core.Jaxpr | core.ClosedJaxpr) -> core.Jaxpr:
    return jaxpr.jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else jaxpr


def inner_jaxprs(equation: core.JaxprEqn) -> list[core.Jaxpr | core.ClosedJaxpr]:
    """The function that it calls, or its loop's body, or its branches."""
    candidates = equation.params.get("branches", equation.params.values())
    return [inner for inner in candidates if isinstance(inner, core.Jaxpr | core.ClosedJaxpr)]


def axes_of(collective: core.JaxprEqn) -> tuple[str, ...]:
    params = collective.params
    return tuple(jax.tree.leaves(params["axes"] if "axes" in params else params["axis_name"]))


def shape_of(atom: Atom) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())  # a token has none
