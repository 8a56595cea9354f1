"""Rules for `rewritten` that give operations the forms for which XLA has fast CPU kernels before JAX 0.12.

A form rounds where the plain operation does, and sums in float32. Only the order of a sum's terms may differ.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.typing import DTypeLike

from jaxhp.base.runtime.host import multiplies_bfloat16
from jaxhp.core.spmd.jaxprs import shape_of
from jaxhp.core.spmd.opaque import apart, call_opaque, sealed
from jaxhp.core.spmd.products import half_of
from jaxhp.core.spmd.rewrite import Rule, rewritten

Result = TypeVar("Result")
Form = Callable[..., list[Array]]

# A reduction is left as it is unless it has so many terms in all, and its matrix so many rows and columns.
LEAST_TERMS, LEAST_SIDE = 2**14, 16
THIN = 8  # a product's result is thin if it has over so many rows for each column


def in_fast_forms(function: Callable[..., Result], platform: str, exact: bool) -> Callable[..., Result]:
    """Wraps a function of arrays that is not differentiated. If it is `exact`, no form depends on the processor."""
    if platform != "cpu" or jax.__version_info__ >= (0, 12):
        return function
    product = partial(_product, not exact and multiplies_bfloat16())
    rules: dict[str, Rule] = {"dot_general": product, "reduce_sum": _sum, "reduce_max": _max}
    rules |= {"scan": partial(_scan, rules), "dynamic_update_slice": _update}
    return rewritten(function, rules)


class _Factor(NamedTuple):
    """An operand of a product: its shape, and the part that each dimension plays."""

    shape: tuple[int, ...]
    summed: Sequence[int]
    batched: Sequence[int]

    @property
    def kept(self) -> list[int]:
        return [dim for dim in range(len(self.shape)) if dim not in (*self.summed, *self.batched)]

    @property
    def sums_rows(self) -> bool:
        """Whether the terms of each sum lie side by side in memory."""
        return list(self.summed) == list(range(len(self.shape) - len(self.summed), len(self.shape)))

    def size(self, dims: Sequence[int]) -> int:
        return math.prod(self.shape[dim] for dim in dims)

    def matrices(self, x: Array, in_rows: bool) -> Array:
        """`[kept, summed]` if `in_rows`, or else its transpose, with one dimension before them for any batch."""
        rows, columns = (self.kept, self.summed) if in_rows else (self.summed, self.kept)
        batch = [size] if (size := self.size(self.batched)) > 1 else []
        order = [*self.batched, *rows, *columns]
        x = x.transpose(order).reshape(*batch, self.size(rows), self.size(columns))
        # XLA would fold a transposition back into the product, and then have no kernel for it at all.
        return apart(x) if order == sorted(order) else sealed(x)


def _product(narrows: bool, equation: core.JaxprEqn) -> Form | None:
    """The fast kernels sum along their left operand's rows, into a float32 result.

    XLA widens any other bfloat16 product, which halves its speed. One that sums along columns, in any dtype, goes to
    another library, which is up to ten times slower if the result is thin, as the gradients of LoRA are.
    """
    first, second = factors = list(map(_Factor, map(shape_of, equation.invars), *equation.params["dimension_numbers"]))
    rows, columns, terms = first.size(first.kept), second.size(second.kept), first.size(first.summed)
    dtypes = {str(_dtype(atom)) for atom in equation.invars}
    if min(rows, columns, terms) < 2 or not dtypes <= {"bfloat16", "float16", "float32"}:
        return None
    # The transposed product needs its result transposed, and perhaps its own left operand. That can be less to move.
    moved = 0 if first.sums_rows else rows * terms
    is_turned = rows * columns + (0 if second.sums_rows else columns * terms) < moved
    is_narrow = (dtypes == {"bfloat16"} or half_of(equation) == "bfloat16") and narrows
    if not (is_narrow or (is_turned and rows > THIN * columns)):
        return (
            partial(_widened, equation) if dtypes == {"bfloat16"} and _dtype(equation.outvars[0]) == "float32" else None
        )

    def form(*operands: Array) -> list[Array]:
        cast = (x.astype(jnp.bfloat16 if is_narrow else jnp.float32) for x in operands)
        (left, a), (right, b) = list(zip(factors, cast, strict=True))[:: -1 if is_turned else 1]
        a, b = left.matrices(a, in_rows=True), right.matrices(b, right.sums_rows)
        batch = tuple(range(a.ndim - 2))
        summed = (a.ndim - 1,), (b.ndim - (1 if right.sums_rows else 2),)
        # Sealed, because a transposition that follows would be folded into it too.
        y = sealed(lax.dot_general(a, b, (summed, (batch, batch)), equation.params["precision"], jnp.float32))
        return [(sealed(y.mT) if is_turned else y).astype(_dtype(equation.outvars[0]))]

    return form


def _widened(equation: core.JaxprEqn, *operands: Array) -> list[Array]:
    """XLA leaves such a product narrow, and then has no kernel for it if its result is transposed."""
    return [equation.primitive.bind(*(x.astype(jnp.float32) for x in operands), **equation.params)]


def _sum(equation: core.JaxprEqn) -> Form | None:
    """As a product with ones. XLA's own reductions use no vectors, and YNNPACK's give wrong numbers (see `flags`)."""
    return _on_matrix(
        equation,
        along_rows=lambda x: x @ apart(jnp.ones(x.shape[1], x.dtype)),
        along_columns=lambda x: apart(jnp.ones(len(x), x.dtype)) @ x,
    )


def _max(equation: core.JaxprEqn) -> Form | None:
    """Folds the quarters of each row onto each other, element by element, until little is left to reduce."""

    def folded(x: Array) -> Array:
        while x.shape[1] % 4 == 0 and x.shape[1] >= 2 * LEAST_SIDE:
            a, b, c, d = jnp.split(x, 4, 1)
            x = jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))
        return x.max(1)

    return _on_matrix(equation, along_rows=folded, along_columns=None)


def _on_matrix(
    equation: core.JaxprEqn, along_rows: Callable[[Array], Array], along_columns: Callable[[Array], Array] | None
) -> Form | None:
    """For a large float32 reduction of the last dimensions, or of the first. A whole array is reduced by rows."""
    shape, axes = shape_of(equation.invars[0]), sorted(equation.params["axes"])
    if is_whole := len(axes) == len(shape):
        axes = axes[-1:]
    size, terms, dims = math.prod(shape), math.prod(shape[axis] for axis in axes), list(range(len(shape)))
    if _dtype(equation.invars[0]) != jnp.float32 or size < LEAST_TERMS or min(terms, size // terms) < LEAST_SIDE:
        return None
    if axes == dims[-len(axes) :]:
        reduce, matrix = along_rows, (-1, terms)
    elif axes == dims[: len(axes)] and along_columns:
        reduce, matrix = along_columns, (terms, -1)
    else:
        return None

    def form(x: Array) -> list[Array]:
        # It is opaque so that whatever counts the step's products leaves it out.
        y = call_opaque(reduce, jax.typeof(x), x.reshape(matrix))
        return [equation.primitive.bind(y, **equation.params | {"axes": (0,)}) if is_whole else y]

    return form


def _scan(rules: dict[str, Rule], equation: core.JaxprEqn) -> Form | None:
    """Stacks bfloat16 as integers. To read or write one row of it, XLA would convert the whole stack on every turn."""
    body = equation.params["jaxpr"]

    def are_stacks(outside: Sequence[Any], inside: Sequence[Any]) -> list[bool]:
        pairs = zip(outside, inside, strict=True)
        return [_dtype(whole) == jnp.bfloat16 and len(shape_of(whole)) > row.ndim for whole, row in pairs]

    def viewed(arrays: Sequence[Array], chosen: list[bool], dtype: DTypeLike) -> list[Array]:
        pairs = zip(arrays, chosen, strict=True)
        return [lax.bitcast_convert_type(x, dtype) if is_chosen else x for x, is_chosen in pairs]

    read, written = are_stacks(equation.invars, body.in_avals), are_stacks(equation.outvars, body.out_avals)

    def turn(*inputs: Array) -> list[Array]:
        return viewed(core.jaxpr_as_fun(body)(*viewed(inputs, read, jnp.bfloat16)), written, jnp.uint16)

    def form(*inputs: Array) -> list[Array]:
        pairs = zip(body.in_avals, read, strict=True)
        types = [row.update(dtype=jnp.dtype("uint16")) if is_stack else row for row, is_stack in pairs]
        params = equation.params | {"jaxpr": jax.make_jaxpr(rewritten(turn, rules))(*types)}
        return viewed(equation.primitive.bind(*viewed(inputs, read, jnp.uint16), **params), written, jnp.bfloat16)

    return form if any(read + written) else None


def _update(equation: core.JaxprEqn) -> Form | None:
    """Writes bfloat16 as integers, for the same reason."""

    def form(whole: Array, part: Array, *starts: Array) -> list[Array]:
        bits = (lax.bitcast_convert_type(x, jnp.uint16) for x in (whole, part))
        return [lax.bitcast_convert_type(equation.primitive.bind(*bits, *starts), jnp.bfloat16)]

    return form if _dtype(equation.outvars[0]) == jnp.bfloat16 else None


def _dtype(atom: Any) -> Any:
    return getattr(atom.aval, "dtype", None)  # a token has none
