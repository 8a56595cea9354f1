"""Gives the weights of a user's model float32 gradients, though its code uses them in half precision.

Under `vmap`, a weight's gradient is summed over the microbatch in the dtype that the weight was used in. In float16
the microbatch's size would then decide which steps overflow. So the user's code is traced for one example and run again
operation by operation, and **whatever has a half-precision gradient belongs to one example**. A half-precision weight
travels widened to float32, and where it meets an example, `y = op(x, w)` becomes

    y = op(x, stop_gradient(w).astype(half))             # the value, and the gradient of x
    shadow = op(stop_gradient(x).astype(float32), w)     # never read: only the gradient of w

The values are those of the user's code, bit for bit. `core.weights` does the same by hand for jaxhp's layers.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from jaxhp.core.precision.hazards import HALF
from jaxhp.core.precision.policy import FLOAT32
from jaxhp.core.spmd.jaxprs import Atom, inner_jaxprs, opened, shape_of
from jaxhp.core.spmd.products import widened_from
from jaxhp.core.weights import Arrays

Result = TypeVar("Result")

# These need no shadow, and one would repeat their side effects.
_NO_GRADIENT = {"stop_gradient", "debug_callback", "debug_print", "io_callback"}
# These take the dtype that they were traced with, and no other.
_TYPED = {"bitcast_convert_type", "ffi_call", "swap", "addupdate"}


class Origin(IntEnum):
    """What a value is computed from. An operation's results have the highest origin of its operands."""

    CONSTANT = 0
    WEIGHTS = 1
    EXAMPLE = 2


class Value(NamedTuple):
    array: Array  # in float32 if it is a half-precision value of the weights alone
    origin: Origin


def with_wide_gradients(function: Callable[[Arrays, Array, Any], Result]) -> Callable[[Arrays, Array, Any], Result]:
    """Wraps `function(float32 weights, seed, inputs)`, for a `vmap` over its last two arguments."""

    def call(weights: Arrays, seed: Array, inputs: Any) -> Result:
        traced, results = jax.make_jaxpr(function, return_shape=True)(weights, seed, inputs)
        arguments = [Value(leaf, Origin.WEIGHTS) for leaf in jax.tree.leaves(weights)]
        arguments += [Value(leaf, Origin.EXAMPLE) for leaf in jax.tree.leaves((seed, inputs))]
        return jax.tree.unflatten(jax.tree.structure(results), _Example(seed).results(traced, arguments))

    return call


