"""The dtype-policy tree: for each parameter of a Flax NNX model, its dtype and the rule that set it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxhp.base.errors import InputError, nearest
from jaxhp.core.precision.recognition import loose_vectors, recognize, takes_dtype
from jaxhp.core.precision.tree import Layer, Node, is_flax, own_parameters, walk

FLOAT32 = np.dtype("float32")
NORMS = (nnx.LayerNorm, nnx.RMSNorm, nnx.BatchNorm, nnx.GroupNorm, nnx.InstanceNorm)
# The attribute that marks what was built in an `fp32_scope`. Without the prefix, `ToNNX` would take it for a variable.
IN_SCOPE = "to_nnx__jaxhp_fp32"

Selector = nnx.Module | type | str  # a layer, its type, its type's name or a pattern of paths
Selectors = Selector | Collection[Selector] | None


@dataclass(frozen=True)
class Rule:
    """The dtypes of one parameter or layer, and why it has them."""

    stored: np.dtype  # the copy of the parameter that the forward pass holds
    compute: np.dtype  # what it is cast to at use
    reason: str = field(default="", compare=False)


def dtype_policy(
    model: nnx.Module,
    level: str = "O2",
    dtype: DTypeLike = "float16",
    excluded_layers: Selectors = (),
    allow_half: Selectors = (),
) -> dict[str, Rule]:
    """Shows what `decorate` would do with the same arguments, without changing the model.

    Args:
      model: any Flax NNX module.
      level: `O1` or `O2`, as for `decorate`.
      dtype: `float16`, `bfloat16` or `float32`.
      excluded_layers: the layers to keep in float32, as for `decorate`.
      allow_half: the norms to release from float32, as for `decorate`.

    Returns:
      A `Rule` for each `nnx.Param`, by dotted path: the dtype it is `stored` in, the one to `compute` in, and the
      `reason`. Anything else whose dtype would change has a rule too: a variable that is widened with its layer, or
      a module whose `dtype` no parameter accounts for.

    Raises:
      InputError: the level or dtype is unknown, or an entry of `excluded_layers` or `allow_half` has no effect.

    Example:
      >>> rngs = nnx.Rngs(0)
      >>> model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.LayerNorm(4, rngs=rngs))
      >>> policy = jaxhp.dtype_policy(model, "O1", "bfloat16")
      >>> policy["layers.0.kernel"]
      Rule(stored=dtype('float32'), compute=dtype(bfloat16), reason='O1')
      >>> policy["layers.1.scale"].reason
      'norm'
    """
    nodes = list(walk(model))
    rules = node_rules(nodes, dtype, level, excluded_layers, allow_half)
    return {node.path: rules[id(node.value)] for node in nodes if _is_shown(node.value, rules[id(node.value)])}


def _is_shown(value: Layer | nnx.Variable, rule: Rule) -> bool:
    if isinstance(value, nnx.Param):
        return True
    if isinstance(value, nnx.Variable):
        dtype = getattr(value.get_raw_value(), "dtype", FLOAT32)
        return rule.compute == FLOAT32 and dtype != FLOAT32 and jnp.issubdtype(dtype, jnp.floating)
    if not takes_dtype(value) or own_parameters(value):
        return False
    return not (is_flax(type(value)) and any(isinstance(below.value, nnx.Param) for below in walk(value)))


def layer_rule(model: nnx.Module, layer: nnx.Module, level: str, dtype: DTypeLike, keep_fp32: Selectors) -> Rule:
    """The rule for one of the model's layers itself, such as one that has no parameter."""
    return node_rules(list(walk(model)), dtype, level, keep_fp32, ())[id(layer)]


def covered_paths(model: nnx.Module, selectors: Selectors, setting: str) -> set[str]:
    """The path of every layer and variable that the selectors of that `setting` cover."""
    nodes = list(walk(model))
    checked = _selectors(selectors, nodes, setting)
    covered = {id(node.value) for node in nodes if any(_covers(selector, node) for selector in checked)}
    return {node.path for node in nodes if id(node.value) in covered}


