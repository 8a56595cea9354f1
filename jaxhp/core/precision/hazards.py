"""Reads a jaxpr for arithmetic that half precision gets wrong."""

from collections.abc import Iterator
from enum import IntEnum

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params, subjaxprs

from jaxhp.core.precision.casts import ARGUMENT, ROUNDING
from jaxhp.core.spmd.jaxprs import PRODUCTS

FLOAT16 = np.dtype(jnp.float16)
HALF = FLOAT16, np.dtype(jnp.bfloat16)
CAST = "convert_element_type"
MOVES = {CAST, "reshape", "broadcast_in_dim", "squeeze", "transpose", "slice", "dynamic_slice"}  # compute nothing
# These give the same result whether their operands are rounded before them or after.
SELECTIONS = MOVES | {"concatenate", "split", "pad", "rev", "gather", "select_n", "max", "min", "neg", "abs", "pvary"}
SCALINGS = {"mul", "div", "square", "integer_pow"}
ROUNDED_ARGUMENT = "with its float32 argument"

# A norm's statistics, and positions and angles: bfloat16 cannot count beyond 256.
NEED_DIGITS = {"sqrt", "rsqrt", "sin", "cos", "iota", "cumsum"}
# Softmax, softplus and log-softmax are written to stay in range. Each is an operation, then those that led to it.
IN_RANGE = (["exp", "sub"], ["exp", "neg", "abs"], ["reduce_sum", "exp"], ["log", "reduce_sum", "exp"])


def find_hazard(jaxpr: Jaxpr) -> str | None:
    """The first thing that `jaxpr` computes in half precision and should not, such as `a square`."""
    hazards = (hazard for inner in _nested(jaxpr) for hazard in (*_operations(inner), *_rounded_inputs(inner)))
    return next(hazards, None) or (ROUNDED_ARGUMENT if _computes_with_argument(jaxpr, {}) else None)


def count_half_products(jaxpr: Jaxpr) -> int:
    return sum(_is_half_product(equation) for inner in _nested(jaxpr) for equation in inner.eqns)


def _operations(jaxpr: Jaxpr) -> Iterator[str]:
    """The operations that need more digits than half precision has, or more range than float16 has."""
    producers = {result: equation for equation in jaxpr.eqns for result in equation.outvars}
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in NEED_DIGITS and _gives_array(equation, *HALF):
            yield name
        elif name in ("exp", "log") and _gives_array(equation, FLOAT16):
            if not _stays_in_range(_history(equation, producers)):
                yield name
        elif name == "reduce_sum":  # a norm's, which overflows from 256 up. An activation's power is not summed
            if any(_is_power(term) and _gives_array(term, FLOAT16) for term in _history(equation, producers)[1:2]):
                yield "a square"
        elif name == CAST and equation.params["new_dtype"] == FLOAT16:  # `jnp.sum` adds in float32, and casts back
            history = _history(equation, producers)
            if history and history[0].primitive.name == "reduce_sum" and not _stays_in_range(history):
                yield "a sum"
        elif name in ("mul", "add", "sub") and _gives_array(equation, FLOAT16):
            if any(isinstance(operand, Literal) and np.isinf(operand.val) for operand in equation.invars):
                yield "a constant beyond 65,504"  # such as a mask's -1e9
        elif equation.params.get("precision") is jax.lax.DotAlgorithmPreset.F16_F16_F32:  # noqa: SIM102
            if jax.default_backend() == "cpu":  # where JAX 0.10 cannot compile it
                yield "jax.nn.dot_product_attention"


def _rounded_inputs(jaxpr: Jaxpr) -> Iterator[str]:
    """The uses of an argument or a matrix that `decorate` should not have rounded."""
    rounded: set[Var] = set()
    products = []
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if ROUNDING in str(equation.source_info.name_stack):
            rounded.update(equation.outvars)
        elif not any(operand in rounded for operand in equation.invars if not isinstance(operand, Literal)):
            continue
        elif name in MOVES or name in ("mul", "div"):
            rounded.update(equation.outvars)
        elif name in ("sin", "cos"):
            yield "an angle"
        elif name in PRODUCTS:
            products.append(equation)
    if products and not any(map(_is_half_product, products)):
        yield "the operands of a float32 product"


