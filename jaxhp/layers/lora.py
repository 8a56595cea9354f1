"""LoRA (Hu et al., 2021): which of a model's layers get adapters."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from flax import nnx
from jax import Array

from jaxhp.base.config.settings import LoraSettings
from jaxhp.base.errors import InputError
from jaxhp.base.names import split_name
from jaxhp.core.precision.tree import Node, walk
from jaxhp.layers.dense import Dense, factors
from jaxhp.layers.vocabulary import TokenEmbedding


def add_adapters(
    model: nnx.Module, lora: LoraSettings, other_names: Callable[[str], Iterable[str]], kept: Collection[str] | None
) -> None:
    """Adds them to `model` itself, if `lora` has a rank. A run that goes on has those that are among `kept`."""
    if not lora.rank:
        return
    nodes = list(walk(model))
    matrices = list(_matrices(nodes))
    if kept is None:
        chosen = _chosen(matrices, lora.targets, other_names)
    else:
        chosen = [node for node in matrices if f"{node.path}.lora_a".lstrip(".") in kept]
    for node in chosen:
        if not isinstance(node.value, nnx.Module):
            raise InputError(
                f"LoRA cannot adapt {node.path}, which is no kernel of a dense layer. Name the layers to adapt with "
                f"lora.targets, out of {_listed(matrices)}."
            )
        if getattr(node.value, "lora_scale", None):
            raise InputError(
                f"{node.path} has an adapter already. Start from its run with init, or load that, which merges it."
            )
    for layer in {id(node.value): node.value for node in chosen}.values():
        if not isinstance(layer, Dense):
            layer.__class__ = _adapted(layer.__class__)
        layer.add_adapter(lora.rank, lora.scale)

    tables = {id(node.value): node.value for node in nodes if isinstance(node.value, TokenEmbedding)}
    if lora.tokens and not tables:
        raise InputError("lora.tokens is given, but the model has no jaxhp.layers.TokenEmbedding. Leave it out.")
    for table in tables.values() if lora.tokens else ():
        table.add_adapter(lora.tokens)


def _matrices(nodes: list[Node]) -> Iterator[Node]:
    """Each dense layer that can have an adapter, and each other matrix but for tables and routers."""
    for node in nodes:
        if not isinstance(node.value, nnx.Param) or not node.parent:
            continue
        layer, name = node.parent.value, node.path.rpartition(".")[2]
        if name in ("bias", "scale", "embedding") or node.value.get_raw_value().ndim < 2:
            continue
        if node.value.get_metadata().get("matrix") is False:
            continue
        if isinstance(layer, Dense):
            yield from [node.parent] if layer.takes_adapter else []
        else:
            yield node.parent if name == "kernel" and _sides(layer) else node


def _chosen(matrices: list[Node], targets: list[str], other_names: Callable[[str], Iterable[str]]) -> list[Node]:
    if not targets:
        if not matrices:
            raise InputError("lora.rank is given, but the model has no dense layer to adapt.")
        return [node for node in matrices if split_name(node.path)[0] is not None] or matrices
    names, chosen = [_names(node, other_names) for node in matrices], []
    for target in targets:
        found = [node for node, its in zip(matrices, names, strict=True) if any(fnmatchcase(n, target) for n in its)]
        if not found:
            raise InputError(
                f"lora.targets has {target}, but every block gets the same adapters, on some of {_listed(matrices)}. "
                "Name those, with spaces between, and leave whole blocks out with --freeze."
            )
        chosen += found
    return chosen


def _names(node: Node, other_names: Callable[[str], Iterable[str]]) -> set[str]:
    """What a target may call it: its path in the block or that of a layer around it, a name there, or a type."""
    block, path = split_name(node.path)
    names = {*other_names(path), *(["Dense", "all-linear"] if isinstance(node.value, nnx.Module) else [])}
    for above in node.lineage():
        number, inner = split_name(above.path)
        if number != block or (above.parent is None and above is not node):
            break
        names |= {inner, inner.rpartition(".")[2], *(kind.__name__ for kind in type(above.value).__mro__)}
        names |= set() if block is None else {f"blocks.*.{inner}"}
    return names


def _listed(matrices: list[Node]) -> str:
    return ", ".join(dict.fromkeys(split_name(node.path)[1] for node in matrices if isinstance(node.value, nnx.Module)))


def _sides(layer: object) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The shapes of the input and the output, if it is a dense layer of Flax's that sums over the last dimensions."""
    if isinstance(layer, nnx.Linear):
        sides = (layer.in_features,), (layer.out_features,)
    elif isinstance(layer, nnx.LinearGeneral) and tuple(layer.axis) == tuple(range(-len(layer.axis), 0)):
        sides = tuple(layer.in_features), tuple(layer.out_features)  # type: ignore[assignment]
    else:
        return None
    return sides if layer.kernel.get_raw_value().shape == sides[0] + sides[1] else None  # or else it is a stack


@cache
def _adapted(kind: type) -> type:
    """Flax's layer, with an adapter as `Dense` has it. It passes for its base, to `decorate` and to patterns."""

    class Adapted(kind):  # type: ignore[misc, valid-type]
        def add_adapter(self, rank: int, scale: float) -> None:
            inward, outward = map(math.prod, _sides(self))  # type: ignore[arg-type]
            self.lora_a, self.lora_b = factors({}, ("rows", inward), ("columns", outward), rank)
            self.lora_scale = scale

        @property
        def kernel(self) -> nnx.Param:
            """With the adapter merged, for code that reads it: a subclass's own call, or a layer that is tied to it."""
            kernel = vars(self)["kernel"]
            if not isinstance(value := kernel.get_raw_value(), Array):
                return kernel
            change = self.lora_scale * self.lora_a[...] @ self.lora_b[...]
            return kernel.replace(value + change.reshape(value.shape).astype(value.dtype))

        @kernel.setter
        def kernel(self, kernel: nnx.Param) -> None:
            self.__dict__.update(kernel=kernel)  # type: ignore[attr-defined]

        def __call__(self, x: Array, *args: Any, **kwargs: Any) -> Array:
            """Flax's own call keeps the two apart, so that the kernel's rounding does not swallow the change."""
            if kind.__call__ not in (nnx.Linear.__call__, nnx.LinearGeneral.__call__):
                return super().__call__(x, *args, **kwargs)
            plain: Any = object.__new__(kind)
            vars(plain).update(vars(self))
            y = plain(x, *args, **kwargs)
            rows, a, b = (one.astype(y.dtype) for one in (x, self.lora_a[...], self.lora_b[...]))
            return y + (rows.reshape(-1, len(a)) @ a * self.lora_scale @ b).reshape(y.shape)

    Adapted.__name__, Adapted.__module__ = kind.__name__, kind.__module__
    return Adapted