def node_rules(
    nodes: list[Node], dtype: DTypeLike, level: str, keep_fp32: Selectors, allow_half: Selectors
) -> dict[int, Rule]:
    """The rule for each module and variable, by `id`. Where paths to a shared one disagree, float32 wins."""
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in ("float16", "bfloat16", "float32"):
        raise InputError(f"dtype is {name}, but must be float16, bfloat16 or float32.")
    compute = jnp.dtype(name)
    if level not in ("O1", "O2"):
        raise InputError(f"level is {level!r}, but must be 'O1' (cast at use) or 'O2' (hold half precision).")
    kept, released = _selectors(keep_fp32, nodes), _selectors(allow_half, nodes)
    recognized, vectors = recognize(nodes), loose_vectors(nodes)
    protections = [_protection(node) or recognized.get(id(node.value)) for node in nodes]
    protected = [node for node, protection in zip(nodes, protections, strict=True) if protection]
    for selector in released:
        if not any(_covers(selector, node) for node in protected):
            raise InputError(f"allow-half rule {_show(selector)} covers no norm, so it releases nothing. Leave it out.")
    for node in nodes:
        declared = _declared(node)
        for name in () if declared is True else declared:
            if not hasattr(node.value, name):
                raise InputError(f"{type(node.value).__name__}.fp32_params names {name!r}, which it does not have.")
    default = Rule(compute if level == "O2" else FLOAT32, compute, level)
    rules: dict[int, Rule] = {}
    for node, protection in zip(nodes, protections, strict=True):
        keeper = next((selector for selector in kept if _covers(selector, node)), None)
        releaser = next((selector for selector in released if _covers(selector, node)), None)
        if keeper is not None:
            rules[id(node.value)] = Rule(FLOAT32, FLOAT32, f"keep-fp32 {_show(keeper)}")
        elif any(getattr(above.value, IN_SCOPE, False) for above in node.lineage()):
            rules[id(node.value)] = Rule(FLOAT32, FLOAT32, "fp32_scope")
        elif protection and releaser is None:
            rules[id(node.value)] = Rule(FLOAT32, FLOAT32, protection)
        elif protection:
            rules.setdefault(id(node.value), Rule(default.stored, compute, f"allow-half {_show(releaser)}"))
        elif id(node.value) in vectors:  # if its module's call runs in float32, it finds them unrounded
            rules.setdefault(id(node.value), Rule(FLOAT32, compute, "a vector beside layers"))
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


def _declared(node: Node) -> Literal[True] | list[str]:
    """The attributes that a module lists in `fp32_params`, or True for all of them."""
    declared = getattr(node.value, "fp32_params", None) if isinstance(node.value, nnx.Module) else None
    return True if declared is True else _listed(declared or None)


def _covers(selector: Selector, node: Node) -> bool:
    return any(_names(selector, above) for above in node.lineage())


def _names(selector: Selector, node: Node) -> bool:
    if isinstance(selector, str):
        # With the dot, `blocks.0.*` names `blocks.0` itself too.
        return any(fnmatchcase(node.path + end, selector) for end in ("", ".")) or selector in _type_names(node)
    return isinstance(node.value, selector) if isinstance(selector, type) else node.value is selector


def _type_names(node: Node) -> list[str]:
    return [kind.__name__ for kind in type(node.value).__mro__ if issubclass(kind, nnx.Module)]


def _listed(items: object) -> list:
    if items is None:
        return []
    return list(items) if isinstance(items, list | tuple | set | frozenset) else [items]


def _selectors(given: Selectors, nodes: list[Node], kind: str = "precision") -> list[Selector]:
    selectors = _listed(given)
    for selector in selectors:
        if not isinstance(selector, Selector):
            raise InputError(f"a {kind} rule is {selector!r:.60}, but must be a layer, a type or a path pattern.")
        if not any(_names(selector, node) for node in nodes):
            known = {name for node in nodes for name in (node.path, *_type_names(node)[:1]) if name}
            raise InputError(
                f"{kind} rule {_show(selector)} matches no layer of the model. "
                f"The nearest paths and types are {nearest(_show(selector), known, 4)}."
            )
    return selectors


def _show(selector: Selector | None) -> str:
    if isinstance(selector, str):
        return selector
    return selector.__name__ if isinstance(selector, type) else f"this {type(selector).__name__}"