class _Stage(IntEnum):
    """How far a value has come from the argument that `decorate` rounded."""

    UNRELATED = 0
    DERIVED = 1  # such as its norm
    ARGUMENT = 2  # its own numbers, perhaps in other places
    PRODUCT = 3  # it follows from a product, so it would be in half precision anyway


def _computes_with_argument(jaxpr: Jaxpr, stages: dict[Var, _Stage]) -> bool:
    """Whether anything but a product takes the rounded argument. Readings of 1013 +- 0.2 do not survive `x - 1013`.

    It may be added to a product's result, and scaled by its own norm. Fills in `stages`.
    """

    def stage_of(atom: Var | Literal) -> _Stage:
        return _Stage.UNRELATED if isinstance(atom, Literal) else stages.get(atom, _Stage.UNRELATED)

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(stage_of, equation.invars))
        stage = max(operands, default=_Stage.UNRELATED)
        bodies = [body for body in jaxprs_in_params(equation.params) if len(body.outvars) == len(equation.outvars)]
        if ARGUMENT in str(equation.source_info.name_stack):
            stage = _Stage.ARGUMENT
        elif name in PRODUCTS:
            stage = _Stage.PRODUCT
        elif bodies:
            for body in bodies:  # its arguments are the last of the operands
                stages.update(zip(reversed(body.invars), reversed(operands), strict=False))
                if _computes_with_argument(body, stages):
                    return True
                stages.update(zip(equation.outvars, map(stage_of, body.outvars), strict=True))
            continue
        elif stage is _Stage.ARGUMENT and name not in SELECTIONS and not _enlarges(equation):
            if name not in SCALINGS or _Stage.UNRELATED in operands:
                return True
            stage = _Stage.DERIVED
        stages.update(dict.fromkeys(equation.outvars, stage))
    return False


def _enlarges(equation: JaxprEqn) -> bool:
    """Whether it multiplies by a constant of 1 or more. A smaller one may be there to bring a large input in range."""
    factors = [operand.val for operand in equation.invars if isinstance(operand, Literal)]
    return equation.primitive.name == "mul" and any(np.abs(factor).min() >= 1 for factor in factors)


def _history(equation: JaxprEqn | None, producers: dict[Var, JaxprEqn]) -> list[JaxprEqn]:
    """`equation`, the one that computed its first operand, and so on: three at most, without casts and reshapes."""
    history: list[JaxprEqn] = []
    while equation and len(history) < 3:
        if equation.primitive.name not in MOVES:
            history.append(equation)
        equation = next((producers.get(first) for first in equation.invars[:1] if not isinstance(first, Literal)), None)
    return history


def _stays_in_range(history: list[JaxprEqn]) -> bool:
    names = [equation.primitive.name for equation in history]
    return any(names[: len(pattern)] == pattern for pattern in IN_RANGE)


def _is_power(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    return name in ("square", "integer_pow", "pow") or (name == "mul" and equation.invars[0] is equation.invars[1])


def _is_half_product(equation: JaxprEqn) -> bool:
    return equation.primitive.name in PRODUCTS and all(_is_array(operand, *HALF) for operand in equation.invars)


def _gives_array(equation: JaxprEqn, *dtypes: np.dtype) -> bool:
    return _is_array(equation.outvars[0], *dtypes)


def _is_array(variable: Var | Literal, *dtypes: np.dtype) -> bool:
    """Whether `variable` is an array of one of `dtypes`. Scalars are not: they are constants like `sqrt(width)`."""
    return getattr(variable.aval, "ndim", 0) > 0 and getattr(variable.aval, "dtype", None) in dtypes


def _nested(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    yield jaxpr
    for inner in subjaxprs(jaxpr):
        yield from _nested(inner)
