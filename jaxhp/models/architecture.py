"""The shape of the model, with every blank filled."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxhp.base.arithmetic import divisors, one_of, round_up
from jaxhp.base.config.families import FAMILIES, FamilyName, Traits
from jaxhp.base.config.settings import ModelSettings
from jaxhp.base.errors import InputError
from jaxhp.core.outline import Rope, RopeScaling, vocabulary


class LayerAttention(NamedTuple):
    """What may differ from one layer's attention to the next."""

    window: int | None
    rope: Rope | None


@dataclass(frozen=True)
class Architecture:
    """The `model.` settings by their names, and the one other that changes what the model computes."""

    family: FamilyName
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    score_width: int
    qk_norm: bool
    sliding_window: int | None
    window_pattern: str
    activation: str
    mlp_width: int
    context: int
    max_context: int
    dropout: float
    attention_dropout: float
    vocab: int
    norm_eps: float
    rope_theta: float
    window_rope_theta: float | None
    rope_pattern: str
    rope_scaling: RopeScaling | None
    padding_token: int | None
    tie_embeddings: bool
    experts: int
    experts_per_token: int
    normalize_gates: bool
    capacity_factor: float
    z_loss: float
    balance_weight: float
    separate_documents: bool = False

    @property
    def traits(self) -> Traits:
        return FAMILIES[self.family].traits

    def attention_of(self, layer: int) -> LayerAttention:
        window = self.sliding_window if self.window_pattern[layer % len(self.window_pattern)] == "S" else None
        if not self.traits.rotary or self.rope_pattern[layer % len(self.rope_pattern)] == "N":
            return LayerAttention(window, None)
        if window and self.window_rope_theta:
            return LayerAttention(window, Rope(self.window_rope_theta, None))
        return LayerAttention(window, Rope(self.rope_theta, self.rope_scaling))

    @property
    def windows(self) -> list[int]:
        """The most keys that a query of each layer attends to in training."""
        return [min(self.attention_of(layer).window or self.context, self.context) for layer in range(self.layers)]

    def layer_flops(self) -> tuple[int, int]:
        """Of one token's forward pass through an average block: its dense products, and its causal attention."""
        mlp = (3 if self.traits.gated else 2) * self.mlp_width * (self.experts_per_token if self.experts else 1)
        columns = 2 * (self.heads + self.kv_heads) * self.head_width + mlp + self.experts
        # The tokens before a window has filled attend to half of it, on average.
        twice_the_keys = sum(2 * window - window**2 // self.context for window in self.windows) // self.layers
        return 2 * self.width * columns, 2 * self.heads * self.head_width * twice_the_keys

    def token_flops(self, frozen: bool = False) -> int:
        """What training on one token needs, forward and backward, with nothing computed twice.

        With `frozen` weights, as under LoRA, a dense product's backward pass is one product and not two.
        """
        dense, attention = self.layer_flops()
        passes = 2 if frozen else 3
        return passes * (self.layers * dense + 2 * self.width * self.vocab) + 3 * self.layers * attention


def resolve_architecture(
    model: ModelSettings, tokenizer_vocab: int | None, separate_documents: bool = False
) -> Architecture:
    vocab = vocabulary(model, tokenizer_vocab)
    scaling = RopeScaling(**model.rope_scaling.model_dump()) if model.rope_scaling.kind else None
    filled: dict[str, Any] = model.model_dump() | blanks(model) | model.model_dump(exclude_none=True)
    filled |= {"vocab": vocab, "rope_scaling": scaling}
    arch = Architecture(**filled, separate_documents=separate_documents)
    _check_heads(arch, has_own_head_width=bool(model.head_width))
    _check(arch)
    return arch


def blanks(model: ModelSettings) -> dict[str, Any]:
    """The value of each setting that follows from the others when it is left unset."""
    family, head_width = FAMILIES[model.family], model.width // model.heads
    return {
        "kv_heads": model.heads,
        "head_width": head_width,
        "score_width": model.head_width or head_width,
        "qk_norm": False,
        "window_pattern": "S",
        "activation": "silu",
        # A gated MLP has three matrices instead of two; 8/3 keeps the parameter count.
        "mlp_width": round_up(8 * model.width, 3 * 64) // 3 if family.traits.gated else 4 * model.width,
        "max_context": model.context,
        "attention_dropout": model.dropout,
        "rope_pattern": "R",
        "normalize_gates": model.experts_per_token > 1,  # a lone gate would be 1, and teach the router nothing
        **family.blanks,
    }


def _require_multiple(key: str, value: int, of: str, divisor: int, fix: str) -> None:
    if value % divisor:
        raise InputError(f"{key} is {value}, but must be a multiple of {of} ({divisor}). {fix}.")


def _check_heads(arch: Architecture, has_own_head_width: bool) -> None:
    pair = 2 if arch.traits.rotary else 1  # rotary positions turn pairs of channels
    if has_own_head_width:
        if arch.head_width % pair:
            raise InputError(f"model.head_width is {arch.head_width}, but rotary positions need an even number.")
    else:
        of, channels = "2 x model.heads" if arch.traits.rotary else "model.heads", pair * arch.heads
        _require_multiple("model.width", arch.width, of, channels, f"Use {round_up(arch.width, channels)}")
    fix = f"Make model.kv_heads {one_of(divisors(arch.heads))}"
    _require_multiple("model.heads", arch.heads, "model.kv_heads", arch.kv_heads, fix)


def _check(arch: Architecture) -> None:
    scaling = arch.rope_scaling
    if scaling and scaling.low_freq_factor >= scaling.high_freq_factor:
        raise InputError(
            f"model.rope_scaling.low_freq_factor is {scaling.low_freq_factor:g}, but must be below its "
            f"high_freq_factor ({scaling.high_freq_factor:g})."
        )
    if arch.window_rope_theta and not arch.traits.rotary:
        raise InputError(f"model.window_rope_theta is set, but {arch.family} has no rotary positions. Leave it out.")
    if "experts" in FAMILIES[arch.family].keys and not arch.experts:
        raise InputError(f"model.family is {arch.family}, whose blocks have experts. Set --model.experts.")
    if arch.context > arch.max_context:
        longer = ", or in a new run raise --model.max-context" if arch.traits.rotary else ""
        raise InputError(
            f"model.context is {arch.context}, but the model takes {arch.max_context} tokens at most "
            f"(model.max_context). Use {arch.max_context} or less{longer}."
        )
    if arch.experts and arch.experts_per_token > arch.experts:
        raise InputError(
            f"model.experts_per_token is {arch.experts_per_token}, but there are only {arch.experts} experts. "
            f"Use {arch.experts} or less."
        )
