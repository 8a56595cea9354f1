"""What the settings tell of a model before it is built. It loads no JAX, so that bad input is refused quickly."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from jaxhp.base.config.flat import Flat
from jaxhp.base.config.layout import Layout, MeshShape
from jaxhp.base.config.model_settings import ModelSettings
from jaxhp.base.config.settings import ParallelSettings
from jaxhp.base.errors import InputError

Traffic = Mapping[tuple[str, tuple[str, ...]], float]  # bytes, by the kind of collective and its axes


class Text(NamedTuple):
    """The windows of tokens that a language model trains on."""

    context: int
    vocab: int
    separate_documents: bool
    z_loss: float


def vocabulary(model: ModelSettings, tokenizer_vocab: int | None) -> int:
    vocab = model.vocab or tokenizer_vocab
    if vocab is None:
        raise InputError("data.tokenizer is none, so the vocabulary size is unknown. Give it with --model.vocab.")
    if vocab < (tokenizer_vocab or 0):
        raise InputError(
            f"model.vocab is {vocab}, but the tokenizer has {tokenizer_vocab} tokens. "
            "Use a smaller tokenizer, or for a new model leave model.vocab out."
        )
    return vocab


class RopeScaling(NamedTuple):
    kind: str
    factor: float
    original_context: int
    low_freq_factor: float
    high_freq_factor: float
    beta_slow: float = 1.0
    beta_fast: float = 32.0
    truncate: bool = True
    attention_factor: float = 1.0
    query_growth: float = 0.0


class Rope(NamedTuple):
    theta: float
    scaling: RopeScaling | None
    share: float = 1.0  # of a head's channels, which turn
    proportional: bool = False  # they have the rates and the partners that they would have if all turned


class Held(NamedTuple):
    """Parameters on one device, before and after ZeRO splits them."""

    whole: int
    owned: int
    layer: int  # of `whole`, in the largest layer
    table: int  # of `whole`, in the token embedding


@dataclass(frozen=True)
class DeviceSizes:
    """A model on one device. The first four are as in `Held`, for all its parameters."""

    whole: int
    owned: int
    layer: int
    table: int
    trained: Held
    frozen_bytes: int
    packed: Held  # the parameters that are quantised
    packed_bytes: Held  # what those take
    largest_packed: int  # the parameters of one layer's matrix, or of its experts' together
    layers: int  # in a chunk
    scanned: bool

    def weight_bytes(self, size: int) -> Held:
        """Of all the weights, if each that is not quantised has that `size`."""
        counts = zip((self.whole, self.owned, self.layer, self.table), self.packed, self.packed_bytes, strict=True)
        return Held(*(size * (every - packed) + packed_bytes for every, packed, packed_bytes in counts))

    def copies_and_sums(self, layout: Layout, size: int, sum_bytes: int) -> tuple[int, int]:
        """The bytes that any model holds throughout a step: the weights' copies of that `size`, and gradient sums."""
        zero, trained = layout.zero_stage, self.trained
        cast = size * trained.owned if size < 4 else 0
        copies = self.weight_bytes(size).whole if zero in (1, 2) else cast  # those two gather the frozen weights too
        unpacked = 2 * size * self.largest_packed  # two products that share their input may be ready at once
        return copies + unpacked, sum_bytes * (trained.owned if zero > 1 else trained.whole)


class Placed(NamedTuple):
    """A model under a layout, as its `Costs` need it."""

    layout: Layout
    held: DeviceSizes
    size: int  # the bytes of the compute dtype
    sum_bytes: int  # those of one parameter's sum of gradients
    platform: str
    kernel_of: Callable[[Any], str]  # from an `AttentionShape` to its kernel's name
    averages: bool = False  # it keeps an average of the weights


class Costs(Protocol):
    """Formulas for one device and one step. They are quick enough for a search over thousands of layouts."""

    def memory(self, placed: Placed) -> dict[str, int]:
        """The bytes at the peak by their kind, and their `total`."""

    def bytes_outside_products(self, placed: Placed) -> float: ...

    def traffic_and_flops(self, placed: Placed) -> tuple[Traffic, float]: ...

    def token_flops(self, frozen: bool) -> int:
        """What training on one token needs, with nothing computed twice. `frozen` is as under LoRA."""

    def axis_sizes(self) -> dict[str, list[int]]:
        """The sizes that the model might take of the mesh's `tensor`, `pipe`, `expert` and `context` axes."""


@dataclass(frozen=True)
class Outline:
    """That of a model that is given in code, of which the settings tell nothing. A built-in model declares more.

    Attributes:
      text: None unless it trains on tokens.
    """

    text: Text | None = None

    @property
    def costs(self) -> Costs | None:
        """Without them, memory and FLOPs are counted in the traced step."""
        return None

    def builder(self, given: Any) -> Callable[..., Any]:
        """`build(rngs)`, from the `model` that the user gave."""
        return given

    def settings(self) -> Flat:
        """Those to store that were filled in."""
        return {"model.vocab": self.text.vocab} if self.text else {}

    def require_fit(self, mesh: MeshShape, parallel: ParallelSettings) -> None:
        """Refuses early a mesh that the model's layers would refuse once they are traced."""

    def narrowed(self, layout: Layout, memory: float, flops: float) -> "Outline":
        """The model that `verify` runs: within those bytes and FLOPs, and with all that a layout could get wrong."""
        return self

    def sizes(self) -> dict[str, Any]:
        """Those that `narrowed` may change, by name."""
        return {}

    def other_names(self, layer: str) -> Iterable[str]:
        """What else `lora.targets` may call the layer at that path within a block."""
        return ()

    def export_limits(self, original: Mapping[str, Any], adapted: Iterable[tuple[int, ...]]) -> Iterable[str]:
        """What a run from a model with that config.json should know early. `adapted` are its adapters' shapes."""
        return ()

    def describe(self) -> str | None:
        return None
