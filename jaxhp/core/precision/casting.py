"""`decorate` and `fp32_scope`: the dtype policy applied to any Flax NNX model."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, TypeVar
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxhp.base.errors import InputError
from jaxhp.core.precision.casts import Casts, cast
from jaxhp.core.precision.finite import is_concrete
from jaxhp.core.precision.policy import FLOAT32, IN_SCOPE, Rule, Selectors, node_rules
from jaxhp.core.precision.recognition import BUILT_DTYPE, ELEMENTWISE, takes_dtype
from jaxhp.core.precision.tree import Layer, Node, is_flax, own_parameters, walk
from jaxhp.core.precision.wrapping import Plan, wrap

M = TypeVar("M", bound=nnx.Module)

_in_scope = ContextVar("jaxhp.fp32_scope", default=False)


def decorate(
    model: M,
    level: str = "O2",
    dtype: DTypeLike = "float16",
    excluded_layers: Selectors = (),
    allow_half: Selectors = (),
) -> M:
    """Changes `model` in place to compute in `dtype`. Call it before making the optimizer's state.

    Norms stay in float32, and so does a module's own code if half precision would harm it.

    Args:
      model: any Flax NNX module, or a Linen one in `nnx.bridge.ToNNX` after `lazy_init`.
      level: `O1` keeps float32 parameters and casts them at use; `O2` holds them in `dtype`.
      dtype: `float16`, `bfloat16` or `float32`.
      excluded_layers: layers, types, type names or path patterns such as `blocks.0.*`, alone or in a list. Each
        covers its whole subtree, which stores and computes in float32.
      allow_half: the same, for norms and other layers that are float32 by default. These then use `dtype` too.

    Returns:
      `model` itself.

    Raises:
      InputError: `model` is no NNX module, the level or dtype is unknown, an entry of `excluded_layers` or
        `allow_half` has no effect, or a parameter is too large for float16.

    Example:
      >>> rngs = nnx.Rngs(0)
      >>> model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs))
      >>> model = jaxhp.decorate(model, "O2", "float16", excluded_layers="layers.1")
      >>> [layer.kernel.dtype for layer in model.layers]
      [dtype('float16'), dtype('float32')]
    """
    if not isinstance(model, nnx.Module):
        raise InputError(
            f"decorate got a {type(model).__name__}, but takes an instance of flax.nnx.Module. "
            "For a Linen module, pass nnx.bridge.ToNNX(module, rngs).lazy_init(inputs)."
        )
    nodes = list(walk(model))
    rules = node_rules(nodes, dtype, level, excluded_layers, allow_half)
    _refuse_overflow(nodes, rules)
    _apply(nodes, rules, jnp.dtype(dtype))
    return model


@contextmanager
def fp32_scope() -> Iterator[None]:
    """Keeps the layers and parameters that are built inside it in float32, whatever `decorate` is told later.

    It acts when they are built, not when they are called, and only on those that this thread builds.

    Returns:
      A context manager.

    Example:
      >>> rngs = nnx.Rngs(0)
      >>> with jaxhp.fp32_scope():
      ...     head = nnx.Linear(4, 2, rngs=rngs)
      >>> model = jaxhp.decorate(nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), head))
      >>> head.kernel.dtype
      dtype('float32')
    """
    token = _in_scope.set(True)
    try:
        with _constructors.watched():
            yield
    finally:
        _in_scope.reset(token)


class _Constructors:
    """Wraps Flax's metaclasses for as long as any thread is in a scope, since Flax has no hook for a new module."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._scopes = 0  # that are open, in all threads
        self._undo = ExitStack()

    @contextmanager
    def watched(self) -> Iterator[None]:
        with self._lock:
            if self._scopes == 0:
                for metaclass in type(nnx.Module), type(nnx.Param):
                    self._undo.enter_context(mock.patch.object(metaclass, "__call__", _marking(metaclass.__call__)))
            self._scopes += 1
        try:
            yield
        finally:
            with self._lock:
                self._scopes -= 1
                if self._scopes == 0:
                    self._undo.close()


_constructors = _Constructors()


