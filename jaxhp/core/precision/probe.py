"""Finds out whether a module's own code can take half-precision values, by tracing it on a copy."""

import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import jax
import numpy as np
from flax import nnx
from flax.typing import PathParts
from jax.extend.core import Jaxpr

from jaxhp.core.precision.casts import cast, is_nnx
from jaxhp.core.precision.hazards import HALF, ROUNDED_ARGUMENT, count_half_products, find_hazard
from jaxhp.core.precision.pytrees import Args, Kwargs, PyTree

T = TypeVar("T")

logger = logging.getLogger("jaxhp.precision")


class Method(Protocol):
    """One of a module's methods. Its `str` is its name in messages."""

    def __call__(self, module: nnx.Module, args: Args, kwargs: Kwargs, wide: bool) -> Any:
        """Calls the method, whose code sees only float32 if `wide`."""


@dataclass(frozen=True)
class Verdict:
    """How to make one call, so that the code around it sees the dtypes that it expects."""

    wide: bool = False  # run the module's own code in float32
    results: tuple[np.dtype | None, ...] = ()  # for each leaf of the result, a half dtype to return it to
    variables: tuple[
        tuple[PathParts, np.dtype], ...
    ] = ()  # the path and dtype of each variable that the call would retype

    def restore_variables(self, module: nnx.Module) -> None:
        """Gives the module's variables their dtypes back, so that a loop can carry them."""
        if self.variables:
            variables = dict(_variables(module))
            for path, dtype in self.variables:
                variables[path].set_raw_value(cast(variables[path].get_raw_value(), dtype))

    def restore_result(self, result: PyTree) -> PyTree:
        """`result` in the dtypes that it would have had in half precision."""
        leaves, structure = jax.tree.flatten(result, is_leaf=is_nnx)
        if len(leaves) != len(self.results) or all(dtype is None for dtype in self.results):
            return result
        pairs = zip(leaves, self.results, strict=True)
        return jax.tree.unflatten(structure, [leaf if dtype is None else cast(leaf, dtype) for leaf, dtype in pairs])


def probe(method: Method, module: nnx.Module, args: Args, kwargs: Kwargs) -> Verdict | None:
    """The verdict on this call, or None if it cannot be traced. Anything but plain half precision is logged."""
    if mutable := [leaf for leaf in jax.tree.leaves((args, kwargs), is_leaf=is_nnx) if _may_change(leaf)]:
        _warn_unchecked(method, f"it takes a mutable {type(mutable[0]).__name__}")
        return None
    try:
        call = _Call.of(method, module, args, kwargs)
    except (TypeError, ValueError) as error:  # it holds something that is no array where JAX expects one
        _warn_unchecked(method, _summary(error))
        return None
    return _judge(call)


def half_results(method: Method, module: nnx.Module, args: Args, kwargs: Kwargs) -> tuple:
    """The `Verdict.results` of this call in half precision. The call must be one that `probe` could trace."""
    return _half_results(_Call.of(method, module, args, kwargs))


@dataclass(frozen=True)
class _Call:
    """A call without its values."""

    method: Method
    graph: nnx.GraphDef = field(hash=False)  # it may hold a config, which can be compared but not hashed
    structure: jax.tree_util.PyTreeDef
    types: tuple
    promotion: str

    @classmethod
    def of(cls, method: Method, module: nnx.Module, args: Args, kwargs: Kwargs) -> "_Call":
        graph, state = nnx.split((module, args, kwargs))
        leaves, structure = jax.tree.flatten(state)
        return cls(method, graph, structure, tuple(map(jax.typeof, leaves)), jax.numpy_dtype_promotion.value)

    def trace(self, wide: bool) -> tuple[Jaxpr, Verdict]:
        """The call's jaxpr, with the dtypes of its half-precision results and of the variables that it retypes."""
        seen: list[Verdict] = []

        def on_copy(*leaves: jax.Array) -> None:
            module, args, kwargs = nnx.merge(self.graph, jax.tree.unflatten(self.structure, leaves))
            _unshare(module)
            before = _variable_dtypes(module)
            result = self.method(module, args, kwargs, wide)
            after = _variable_dtypes(module)
            retyped = [(path, dtype) for path, dtype in before.items() if after.get(path, dtype) != dtype]
            results = map(_half_dtype, jax.tree.leaves(result, is_leaf=is_nnx))
            seen.append(Verdict(wide, tuple(results), tuple(retyped)))

        with jax.numpy_dtype_promotion(self.promotion), np.errstate(over="ignore"):
            return jax.make_jaxpr(on_copy)(*self.types).jaxpr, seen[0]


