"""Where Hugging Face's files keep each of our parameters."""

import re
from typing import NamedTuple

from jaxhp.base.config.families import Family
from jaxhp.base.names import split_name

HEAD = "lm_head.weight"
EXPERT = "{expert}"  # in a key, for a parameter that is one tensor for each expert

_OTHER_MODALITY = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*")
_DERIVED = re.compile(r".*\.(attn\.bias|attn\.masked_bias|inv_freq)")  # masks and tables that are no weights
# How transformers 5 holds any family's experts, and saves them if it is told to.
_FUSED_EXPERTS = {
    "mlp.router": ("mlp.gate.weight", 0, 1),
    "mlp.gate": ("mlp.experts.gate_up_proj", 0, 2),
    "mlp.up": ("mlp.experts.gate_up_proj", 1, 2),
    "mlp.down": ("mlp.experts.down_proj", 0, 1),
}


class Place(NamedTuple):
    key: str  # the tensor's name
    transposed: bool = False  # in its last two dimensions
    part: int = 0  # which of its `parts` equal runs of output columns, where it holds several parameters
    parts: int = 1

    def keys(self, shape: tuple[int, ...]) -> list[str]:
        """The tensors of a parameter of that shape."""
        return [self.key.format(expert=n) for n in range(shape[0])] if EXPERT in self.key else [self.key]

    def tensor_shape(self, shape: tuple[int, ...]) -> list[int]:
        *rows, columns = shape[1:] if EXPERT in self.key else shape
        whole = [*rows, self.parts * columns]
        return [*whole[:-2], whole[-1], whole[-2]] if self.transposed else whole


def place_of(name: str, family: Family) -> Place:
    """Where export puts the parameter `name`, and most files have it."""
    layer, inner = split_name(name)
    module, _, kind = inner.rpartition(".")
    if module == "head":
        return Place(HEAD)
    theirs = family.modules[module]
    sharing = [ours for ours, other in family.modules.items() if other == theirs]
    key = f"{_prefix(family, layer)}{theirs}.{'bias' if kind == 'bias' else 'weight'}"
    return Place(key, family.transposed and kind == "kernel", sharing.index(module), len(sharing))


def other_place_of(name: str, family: Family, is_tied: bool) -> Place | None:
    """Where some files have it instead."""
    layer, inner = split_name(name)
    module = inner.rpartition(".")[0]
    if module == "tokens" and is_tied:
        return Place(HEAD)
    if module in _FUSED_EXPERTS and "mlp.router" in family.modules:
        key, part, parts = _FUSED_EXPERTS[module]
        return Place(_prefix(family, layer) + key, True, part, parts)
    return None


def usual_key(stored: str, family: Family) -> str | None:
    """A tensor's name with the prefix that `place_of` gives it, or None if it is no weight of the language model."""
    if _OTHER_MODALITY.fullmatch(stored) or _DERIVED.fullmatch(stored):
        return None
    key = stored.replace("language_model.", "", 1)
    return key if key.startswith((family.body, "lm_head")) else family.body + key


def _prefix(family: Family, layer: int | None) -> str:
    return family.body if layer is None else f"{family.body}{family.blocks}.{layer}."