def _marking(construct: Callable[..., Any]) -> Callable[..., Any]:
    def construct_and_mark(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        built = construct(cls, *args, **kwargs)
        if _in_scope.get() and isinstance(built, nnx.Module | nnx.Param):  # another thread may be outside any scope
            if isinstance(built, nnx.Param):
                built.set_metadata(IN_SCOPE, True)
            else:
                setattr(built, IN_SCOPE, True)
            nodes = list(walk(built))
            _apply(nodes, node_rules(nodes, FLOAT32, "O1", (), ()), FLOAT32)
        return built

    return construct_and_mark


def _apply(nodes: list[Node], rules: dict[int, Rule], dtype: np.dtype) -> None:
    for node in nodes:
        value = node.value
        if isinstance(value, nnx.Param) or (isinstance(value, nnx.Variable) and rules[id(value)].compute == FLOAT32):
            value.set_raw_value(cast(value.get_raw_value(), rules[id(value)].stored))
        if node.is_layer and isinstance(value, nnx.Module):
            casts = _casts(value, rules)
            _configure(value, casts)
            wrap(value, _plan(value, casts, rules, dtype))


def _casts(layer: Layer, rules: dict[int, Rule]) -> Casts:
    own = {path: rules[id(parameter)] for path, parameter in own_parameters(layer).items()}
    # A layer computes in the widest dtype of its own parameters, which a rule may have named one by one.
    widest = max(own.values(), key=lambda rule: rule.compute.itemsize, default=rules[id(layer)])
    below = [rules[id(node.value)] for node in walk(layer)]
    # A hand-written norm inside does not count: it takes half precision, and widens it if it has to.
    alike = all(rule.compute == widest.compute or rule.reason in ELEMENTWISE for rule in below)
    if widest.compute == FLOAT32:
        # A hand-written norm may return its input's dtype on purpose, so `probe` decides whether to widen that.
        inputs = None if widest.reason in ELEMENTWISE else FLOAT32
    else:  # rounding the input for this layer's sake would undo the float32 of a layer inside it
        inputs = widest.compute if own and alike else None
    return Casts(widest.compute, tuple(sorted(own.items())), inputs, all_float32=alike and inputs == FLOAT32)


def _configure(module: Any, casts: Casts) -> None:
    """Sets the attributes by which Flax's layers, and those written like them, choose their dtype."""
    if takes_dtype(module):
        setattr(module, BUILT_DTYPE, getattr(module, BUILT_DTYPE, module.dtype))
        module.dtype = casts.compute
    if isinstance(module, nnx.SimpleCell):  # it makes its first carry in this dtype
        module.param_dtype = casts.compute
    if isinstance(module, nnx.MultiHeadAttention) and module.attention_fn is nnx.dot_product_attention:
        module.attention_fn = _attention


def _plan(module: nnx.Module, casts: Casts, rules: dict[int, Rule], dtype: np.dtype) -> Plan:
    layers = [node for node in walk(module) if node.is_layer]
    if isinstance(module, nnx.bridge.ToNNX):
        linen = tuple((node.path, _casts(node.value, rules)) for node in layers if node.is_linen)
        return Plan(None, probed=not casts.all_float32, linen=linen)
    if is_flax(type(module)):
        return Plan(None, probed=len(layers) > 1 and not casts.all_float32)
    if rules[id(module)].reason in ELEMENTWISE:
        parameters = tuple((path, Rule(dtype, dtype)) for path, _ in casts.parameters)
        return Plan(casts, probed=not casts.all_float32, released=Casts(dtype, parameters, dtype, all_float32=False))
    return Plan(casts, probed=not casts.all_float32)


def _refuse_overflow(nodes: list[Node], rules: dict[int, Rule]) -> None:
    for node in nodes:
        if isinstance(node.value, nnx.Param) and rules[id(node.value)].stored == jnp.float16:
            before = node.value.get_raw_value()
            if is_concrete(before) and jnp.isinf(cast(before, np.dtype("float16"))).sum() > jnp.isinf(before).sum():
                raise InputError(f"{node.path} holds values too large for float16. Add it to excluded_layers.")


def _attention(query: jax.Array, *args: Any, module: nnx.Module | None = None, **kwargs: Any) -> jax.Array:
    """Flax's attention, without the fused kernel in float16 on CPU, where JAX 0.10's raises.

    Flax uses plain einsums when it has a module to sow the probabilities in, so it is given one that drops them.
    """
    dtype = kwargs.get("dtype") or query.dtype
    if module is None and dtype == jnp.float16 and jax.default_backend() == "cpu":
        module = SimpleNamespace(sow=lambda *_: None)  # type: ignore[assignment]
    return nnx.dot_product_attention(query, *args, module=module, **kwargs)  # type: ignore[misc]