class _Example:
    """Runs traced code for the example that has this `seed`."""

    def __init__(self, seed: Array) -> None:
        self._seed = seed

    def results(self, traced: Any, arguments: Sequence[Value]) -> list[Array]:
        """Each in the dtype that the code gives it."""
        return list(map(self._as_traced, self._run(traced, arguments), opened(traced).outvars))

    def _run(self, traced: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr, constants = opened(traced), [Value(array, Origin.CONSTANT) for array in getattr(traced, "consts", ())]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atom: Atom) -> Value:
            return Value(atom.val, Origin.CONSTANT) if isinstance(atom, core.Literal) else values[atom]

        for equation in jaxpr.eqns:
            values |= zip(equation.outvars, self._apply(equation, list(map(read, equation.invars))), strict=True)
        return list(map(read, jaxpr.outvars))

    def _apply(self, equation: core.JaxprEqn, operands: list[Value]) -> list[Value]:
        name, origins = equation.primitive.name, [operand.origin for operand in operands]
        origin, arrays = max(origins, default=Origin.CONSTANT), [operand.array for operand in operands]
        has_wide = any(map(_is_wide, operands, equation.invars))
        if Origin.WEIGHTS not in origins:
            results = _bind(equation, *arrays)
        elif name == "jit":
            return self._run(equation.params["jaxpr"], operands)
        elif name in _NO_GRADIENT:
            results, origin = _bind_narrowed(equation, *arrays), Origin.CONSTANT
        elif origin is Origin.WEIGHTS:
            in_half = has_wide or any(map(_is_half, equation.outvars))
            results = _shadowed(equation, operands, stays_wide=True) if in_half else _bind(equation, *arrays)
        elif name in ("remat2", "scan") or (name == "cond" and "branches_platforms" not in equation.params):
            results = self._control(equation, operands)
        elif has_wide and _can_widen(equation):
            results = _shadowed(equation, operands, stays_wide=False)
        else:  # such as a `custom_vjp`, which finds a gradient for each example anyway
            results = _bind(equation, *map(self._as_traced, operands, equation.invars))
        return [Value(result, origin) for result in results]

    def _control(self, equation: core.JaxprEqn, operands: list[Value]) -> list[Array]:
        """The same checkpoint, branch or loop, with its bodies run by these rules."""
        params, bodies = equation.params, inner_jaxprs(equation)
        arrays, origins = [operand.array for operand in operands], [operand.origin for operand in operands]

        def run(body: Any, origins: Sequence[Origin], *arrays: Array) -> list[Array]:
            return self.results(body, list(map(Value, arrays, origins)))

        if equation.primitive.name == "remat2":
            options = {"policy": params["policy"], "prevent_cse": params["prevent_cse"]}
            return jax.checkpoint(partial(run, bodies[0], origins), **options)(*arrays)
        if equation.primitive.name == "cond":
            return lax.switch(arrays[0], [partial(run, body, origins[1:]) for body in bodies], *arrays[1:])

        # A scan's operands are constants, the carry and stacks. A carry may depend on the example from its first turn.
        last = _unstacked(equation.invars, opened(bodies[0]).invars)
        count = _unstacked(equation.outvars, opened(bodies[0]).outvars)
        first = last - count
        origins[first:last] = [Origin.EXAMPLE] * count

        def turn(carry: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
            results = run(bodies[0], origins, *arrays[:first], *carry, *row)
            return results[:count], results[count:]

        start = list(map(self._as_traced, operands[first:last], equation.invars[first:last]))
        start = [self._own(array) if array.dtype in HALF else array for array in map(jnp.asarray, start)]
        carry, stacks = lax.scan(turn, start, arrays[last:], params["length"], params["reverse"], params["unroll"])
        return [*carry, *stacks]

    def _as_traced(self, value: Value, atom: Atom) -> Array:
        """A widened weight is copied for this example before it is narrowed."""
        return self._own(value.array).astype(_dtype(atom)) if _is_wide(value, atom) else value.array

    def _own(self, array: Array) -> Array:
        """`array`, in a form that `vmap` gives each example a copy of."""
        return jnp.where(self._seed == self._seed, array, 0)


def _shadowed(equation: core.JaxprEqn, operands: list[Value], stays_wide: bool) -> list[Array]:
    """The operation's results, from which the gradients of the operands that are weights are found in float32."""
    without_weights = [lax.stop_gradient(array) if origin is Origin.WEIGHTS else array for array, origin in operands]
    weights_alone = [array if origin is Origin.WEIGHTS else lax.stop_gradient(array) for array, origin in operands]
    results = _bind_narrowed(equation, *without_weights)
    floats = [atom for atom in [*equation.invars, *equation.outvars] if _is_float(atom.aval)]
    # Only then does half precision hold all that the weight's gradient is made from: an example's values and gradients.
    half = _dtype(floats[0]) if not stays_wide and all(map(_is_half, floats)) else None
    in_float32 = partial(_in_float32, half) if _can_widen(equation) else _rescaled
    # With the checkpoint, the backward pass keeps an example's operands in half precision.
    shadows = jax.checkpoint(partial(in_float32, equation), prevent_cse=False)(*weights_alone)
    return [
        _carrying(_widened(result) if stays_wide else result, shadow) if _is_float(result) else result
        for result, shadow in zip(results, shadows, strict=True)
    ]


def _in_float32(half: np.dtype | None, equation: core.JaxprEqn, *arrays: Array) -> list[Array]:
    params = equation.params.items()
    wide = equation.replace(params={name: FLOAT32 if _names_half(value) else value for name, value in params})
    with nullcontext() if half is None else widened_from(half):
        return _bind(wide, *map(_widened, arrays))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rescaled(equation: core.JaxprEqn, *arrays: Array) -> list[Array]:
    """For a function of the weights alone that runs only in half precision: its gradient passes through it near 1."""
    return list(map(_widened, _bind_narrowed(equation, *arrays)))


def _rescaled_backward(_: core.JaxprEqn, pullback: Callable[..., Any], cotangents: list[Array]) -> tuple:
    largest = jnp.stack([jnp.abs(cotangent).max() for cotangent in cotangents if _is_float(cotangent)]).max()
    scale = jnp.ldexp(np.float32(1), jnp.frexp(largest)[1])
    gradients = pullback([cotangent / scale if _is_float(cotangent) else cotangent for cotangent in cotangents])
    return tuple(gradient * scale.astype(gradient.dtype) if _is_float(gradient) else None for gradient in gradients)


_rescaled.defvjp(lambda equation, *arrays: jax.vjp(partial(_rescaled.fun, equation), *arrays), _rescaled_backward)


@jax.custom_vjp
def _carrying(result: Array, shadow: Array) -> Array:
    """`result`, whose gradient goes to `shadow` too."""
    return result


_carrying.defvjp(lambda result, shadow: (result, None), lambda _, dy: (dy, _widened(dy)))


def _bind(equation: core.JaxprEqn, *arrays: Array) -> list[Array]:
    """Runs the operation, as `eval_jaxpr` would."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def _bind_narrowed(equation: core.JaxprEqn, *arrays: Array) -> list[Array]:
    """Runs the operation on operands that may have been widened."""
    pairs = zip(arrays, equation.invars, strict=True)
    return _bind(equation, *(jnp.asarray(array, _dtype(atom)) if _is_half(atom) else array for array, atom in pairs))


def _can_widen(equation: core.JaxprEqn) -> bool:
    """Whether the operation takes float32 wherever it takes half precision."""
    return not inner_jaxprs(equation) and equation.primitive.name not in _TYPED


def _unstacked(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
    return sum(shape_of(one) == shape_of(other) for one, other in zip(outer, inner, strict=True))


def _widened(array: Array) -> Array:
    return jnp.asarray(array, FLOAT32) if jax.typeof(array).dtype in HALF else array


def _is_wide(value: Value, atom: Atom) -> bool:
    return value.origin is Origin.WEIGHTS and _is_half(atom)


def _is_half(atom: Atom) -> bool:
    return _dtype(atom) in HALF


def _is_float(array: Any) -> bool:
    """Real or complex."""
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _names_half(parameter: object) -> bool:
    return isinstance(parameter, np.dtype) and parameter in HALF


def _dtype(atom: Atom) -> Any:
    return getattr(atom.aval, "dtype", None)  # a token has none
