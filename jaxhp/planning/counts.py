"""Counts the collectives and products that one device runs in a step, from the traced step itself."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from jaxhp.training.program import Program

KINDS = {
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
_SAME_VALUES = ("convert_element_type", "pvary", "copy")


@dataclass
class Counts:
    # By kind and axes: the size of the whole array that each collective works on, not what a ring sends.
    traffic: Counter[tuple[str, tuple[str, ...]]] = field(default_factory=Counter)
    flops: int = 0

    def by_axis(self, axis: str) -> dict[str, int]:
        """A collective over several axes counts under each."""
        found: Counter[str] = Counter()
        for (kind, axes), size in self.traffic.items():
            found[kind] += size * (axis in axes)
        return dict(+found)


def count_step(program: Program) -> Counts:
    traced = program.step.trace(program.abstract_state(), *program.abstract_batch()).jaxpr
    # Dead code matters: MultiSteps traces a psum on every microbatch that nothing reads.
    live, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    counts = Counts()
    _walk(live, dict(zip(traced.jaxpr.constvars, traced.consts, strict=True)), 1, counts)
    return counts


def _walk(jaxpr: Any, known: dict, runs: float, counts: Counts) -> None:
    """`known` holds constants, and inside a scan their values on every turn: they say how often a branch is taken."""
    if isinstance(jaxpr, core.ClosedJaxpr):
        known, jaxpr = known | dict(zip(jaxpr.constvars, jaxpr.consts, strict=True)), jaxpr.jaxpr
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        values: list[Any] = [var.val if isinstance(var, core.Literal) else known.get(var) for var in equation.invars]
        if name in KINDS:
            axes = params["axes"] if "axes" in params else params["axis_name"]
            size = max(_bytes(equation.invars), _bytes(equation.outvars))
            counts.traffic[KINDS[name], tuple(jax.tree.leaves(axes))] += round(size * runs)
        elif name == "dot_general":
            (summed, _), _ = params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[dim] for dim in summed)
            counts.flops += round(2 * depth * equation.outvars[0].aval.size * runs)
        elif name in _SAME_VALUES:
            known[equation.outvars[0]] = values[0]
        elif name == "cond":
            # A branch that is not known is a choice of precision, and all of those cost the same.
            taken = np.arange(len(params["branches"])) if values[0] is None else np.asarray(values[0])
            for number, branch in enumerate(params["branches"]):
                _walk(branch, _passed(branch, values[1:]), runs * float(np.mean(taken == number)), counts)
        elif name == "scan":
            body = params["jaxpr"]
            fixed = [
                value if np.ndim(value) > var.aval.ndim else None
                for value, var in zip(values, _inputs(body), strict=True)
            ]
            _walk(body, _passed(body, fixed), runs * params["length"], counts)
        else:
            for inner in params.values():
                if isinstance(inner, core.Jaxpr | core.ClosedJaxpr):
                    _walk(inner, _passed(inner, values), runs, counts)


def _inputs(jaxpr: Any) -> list:
    return getattr(jaxpr, "jaxpr", jaxpr).invars


def _passed(jaxpr: Any, values: list) -> dict:
    return dict(zip(_inputs(jaxpr), values, strict=False))


def _bytes(variables: list) -> int:
    return sum(var.aval.size * var.aval.dtype.itemsize for var in variables)
