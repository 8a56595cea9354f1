"""Wraps a module's methods so that each call follows the dtype policy."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxhp.base.private import is_pytree_class
from jaxhp.core.precision.casts import Casts, cast, is_nnx
from jaxhp.core.precision.linen import intercepting
from jaxhp.core.precision.policy import FLOAT32
from jaxhp.core.precision.probe import Verdict, half_results, probe
from jaxhp.core.precision.pytrees import Args, Kwargs, PyTree
from jaxhp.core.precision.recognition import has_dtype
from jaxhp.core.precision.tree import Container, Key, is_flax, parameter_slots

# Whether the calling module's code sees only float32. Unlike a `ContextVar`, it is part of `jit`'s cache keys.
_caller_is_wide = jax.make_user_context(None)


@dataclass(frozen=True)
class Plan:
    """How one module is called."""

    casts: Casts | None  # None for Flax's own layers, which cast by themselves
    probed: bool  # it has code that half-precision values may reach, and harm
    linen: tuple[tuple[str, Casts], ...] = ()  # for `ToNNX`: the Linen layers inside, by their path from it
    released: Casts | None = None  # for a hand-written norm: its casts if `allow_half` released it


def wrap(module: nnx.Module, plan: Plan) -> None:
    """Gives `module` a subclass of its class that follows `plan`, in place of any that it was given before."""
    kind = type(module)
    module.__class__ = _subclass(vars(kind).get("jaxhp_wraps", kind), plan)


@dataclass(frozen=True)
class _Method:
    """A method of the unwrapped class, with the casts around it."""

    kind: type
    name: str
    plan: Plan

    def __str__(self) -> str:
        return f"{self.kind.__name__}.{self.name}"

    def __call__(self, module: nnx.Module, args: Args, kwargs: Kwargs, wide: bool) -> Any:
        function = functools.partial(getattr(self.kind, self.name), module)
        casts = self.plan.casts
        with _caller_is_wide(wide), ExitStack() as undo:
            if self.plan.linen and self.name == "__call__":
                undo.enter_context(intercepting(dict(self.plan.linen), wide))
            if casts is None or not (wide or self.name == "__call__"):
                return function(*args, **kwargs)
            for path, container, key in list(parameter_slots(module)):
                stored = container[key].get_raw_value()
                if (value := casts.parameter(path, stored, wide)) is not stored:
                    undo.enter_context(_standing_in(container, key, value))
            if wide and casts.parameters and has_dtype(module):
                undo.callback(object.__setattr__, module, "dtype", getattr(module, "dtype", None))
                object.__setattr__(module, "dtype", FLOAT32)
            return casts.call(function, args, kwargs, wide)

    def wrapper(self) -> Callable[..., Any]:
        @functools.wraps(getattr(self.kind, self.name))
        def call(module: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self.name != "__call__" and not _has_arrays((args, kwargs)):
                return getattr(self.kind, self.name)(module, *args, **kwargs)
            verdict = self._verdict(module, args, kwargs)
            result = self(module, args, kwargs, verdict.wide)
            verdict.restore_variables(module)
            return cast(result, FLOAT32) if _caller_is_wide.value else verdict.restore_result(result)

        return call

    def _verdict(self, module: nnx.Module, args: Args, kwargs: Kwargs) -> Verdict:
        if not self.plan.probed:
            return Verdict()
        verdict = probe(self, module, args, kwargs)
        if self.plan.released is None:
            return verdict or Verdict()
        if verdict is None:
            return Verdict(wide=True)
        # A norm's float32 parameters would promote its result, and with it every product that follows.
        in_half = _Released(self.kind, self.name, Plan(self.plan.released, probed=False))
        return replace(verdict, results=half_results(in_half, module, args, kwargs))


class _Released(_Method):
    """A norm's method as `allow_half` would leave it. It changes the module, so it is only for the probe's copy."""

    def __call__(self, module: Any, args: Args, kwargs: Kwargs, wide: bool) -> Any:
        if self.plan.casts and has_dtype(module):
            module.dtype = self.plan.casts.compute
        return super().__call__(module, args, kwargs, wide)


@functools.cache
def _subclass(kind: type, plan: Plan) -> type:
    def reduce(self: nnx.Module, protocol: int) -> tuple:
        """Tells pickle how to rebuild this subclass. By its name, pickle would find the class that it wraps."""
        return _blank, (kind, plan), self.__getstate__()

    body: dict[str, object] = {name: _Method(kind, name, plan).wrapper() for name in _method_names(kind)}
    body |= {"jaxhp_wraps": kind, "__reduce_ex__": reduce, "__module__": kind.__module__}
    return type(kind)(kind.__name__, (kind,), body, pytree=is_pytree_class(kind))  # a subclass does not inherit that


def _blank(kind: type, plan: Plan) -> nnx.Module:
    return object.__new__(_subclass(kind, plan))


def _method_names(kind: type) -> set[str]:
    """`__call__`, `Embed.attend`, and the public methods that the user wrote."""
    names = {name for base in kind.__mro__ if not is_flax(base) for name in vars(base) if not name.startswith("_")}
    names = {name for name in names | {"attend"} if inspect.isfunction(inspect.getattr_static(kind, name, None))}
    return names | {"__call__"} if any("__call__" in vars(base) for base in kind.__mro__) else names


def _has_arrays(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(tree, is_leaf=is_nnx))


@contextmanager
def _standing_in(container: Container, key: Key, value: PyTree) -> Iterator[None]:
    """Puts a copy with this value in a parameter's place, and hands on what is written to it."""
    parameter = container[key]
    container[key] = copy = parameter.replace(value)
    try:
        yield
    finally:
        container[key] = parameter
    if copy.get_raw_value() is not value:
        parameter.set_raw_value(cast(copy.get_raw_value(), parameter.dtype))
