"""The shape of the model, with every blank filled."""

from dataclasses import dataclass

from jaxhp.config.settings import ModelSettings
from jaxhp.errors import InputError


@dataclass(frozen=True)
class Architecture:
    family: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    mlp_width: int
    context: int
    max_context: int
    dropout: float
    attention_dropout: float
    vocab: int
    norm_eps: float
    rope_theta: float
    tie_embeddings: bool
    experts: int
    experts_per_token: int
    capacity_factor: float
    balance_weight: float

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    def layer_flops(self) -> tuple[int, int]:
        """Of one token's forward pass through one block: its dense products, and its causal attention."""
        mlp = (3 if self.family == "llama" else 2) * self.mlp_width * (self.experts_per_token if self.experts else 1)
        columns = 2 * self.width + 2 * self.kv_heads * self.head_width + mlp + self.experts
        return 2 * self.width * columns, 2 * self.width * self.context

    def token_flops(self) -> int:
        """What training on one token needs, forward and backward, with nothing computed twice."""
        return 3 * (self.layers * sum(self.layer_flops()) + 2 * self.width * self.vocab)


def resolve_architecture(model: ModelSettings, tokenizer_vocab: int | None) -> Architecture:
    vocab = model.vocab or tokenizer_vocab
    if vocab is None:
        raise InputError("data.tokenizer is none, so the vocabulary size is unknown. Give it with --model.vocab.")
    if vocab < (tokenizer_vocab or 0):
        raise InputError(f"model.vocab is {vocab}, but the tokenizer has {tokenizer_vocab} tokens. Use that or more.")
    # SwiGLU has three matrices instead of two; 8/3 keeps the parameter count.
    mlp_width = 4 * model.width if model.family == "gpt2" else -(-model.width // 24) * 64
    blanks: dict = {
        "kv_heads": model.heads,
        "mlp_width": mlp_width,
        "max_context": model.context,
        "attention_dropout": model.dropout,
        "vocab": vocab,
    }
    shape = Architecture(**blanks | model.model_dump(exclude_none=True))
    _check(shape)
    return shape


def require_multiple(key: str, value: int, of: str, divisor: int) -> None:
    if value % divisor:
        raise InputError(
            f"{key} is {value}, but must be a multiple of {of} ({divisor}). "
            f"Use {-(-value // divisor) * divisor}, or change {of}."
        )


def _check(shape: Architecture) -> None:
    require_multiple("model.width", shape.width, "model.heads", shape.heads)
    require_multiple("model.heads", shape.heads, "model.kv_heads", shape.kv_heads)
    if shape.family == "llama":  # rotary positions turn pairs of channels
        require_multiple("model.width", shape.width, "2 x model.heads", 2 * shape.heads)
    if shape.context > shape.max_context:
        raise InputError(
            f"model.context is {shape.context}, but the model takes {shape.max_context} tokens at most "
            f"(model.max_context). Use {shape.max_context} or less."
        )
    if shape.experts and shape.experts_per_token > shape.experts:
        raise InputError(
            f"model.experts_per_token is {shape.experts_per_token}, but there are only {shape.experts} experts. "
            f"Use {shape.experts} or less."
        )