def _remembered(function: Callable[[_Call], T]) -> Callable[[_Call], T]:
    cached = functools.lru_cache(maxsize=1024)(function)

    def look_up(call: _Call) -> T:
        try:
            return cached(call)
        except (TypeError, ValueError):  # an attribute that cannot be compared, such as a config that holds an array
            return function(call)

    return look_up


@_remembered
def _half_results(call: _Call) -> tuple:
    try:
        return call.trace(wide=False)[1].results
    except Exception:  # it runs only in float32
        return ()


@_remembered
def _judge(call: _Call) -> Verdict | None:
    try:
        half_jaxpr, half = call.trace(wide=False)
    except Exception as error:  # such as a carry or a cache of another dtype
        return _after_failure(call, error)
    hazard = find_hazard(half_jaxpr)
    if hazard is None:
        return Verdict(variables=half.variables)
    advice = "Cast that operand to float32 in the module's code, and the result back."
    if hazard == ROUNDED_ARGUMENT:
        advice = "Prepare that argument before the call, and pass what the products take."
    try:
        wide_jaxpr, wide = call.trace(wide=True)
    except Exception:
        _log(logging.WARNING, f"{call.method} computes {hazard} in half precision, which is not safe. {advice}")
        return Verdict(variables=half.variables)
    message = f"{call.method} runs in float32, because it would compute {hazard} in half precision."
    if count_half_products(wide_jaxpr) < count_half_products(half_jaxpr):
        _log(logging.WARNING, f"{message} That slows its matrix products. {advice}")
    else:
        _log(logging.INFO, message)
    return Verdict(True, half.results, wide.variables)


def _after_failure(call: _Call, error: Exception) -> Verdict | None:
    try:
        _, wide = call.trace(wide=True)
    except Exception:  # precision is not the cause. A true mistake comes up again in the real call
        _warn_unchecked(call.method, _summary(error))
        return None
    _log(logging.INFO, f"{call.method} runs in float32, because it fails in half precision ({_summary(error)}).")
    return Verdict(True, variables=wide.variables)


def _warn_unchecked(method: Method, why: str) -> None:
    advice = "If it holds a hand-written norm, put it in excluded_layers."
    _log(logging.WARNING, f"{method} cannot be checked for unsafe half precision ({why}). {advice}")


@functools.cache
def _log(level: int, message: str) -> None:
    """Logs each message once, however many layers and shapes it is true of."""
    logger.log(level, message)


def _summary(error: Exception) -> str:
    first_line = str(error).partition("\n")[0].partition(" (http")[0]
    return f"{type(error).__name__}: {first_line:.120}"


def _may_change(argument: object) -> bool:
    """Whether `argument` is a mutable object that `nnx.split` does not copy. A trace would leave its tracers there."""
    if is_nnx(argument) or isinstance(argument, jax.Array | np.ndarray) or callable(argument):
        return False
    return type(argument).__hash__ in (None, object.__hash__)


def _unshare(copy: nnx.Module) -> None:
    """Copies the plain lists, dicts and sets that `nnx.merge` leaves shared with the original."""
    for _, module in list(nnx.iter_graph(copy)):
        if isinstance(module, nnx.Module):
            attributes = vars(module)
            attributes |= {name: value.copy() for name, value in attributes.items() if type(value) in (list, dict, set)}


def _variables(module: nnx.Module) -> Iterator[tuple[PathParts, nnx.Variable]]:
    return ((path, value) for path, value in nnx.iter_graph(module) if isinstance(value, nnx.Variable))


def _variable_dtypes(module: nnx.Module) -> dict[PathParts, np.dtype]:
    """The dtypes of the floating variables, by path."""
    values = {path: variable.get_raw_value() for path, variable in _variables(module)}
    arrays = {path: value for path, value in values.items() if isinstance(value, jax.Array)}
    return {path: array.dtype for path, array in arrays.items() if jax.dtypes.issubdtype(array.dtype, np.floating)}


def _half_dtype(leaf: object) -> np.dtype | None:
    """The dtype of a half-precision array, or else None. A scalar, such as a loss, is better left in float32."""
    return leaf.dtype if isinstance(leaf, jax.Array) and leaf.ndim > 0 and leaf.dtype in HALF else None
