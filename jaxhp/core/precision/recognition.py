"""Recognizes the layers that need float32 but do not declare it: hand-written norms, and those built with it."""

import inspect
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxhp.core.precision.tree import Node, is_flax, own_parameters

BUILT_DTYPE = "jaxhp_built_dtype"  # the attribute that keeps a module's `dtype` from before `decorate` set it
NORM, NO_MATRIX, BUILT_FLOAT32 = "named like a norm", "no matrix", "built with dtype=float32"
ELEMENTWISE = (NORM, NO_MATRIX)


def recognize(nodes: list[Node]) -> dict[int, str]:
    """Why each such layer and its own parameters are float32, by `id`."""
    layers = [node for node in nodes if node.is_layer]
    own = {id(node.value): own_parameters(node.value) for node in layers}
    containers = {
        id(above.value) for node in layers if node.parent and own[id(node.value)] for above in node.parent.lineage()
    }
    reasons = {id(node.value): BUILT_FLOAT32 for node in _built_in_float32(layers)}
    for node in layers:
        if id(node.value) not in containers and (reason := _elementwise(node, own[id(node.value)])):
            reasons[id(node.value)] = reason
    return reasons | {id(parameter): reason for key, reason in reasons.items() for parameter in own[key].values()}


def loose_vectors(nodes: list[Node]) -> set[int]:
    """The parameters of hand-written layers that have no matrix of their own, by `id`. Such as a mean to subtract."""
    own = [(node, own_parameters(node.value)) for node in nodes if node.is_layer]
    return {id(vector) for node, vectors in own if _elementwise(node, vectors) for vector in vectors.values()}


def has_dtype(module: object) -> bool:
    """Whether `module` has a floating `dtype` to set. Flax's layers, and those written like them, cast to it."""
    if isinstance(module, nnx.bridge.ToNNX) or isinstance(getattr(type(module), "dtype", None), property):
        return False
    dtype = getattr(module, "dtype", bool)
    return dtype is None or (isinstance(dtype, np.dtype | type | str) and jnp.issubdtype(dtype, jnp.floating))


def takes_dtype(module: Any) -> bool:
    """Whether `decorate` sets the module's `dtype`."""
    if not has_dtype(module):
        return False
    if own_parameters(module) or any(base.__module__.startswith("flax.nnx.nn.") for base in type(module).__mro__):
        return True
    # With no parameter to multiply by, float32 serves the module's own arithmetic, such as a table of angles.
    return module.dtype is not None and not is_float32(module.dtype)


def is_float32(dtype: object) -> bool:
    return isinstance(dtype, np.dtype | type | str) and dtype in (jnp.float32, np.float32, "float32")


def defaults_to_float32(module: object) -> bool:
    """Whether `module` has float32 as its `dtype` when it is built with none."""
    argument = inspect.signature(type(module).__init__).parameters.get("dtype")
    return argument is not None and is_float32(argument.default)


def _elementwise(node: Node, parameters: dict[str, nnx.Param]) -> str | None:
    """Why a hand-written or Linen layer gains nothing from half precision, if its parameters are in no product."""
    if not parameters or (is_flax(type(node.value)) and not node.is_linen):
        return None
    shapes = {_shape(parameter) for parameter in parameters.values()}
    name = node.path.rpartition(".")[2] if node.is_linen else type(node.value).__name__
    # Stacked for a scan, a norm's vectors look like matrices, and only the names tell.
    if len(shapes) == 1 and ("norm" in name.lower() or parameters.keys() <= {"scale", "gain", "gamma", "beta", "bias"}):
        return NORM
    return None if any(map(_is_matrix, shapes)) else NO_MATRIX


def _built_in_float32(layers: list[Node]) -> list[Node]:
    """The layers whose `dtype=float32` is a choice, and not a default that their class or their model hands down."""

    def says_float32(node: Node) -> bool:
        return is_float32(getattr(node.value, BUILT_DTYPE, node.value.dtype))

    # An `Embed` that is given no dtype takes its table's.
    typed = [node for node in layers if has_dtype(node.value) and not isinstance(node.value, nnx.Embed)]
    products = [node for node in typed if any(_is_matrix(_shape(p)) for p in own_parameters(node.value).values())]
    mixed = {id(above.value) for node in products if not says_float32(node) for above in node.lineage()}

    def hands_down(node: Node) -> bool:
        whole_model = node.parent is None and len(products) > 1
        return id(node.value) not in mixed and (whole_model or defaults_to_float32(node.value))

    return [node for node in typed if says_float32(node) and not any(map(hands_down, node.lineage()))]


def _shape(parameter: nnx.Param) -> tuple[int, ...]:
    return getattr(parameter.get_raw_value(), "shape", ())


def _is_matrix(shape: tuple[int, ...]) -> bool:
    """Whether a parameter of this shape is a matrix. `[1, 1, width]` is a vector, shaped for broadcasting."""
    return len(shape) == 2 or sum(length > 1 for length in shape) > 1
