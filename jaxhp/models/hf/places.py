"""Where Hugging Face's files keep each of our parameters."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from jaxhp.base.config.families import Family
from jaxhp.base.names import split_name

HEAD = "lm_head.weight"
EXPERT = "{expert}"  # in a key, for a parameter that is one tensor for each expert
TEXT = "language_model."  # in the names of a model that also reads images or sound

_DERIVED = re.compile(r".*\.(attn\.bias|attn\.masked_bias|inv_freq)")  # masks and tables that are no weights

Shapes = Mapping[str, tuple[int, ...]]  # by the parameters' names


class Place(NamedTuple):
    key: str  # the tensor's name
    swapped: int = -1  # the dimension that files exchange with the last
    columns: range = range(0)  # those of the last that are this parameter's
    width: int = 0  # all of them, where the tensor holds several

    def keys(self, shape: tuple[int, ...]) -> list[str]:
        """The tensors of a parameter of that shape."""
        return [self.key.format(expert=n) for n in range(shape[0])] if EXPERT in self.key else [self.key]

    def tensor_shape(self, shape: tuple[int, ...]) -> list[int]:
        return self.turned([*shape[EXPERT in self.key : -1], self.width])

    def turned(self, by_dimension: list) -> list:
        """From our order of the dimensions to the files', or back."""
        turned = list(by_dimension)
        turned[self.swapped], turned[-1] = turned[-1], turned[self.swapped]
        return turned

    def tensors(self, array: np.ndarray) -> dict[str, np.ndarray]:
        """`array` has all the columns."""
        array = array.swapaxes(self.swapped, -1)
        pieces = array if EXPERT in self.key else [array]
        return {key: np.ascontiguousarray(piece) for key, piece in zip(self.keys(array.shape), pieces, strict=True)}

    @property
    def own(self) -> slice:
        return slice(self.columns.start, self.columns.stop, self.columns.step)


def joined(parts: Mapping[Place, np.ndarray]) -> np.ndarray:
    """All the columns of a tensor, from some of the parameters that it holds. The others are zeros."""
    place, first = next(iter(parts.items()))
    if len(place.columns) == place.width:
        return first
    whole = np.zeros_like(first, shape=(*first.shape[:-1], place.width))
    for place, part in parts.items():
        whole[..., place.own] = part
    return whole


def places_of(shapes: Shapes, family: Family, fused: bool = False) -> dict[str, Place]:
    """Of all of a model's parameters. Its experts are in the family's usual form, unless they are to be `fused`."""
    sharing: defaultdict[Place, list[str]] = defaultdict(list)
    order = {ours: rank for rank, ours in enumerate([*family.modules, *family.tensors, "experts.gate", "experts.up"])}
    for name in shapes:
        sharing[_tensor_of(name, shapes, family, fused or not family.experts.singly)].append(name)
    places = {}
    for tensor, names in sharing.items():
        inner = {name: split_name(name)[1] for name in names}
        names.sort(key=lambda name: order.get(inner[name], order.get(inner[name].rpartition(".")[0], 0)))
        ends = np.cumsum([shapes[name][-1] for name in names]).tolist()
        in_turn = family.experts.interleaved and "gate_up_proj" in tensor.key
        for number, (name, end) in enumerate(zip(names, ends, strict=True)):
            columns = range(number, ends[-1], 2) if in_turn else range(end - shapes[name][-1], end)
            places[name] = tensor._replace(columns=columns, width=ends[-1])
    return places


def _tensor_of(name: str, shapes: Shapes, family: Family, fused: bool) -> Place:
    layer, inner = split_name(name)
    module, _, kind = inner.rpartition(".")
    if module == "head":
        return Place(HEAD)
    prefix = family.body if layer is None else f"{family.body}{family.blocks}.{layer}."
    if inner in family.tensors:
        return Place(prefix + family.tensors[inner], -len(shapes[name]))  # a convolution's kernel is reversed
    role = module.partition(".")[2]
    is_experts = len(shapes.get(name.removesuffix(kind) + "kernel", ())) == 3
    if is_experts and fused:
        key = f"{prefix}{family.experts.fused}.{'down' if role == 'down' else 'gate_up'}_proj"
        return Place(f"{key}_bias") if kind == "bias" else Place(key, -1 if family.experts.interleaved else -2)
    singly = family.experts.singly if (is_experts or role == "router") and not fused else None
    theirs = (singly or {}).get(role) or family.modules[module]
    key = f"{prefix}{theirs}.{'bias' if kind == 'bias' else 'weight'}"
    return Place(key, -2 if family.transposed and kind == "kernel" else -1)


def text_keys(stored: Collection[str], family: Family) -> dict[str, str]:
    """The names of the language model's tensors, by those with the prefix that `places_of` gives them."""
    is_wrapped = any(TEXT in key for key in stored)
    inner = {key: key.replace(TEXT, "", 1) for key in stored if not is_wrapped or TEXT in key or "lm_head." in key}
    return {
        usual if usual.startswith((family.body, "lm_head")) else family.body + usual: key
        for key, usual in inner.items()
    }


def is_derived(key: str) -> bool:
    return bool(_DERIVED.fullmatch(key))
