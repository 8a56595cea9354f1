"""Rules for `rewritten` that give every product the precision of its operands, whoever wrote it."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.typing import DTypeLike

from jaxhp.core.spmd.jaxprs import PRODUCTS
from jaxhp.core.spmd.rewrite import Rule

_HALVES = ("float16", "bfloat16")


def widened_from(half: DTypeLike) -> AbstractContextManager[None]:
    """Says that the products traced inside, and their gradients, have float32 operands that `half` holds exactly."""
    return jax.named_scope(_scope(half))


def half_of(equation: core.JaxprEqn) -> str | None:
    """The dtype that a product's operands are `widened_from`, if any."""
    return next((half for half in _HALVES if _scope(half) in str(equation.source_info.name_stack)), None)


def product_rules(platform: str) -> dict[str, Rule]:
    def rule(equation: core.JaxprEqn) -> Callable[..., list[Array]] | None:
        if (half := half_of(equation)) is None:
            return _in_full_precision(equation)
        if equation.primitive.name != "dot_general":  # no library has such a convolution, but TF32 loses nothing here
            return None
        _, (batch_dims, _) = equation.params["dimension_numbers"]
        may_fail = platform == "cpu" and (batch_dims or (half == "bfloat16" and jax.__version_info__ < (0, 12)))
        return None if may_fail else _narrowed(equation, half)  # XLA has no CPU kernel for some of those

    return dict.fromkeys(PRODUCTS, rule)


def _in_full_precision(equation: core.JaxprEqn) -> Callable[..., list[Array]] | None:
    """Unless it is told otherwise, a GPU rounds float32 operands to TF32, and a TPU to bfloat16."""
    dtypes = [getattr(operand.aval, "dtype", None) for operand in equation.invars]
    if equation.params["precision"] is not None or jnp.float32 not in dtypes:
        return None
    params = equation.params | {"precision": (lax.Precision.HIGHEST,) * 2}
    return lambda *operands: [equation.primitive.bind(*operands, **params)]


def _narrowed(equation: core.JaxprEqn, half: str) -> Callable[..., list[Array]]:
    params = equation.params | {"precision": None, "preferred_element_type": jnp.dtype("float32")}
    return lambda *operands: [equation.primitive.bind(*(operand.astype(half) for operand in operands), **params)]


def _scope(half: DTypeLike) -> str:
    return f"widened_from_{jnp.dtype(half).name}"
