"""The dtype policy inside `nnx.bridge.ToNNX`. Linen builds its layers as it runs, so they are intercepted then."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from flax import linen
from flax.linen.module import InterceptorContext

from jaxhp.base.errors import InputError
from jaxhp.core.precision.casts import Casts, cast
from jaxhp.core.precision.policy import FLOAT32
from jaxhp.core.precision.pytrees import Args, Kwargs, PyTree
from jaxhp.core.precision.recognition import defaults_to_float32, has_dtype, is_float32
from jaxhp.core.precision.tree import is_flax

NORMS = (linen.LayerNorm, linen.RMSNorm, linen.BatchNorm, linen.GroupNorm, linen.InstanceNorm)


def intercepting(layers: dict[str, Casts], wide: bool) -> AbstractContextManager:
    """A context in which Linen modules compute by their `Casts`, given by dotted path for those that have variables.

    If `wide`, Flax's layers still multiply in half precision, but all other code sees only float32.
    """

    def intercept(method: Callable[..., Any], args: Args, kwargs: Kwargs, context: InterceptorContext) -> Any:
        module = context.module
        if module.scope is None:
            return method(*args, **kwargs)
        path = ".".join(module.path)
        casts = next(layers[above] for above in _paths_above(module.path) if above in layers)
        own = path in layers and bool(casts.parameters)
        if module.is_initializing():
            result = method(*args, **kwargs)
            if module.variables.get("params") and not any(c.parameters or c.all_float32 for c in layers.values()):
                raise InputError("a Linen module was decorated before it had parameters. Call lazy_init first.")
            return result
        flax_layer = all(map(is_flax, _module_classes(module)))
        if _chose_float32(module):
            if own and any(rule.stored != FLOAT32 for _, rule in casts.parameters):
                warnings.warn(
                    f"Linen layer {path} computes in float32, but decorate could not see that and rounded its weights. "
                    f"Add '*{path}' to excluded_layers.",
                    stacklevel=1,
                )
        elif flax_layer and has_dtype(module):
            bare_norm = isinstance(module, NORMS) and path not in layers
            object.__setattr__(module, "dtype", FLOAT32 if bare_norm else casts.compute)
        elif own and not flax_layer:
            _cast_parameters(module, casts, wide)
            if context.method_name == "__call__":
                return casts.call(method, args, kwargs, wide)
        result = method(*args, **kwargs)
        return cast(result, FLOAT32) if wide else result

    return linen.intercept_methods(intercept)


def _paths_above(names: tuple[str, ...]) -> Iterator[str]:
    return (".".join(names[:length]) for length in range(len(names), -1, -1))


def _module_classes(module: linen.Module) -> list[type]:
    """The module's class and bases. They tell who wrote it, since `linen.scan` and its like make subclasses."""
    return [kind for kind in type(module).__mro__ if issubclass(kind, linen.Module)]


def _chose_float32(module: linen.Module) -> bool:
    """Whether its `dtype=float32` is a choice, and not a default that its class, a parent or a config hands down."""
    if not is_float32(getattr(module, "dtype", None)):
        return False
    above: object = module
    while isinstance(above, linen.Module):
        whole_model = above is not module and not above.path
        if is_float32(getattr(above, "dtype", None)) and (whole_model or defaults_to_float32(above)):
            return False
        if whole_model and is_float32(getattr(getattr(above, "config", None), "dtype", None)):
            return False
        above = above.parent
    return True


def _cast_parameters(module: linen.Module, casts: Casts, wide: bool) -> None:
    """Makes a hand-written module's `param` return cast values. The module is a copy that lasts for one `apply`."""

    def param(name: str, *args: Any, **kwargs: Any) -> PyTree:
        return casts.parameter(name, type(module).param(module, name, *args, **kwargs), wide)

    object.__setattr__(module, "param", param)
    if has_dtype(module):
        object.__setattr__(module, "dtype", FLOAT32 if wide else casts.compute)
