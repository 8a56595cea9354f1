"""Counts the collectives and products that one device runs in a step, from the traced step itself."""

import math
from collections import Counter
from dataclasses import dataclass, field

import jax
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike

from jaxhp.core.spmd.jaxprs import COLLECTIVES, PRODUCTS, axes_of, inner_jaxprs, opened, shape_of
from jaxhp.core.spmd.rounds import OVERFLOW
from jaxhp.engine.step.traced import bytes_of

_SAME_VALUES = ("convert_element_type", "pvary", "copy", "optimization_barrier")

Known = dict[core.Var, ArrayLike | None]  # constants, and inside a scan their values on every turn


@dataclass
class Counts:
    # By kind and axes: the size of the whole array that each collective works on, not what a ring sends.
    traffic: Counter[tuple[str, tuple[str, ...]]] = field(default_factory=Counter)
    flops: int = 0
    six_pass_flops: int = 0  # those of them in float32 products that are made of six bfloat16 ones

    def by_axis(self, axis: str) -> dict[str, int]:
        """A collective over several axes counts under each."""
        found: Counter[str] = Counter()
        for (kind, axes), size in self.traffic.items():
            found[kind] += size if axis in axes else 0
        return dict(+found)


def count_step(step: core.ClosedJaxpr) -> Counts:
    """Of a step from `trace_step`. A `while_loop` counts once, but for the rounds that only uneven routing needs."""
    counts = Counts()
    _walk(step, [], 1, counts)
    return counts


def _walk(jaxpr: core.Jaxpr | core.ClosedJaxpr, arguments: list[ArrayLike | None], runs: float, counts: Counts) -> None:
    """The `arguments` that are known say how often a branch is taken."""
    known: Known = dict(zip(opened(jaxpr).invars, arguments, strict=False))
    if isinstance(jaxpr, core.ClosedJaxpr):
        known.update(zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True))
    for equation in opened(jaxpr).eqns:
        name, params = equation.primitive.name, equation.params
        values = [var.val if isinstance(var, core.Literal) else known.get(var) for var in equation.invars]
        if name in COLLECTIVES:
            size = max(bytes_of(equation.invars), bytes_of(equation.outvars))
            counts.traffic[COLLECTIVES[name], axes_of(equation)] += round(size * runs)
        elif name in PRODUCTS:
            flops = round(2 * _terms(equation) * math.prod(shape_of(equation.outvars[0])) * runs)
            counts.flops += flops
            if params["precision"] == jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X6:
                counts.six_pass_flops += flops
        elif name in _SAME_VALUES:
            known[equation.outvars[0]] = values[0]
        elif name == "cond":
            # Where the choice is not known, all branches are taken equally often. jaxhp's own then cost the same.
            taken = np.arange(len(params["branches"])) if values[0] is None else np.asarray(values[0])
            for number, branch in enumerate(params["branches"]):
                _walk(branch, values[1:], runs * float(np.mean(taken == number)), counts)
        elif name == "scan":
            body = params["jaxpr"]
            on_every_turn = [
                value if value is not None and np.ndim(value) > len(shape_of(var)) else None
                for value, var in zip(values, opened(body).invars, strict=True)
            ]
            _walk(body, on_every_turn, runs * params["length"], counts)
        elif OVERFLOW not in str(equation.source_info.name_stack):
            for inner in inner_jaxprs(equation):
                _walk(inner, [] if name == "while" else values, runs, counts)


def _terms(product: core.JaxprEqn) -> float:
    """How many multiplications each element of its result sums."""
    left, right = map(shape_of, product.invars[:2])
    dimensions = product.params["dimension_numbers"]
    if product.primitive.name == "dot_general":
        (summed, _), _ = dimensions
        return math.prod(left[dim] for dim in summed)
    window = math.prod(right) // right[dimensions.rhs_spec[0]]  # over the kernel's positions and input channels
    # The gradient of a strided convolution spreads its input out with zeros, which are not multiplied.
    return window / math.prod(product.params["lhs_dilation"])
