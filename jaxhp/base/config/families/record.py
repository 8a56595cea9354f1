"""What a family states: its blocks' traits, and Hugging Face's names for its settings and its tensors."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Json = Mapping[str, Any]
Keys = Mapping[
    str, tuple[str, Any]
]  # for each setting, its key in config.json and what transformers assumes without it

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"  # in `layer_types`


@dataclass(frozen=True)
class Traits:
    """What a family fixes. All else about a model is a setting. The defaults are Llama's."""

    rotary: bool = True  # or else a table of positions is learned
    proportional_rope: bool = (
        False  # where only some channels turn, they have the rates that they would have if all did
    )
    scaled_embedding: bool = False  # by the square root of the width

    layer_norm: bool = False  # or else RMSNorm
    norm_offset: float = 0.0  # a norm multiplies by this plus its scale
    pre_norms: bool = True  # each branch's input is normalized
    post_norms: bool = False  # each branch is normalized before it joins the residual stream
    layer_gain: bool = False  # a block's result is multiplied by a stored number

    ends_full: bool = False  # the last layer has no window, whatever the pattern
    qk_norm_across_heads: bool = False
    value_norm: bool = False
    gated_attention: bool = False
    sinks: bool = False
    qkv_bias: bool = False
    other_biases: bool = False  # on attention's output and in a dense MLP

    gated: bool = True  # the MLP has a gate
    router: Literal["softmax", "grouped", "normed"] = "softmax"
    expert_biases: bool = False  # and the router's
    shared_gate: bool = False  # on the shared expert
    experts_beside: bool = False  # a block with experts keeps its MLP too


class Derived(NamedTuple):
    """A setting that is no single key of config.json."""

    read: Callable[[Json], Any]  # from config.json, with the assumed values of the family's `keys`
    write: Callable[[Any], Json]  # from the `Architecture`


@dataclass(frozen=True)
class ExpertNames:
    """Where files have a block's experts. transformers 5 can save any family's fused, as it holds them."""

    fused: str = "mlp.experts"  # the module of `gate_up_proj` and `down_proj`
    singly: Mapping[str, str] | None = None  # the usual form, if there is one: a module for each expert and layer
    in_peft: bool = False  # it takes adapters for experts that come `singly`. For other families it ignores them
    interleaved: bool = False  # fused kernels are [expert, input, output], with the columns of gate and up in turn


@dataclass(frozen=True)
class Family:
    """A preset for training from scratch, and the form that its models take on Hugging Face.

    Attributes:
      model_type, class_name: as config.json gives them.
      wrapper: the `model_type` of a model that also reads images or sound, and has this one as its `text_config`.
      blanks: the value of each setting that is left unset, where it is not Llama's.
      modules: for each of our modules, its name in the safetensors. Blocks' modules are named from the block. Modules
        of one name lie side by side in its tensor, in this order.
      tensors: the same for a parameter that is no module's `weight` or `bias`.
      untouched: matches the tensors that jaxhp only carries to an export. `{layers}` stands for the number of layers.
      float32: the ends of the names of parameters that are exported in float32, whatever the others are.
      aliases: other names that transformers takes for a key.
      fixed: keys that change what the model computes, with the values that jaxhp implements. Export writes the first.
      dropouts: the setting that export writes under each key. Import ignores them.
      window_switch: the key that must be true for `sliding_window` to apply.
      layer_type: that of a layer, given a config.json with no `layer_types`. None for a family whose layers are alike.
      rope: the `rope_parameters` that transformers assumes, by layer type if they can differ.
    """

    model_type: str
    class_name: str
    keys: Keys
    modules: Mapping[str, str]
    traits: Traits = Traits()
    wrapper: str | None = None
    blanks: Mapping[str, Any] = field(default_factory=dict)
    derived: Mapping[str, Derived] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    fixed: Mapping[str, tuple] = field(default_factory=dict)
    dropouts: Mapping[str, str] = field(default_factory=lambda: {"attention_dropout": "attention_dropout"})
    window_switch: str | None = None
    layer_type: Callable[[Json, int], str] | None = None
    rope: Json = field(default_factory=dict)
    tensors: Mapping[str, str] = field(default_factory=dict)
    experts: ExpertNames = ExpertNames()
    untouched: str = ""
    float32: tuple[str, ...] = ()
    body: str = "model."  # the prefix of every tensor but the output layer's
    blocks: str = "layers"
    transposed: bool = True  # kernels are stored as [output, input]

    @property
    def name(self) -> str:
        """As `model.family` gives it."""
        return self.model_type.removesuffix("_text")

    @property
    def settings(self) -> set[str]:
        """The `model.` settings that its config.json can hold."""
        return {*self.keys, *self.derived, *self.blanks}

    def layer_types(self, config: Json) -> list[str]:
        """Of a family that has a `layer_type`."""
        assert self.layer_type
        layers = range(config[self.keys["layers"][0]])
        types = config.get("layer_types") or [self.layer_type(config, layer) for layer in layers]
        return [*types[:-1], FULL] if self.traits.ends_full else types


def keys_like(like: Keys, *without: str, **assumed: Any) -> dict[str, tuple[str, Any]]:
    """The keys of another family, `without` some, and with other assumed values."""
    return {ours: (key, assumed.get(ours, value)) for ours, (key, value) in like.items() if ours not in without}


def full_every(interval: int, other: str = SLIDING, key: str = "") -> Callable[[Json, int], str]:
    """A `layer_type`: so many layers end in one with full attention, unless the config's `key` has another number."""
    return lambda config, layer: other if (layer + 1) % config.get(key, interval) else FULL


def rope_of(config: Json) -> Json:
    """Transformers 4 writes `rope_scaling`, and 5 `rope_parameters`."""
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def yarn_growth(factor: float, mscale: float = 1.0) -> float:
    """What YaRN multiplies queries and keys by, for a context that is longer by that factor."""
    return 1 + mscale * math.log(max(factor, 1)) / 10
