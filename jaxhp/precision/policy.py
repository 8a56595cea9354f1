"""The dtype-policy tree: for each parameter of a Flax NNX model, its dtype and the rule that set it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxhp.errors import InputError, nearest

FLOAT32 = np.dtype("float32")
NORMS = (nnx.LayerNorm, nnx.RMSNorm, nnx.BatchNorm, nnx.GroupNorm, nnx.InstanceNorm)
IN_SCOPE = "jaxhp_fp32"  # the attribute that marks what was built in an `fp32_scope`

Selector = nnx.Module | type | str


@dataclass(frozen=True)
class Rule:
    stored: np.dtype  # the copy of the parameter that the forward pass holds
    compute: np.dtype  # what it is cast to at use
    reason: str = field(default="", compare=False)


@dataclass(frozen=True)
class Node:
    """A module or a variable, at one of the paths that reach it."""

    path: str
    value: Any
    parent: "Node | None"

    def lineage(self) -> Iterator["Node"]:
        yield self
        if self.parent:
            yield from self.parent.lineage()


def walk(value: Any, path: str = "", parent: Node | None = None) -> Iterator[Node]:
    """Every module and variable under `value`. A shared one comes once for each path, so any may name it."""
    if parent and any(node.value is value for node in parent.lineage()):
        return
    if isinstance(value, nnx.Module | nnx.Variable):
        parent = Node(path, value, parent)
        yield parent
    children: Any = ()
    if isinstance(value, list | tuple | nnx.List):
        children = enumerate(value)
    elif isinstance(value, dict | nnx.Dict):
        children = value.items()
    elif isinstance(value, nnx.Module):
        children = vars(value).items()
    for name, child in children:
        yield from walk(child, f"{path}.{name}" if path else str(name), parent)


def dtype_policy(
    model: nnx.Module, level: str = "O2", dtype: DTypeLike = "float16", excluded_layers: Any = (), allow_half: Any = ()
) -> dict[str, Rule]:
    """The rule for each `nnx.Param`, by dotted path: what `decorate` would do with the same arguments."""
    nodes = list(walk(model))
    rules = node_rules(nodes, dtype, level, excluded_layers, allow_half)
    return {node.path: rules[id(node.value)] for node in nodes if isinstance(node.value, nnx.Param)}


def layer_rule(model: nnx.Module, layer: nnx.Module, level: str, dtype: DTypeLike, keep_fp32: Any) -> Rule:
    """The rule for one of the model's layers itself, such as one that has no parameter."""
    return node_rules(list(walk(model)), dtype, level, keep_fp32, ())[id(layer)]


def node_rules(nodes: list[Node], dtype: DTypeLike, level: str, keep_fp32: Any, allow_half: Any) -> dict[int, Rule]:
    """The rule for each module and variable, by `id`. Where paths to a shared one disagree, float32 wins."""
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in ("float16", "bfloat16", "float32"):
        raise InputError(f"dtype is {name}, but must be float16, bfloat16 or float32.")
    compute = jnp.dtype(name)
    if level not in ("O1", "O2"):
        raise InputError(f"level is {level!r}, but must be 'O1' (cast at use) or 'O2' (hold half precision).")
    kept, released = _selectors(keep_fp32, nodes), _selectors(allow_half, nodes)
    for selector in released:
        if not any(_protection(node) and _covers(selector, node) for node in nodes):
            raise InputError(f"allow-half rule {_show(selector)} covers no norm, so it releases nothing. Leave it out.")
    for node in nodes:
        declared = _declared(node)
        for name in () if declared is True else declared:
            if not hasattr(node.value, name):
                raise InputError(f"{type(node.value).__name__}.fp32_params names {name!r}, which it does not have.")
    default = Rule(compute if level == "O2" else FLOAT32, compute, level)
    rules: dict[int, Rule] = {}
    for node in nodes:
        keeper = next((selector for selector in kept if _covers(selector, node)), None)
        releaser = next((selector for selector in released if _covers(selector, node)), None)
        protection = _protection(node)
        if keeper is not None:
            rules[id(node.value)] = Rule(FLOAT32, FLOAT32, f"keep-fp32 {_show(keeper)}")
        elif any(getattr(above.value, IN_SCOPE, False) for above in node.lineage()):
            rules[id(node.value)] = Rule(FLOAT32, FLOAT32, "fp32_scope")
        elif protection and releaser is None:
            rules[id(node.value)] = Rule(FLOAT32, FLOAT32, protection)
        elif protection:
            rules.setdefault(id(node.value), Rule(default.stored, compute, f"allow-half {_show(releaser)}"))
        else:
            rules.setdefault(id(node.value), default)
    return rules


def _protection(node: Node) -> str | None:
    """Why `node` is float32 without being asked: it is a norm, or its module lists it in `fp32_params`."""
    name = None
    for above in node.lineage():
        declared = _declared(above)
        if isinstance(above.value, NORMS):
            return "norm"
        if declared is True or name in declared:
            return f"declared by {type(above.value).__name__}"
        name = above.path.rpartition(".")[2]
    return None


def _declared(node: Node) -> Any:
    declared = getattr(node.value, "fp32_params", None) if isinstance(node.value, nnx.Module) else None
    return declared is True or _listed(declared or None)


def _covers(selector: Selector, node: Node) -> bool:
    return any(_names(selector, above) for above in node.lineage())


def _names(selector: Selector, node: Node) -> bool:
    if isinstance(selector, str):
        # With the dot, `blocks.0.*` names `blocks.0` itself too.
        return any(fnmatchcase(node.path + end, selector) for end in ("", ".")) or selector in _type_names(node)
    return isinstance(node.value, selector) if isinstance(selector, type) else node.value is selector


def _type_names(node: Node) -> list[str]:
    return [kind.__name__ for kind in type(node.value).__mro__ if issubclass(kind, nnx.Module)]


def _listed(items: Any) -> list:
    return list(items) if isinstance(items, list | tuple | set | frozenset) else [] if items is None else [items]


def _selectors(given: Any, nodes: list[Node]) -> list[Selector]:
    selectors = _listed(given)
    for selector in selectors:
        if not isinstance(selector, Selector):
            raise InputError(f"a precision rule is {selector!r:.60}, but must be a layer, a type or a path pattern.")
        if not any(_names(selector, node) for node in nodes):
            known = {name for node in nodes for name in (node.path, *_type_names(node)[:1]) if name}
            raise InputError(
                f"precision rule {_show(selector)} matches no layer of the model. "
                f"The nearest paths and types are {nearest(_show(selector), known, 4)}."
            )
    return selectors


def _show(selector: Any) -> str:
    if isinstance(selector, str):
        return selector
    return selector.__name__ if isinstance(selector, type) else f"this {type(selector).__name__}"
