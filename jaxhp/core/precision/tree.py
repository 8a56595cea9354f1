"""A Flax model as a tree of layers and variables with dotted paths."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from flax import nnx

Key: TypeAlias = str | int  # an attribute's name, a dict's key or a list's index
Layer: TypeAlias = nnx.Module | dict  # the dict holds a Linen module's variables
Container: TypeAlias = Any  # a list or a dict, Python's or NNX's


@dataclass(frozen=True)
class Node:
    """A layer or a variable, at one of the paths that reach it.

    A layer is an NNX module or, under `nnx.bridge.ToNNX`, the dict that holds a Linen module's variables.
    """

    path: str
    value: Any  # a `Layer`, an `nnx.Variable`, or NNX's list or dict
    parent: "Node | None"

    def lineage(self) -> Iterator["Node"]:
        """Yields this node, its parent, and so on up to the model."""
        yield self
        if self.parent:
            yield from self.parent.lineage()

    @property
    def is_linen(self) -> bool:
        return isinstance(self.value, nnx.bridge.ToNNX | dict)

    @property
    def is_layer(self) -> bool:
        return not isinstance(self.value, nnx.Variable | nnx.List | nnx.Dict)


def walk(value: object, path: str = "", parent: Node | None = None) -> Iterator[Node]:
    """Every module and variable under `value`. A shared one comes once for each path, so any may name it."""
    if parent and any(node.value is value for node in parent.lineage()):
        return
    if isinstance(value, nnx.Module | nnx.Variable) or (isinstance(value, dict) and (not parent or parent.is_linen)):
        parent = Node(path, value, parent)
        yield parent
    for name, child in _children(value):
        yield from walk(child, f"{path}.{name}" if path else str(name), parent)


def _children(value: object) -> list[tuple[Key, object]]:
    if isinstance(value, list | tuple | nnx.List):
        return list(enumerate(value))
    if isinstance(value, dict | nnx.Dict):
        return list(value.items())
    return list(vars(value).items()) if isinstance(value, nnx.Module) else []


def own_parameters(layer: Layer) -> dict[str, nnx.Param]:
    """The parameters that belong to `layer` and to no layer inside it, by their path from it."""
    return {path: container[key] for path, container, key in parameter_slots(layer)}


def parameter_slots(layer: Layer) -> Iterator[tuple[str, Container, Key]]:
    """The path of each of the layer's own parameters, and the list or dict and the key under which it is held."""
    is_linen = isinstance(layer, nnx.bridge.ToNNX | dict)

    def slots(holder: Layer | Container, prefix: str) -> Iterator[tuple[str, Container, Key]]:
        container = vars(holder) if isinstance(holder, nnx.Module) else holder
        for key, value in _children(container):
            if isinstance(value, nnx.Param):
                yield f"{prefix}{key}", container, key
            elif isinstance(value, nnx.List | nnx.Dict | list | dict) and not is_linen:
                yield from slots(value, f"{prefix}{key}.")

    return slots(layer, "")


def is_flax(kind: type) -> bool:
    """Whether Flax itself defines this class."""
    return kind.__module__.startswith("flax.")
