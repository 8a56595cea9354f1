"""From logits to the next token, on the device."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxhp.base.errors import InputError
from jaxhp.core.spmd import noise

NO_TOKEN = -1  # drawn from logits that are not finite


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    suppress_tokens: Sequence[int] = ()
    seed: int = 0

    def __post_init__(self) -> None:
        rules = {
            "temperature": (0 <= self.temperature < np.inf, "0 (greedy) or more"),
            "top_k": (self.top_k >= 0, "0 (off) or more"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "min_p": (0 <= self.min_p <= 1, "from 0 to 1"),
            "repetition_penalty": (0 < self.repetition_penalty < np.inf, "above 0"),
            "seed": (self.seed >= 0, "0 or more"),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise InputError(f"{name} is {getattr(self, name)}, but must be {rule}.")

    def rules(self, vocab: int, stops: Collection[int] = ()) -> "Rules":
        """To draw among the first `vocab` tokens, until one of the `stops`."""
        tokens = np.arange(vocab)
        return Rules(
            np.float32(self.temperature),
            np.float32(min(self.top_k, vocab)),
            np.float32(self.top_p),
            np.float32(self.min_p),
            np.float32(self.repetition_penalty),
            np.isin(tokens, self.suppress_tokens),
            np.isin(tokens, list(stops)),
            noise.seed_of(str(self.seed)),
        )


class Rules(NamedTuple):
    """A `Sampling` as arrays, so that one compiled program serves every choice."""

    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    repetition_penalty: Any
    suppressed: Any  # bool [token], of those that may be drawn at all
    stops: Any  # likewise
    seed: Any


def draw(logits: Array, rules: Rules, seeds: Array, earlier: Array) -> Array:
    """Each row's next token.

    It is the largest of the logits plus Gumbel noise, which is a hash of the row's seed and the token. So a row draws
    the same beside any others, and on any device.

    Args:
      logits: float32 `[row, vocab]`.
      seeds: uint32 `[row]`.
      earlier: `[row, position]`: the tokens that a repetition penalty applies to, padded with negative ones.
    """
    logits = logits[:, : len(rules.suppressed)]
    logits = lax.cond(rules.repetition_penalty != 1, lambda: _penalized(logits, rules, earlier), lambda: logits)
    logits = jnp.where(rules.suppressed[None], -jnp.inf, logits)
    scores = lax.cond(rules.temperature > 0, lambda: _with_noise(logits, rules, seeds), lambda: logits)
    tokens = scores.argmax(-1).astype(jnp.int32)
    # To `argmax` a NaN is the largest of all.
    return jnp.where(jnp.isfinite(jnp.take_along_axis(scores, tokens[:, None], 1)[:, 0]), tokens, NO_TOKEN)


def _penalized(logits: Array, rules: Rules, earlier: Array) -> Array:
    index, penalty = (jnp.arange(len(logits))[:, None], earlier), rules.repetition_penalty
    seen = jnp.zeros_like(logits, bool).at[index].set(True, mode="drop", wrap_negative_indices=False)
    return jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)


def _with_noise(logits: Array, rules: Rules, seeds: Array) -> Array:
    """The filters come in the order of transformers, each on what the one before has left."""
    scaled = (logits - logits.max(-1, keepdims=True)) / rules.temperature
    odds = jnp.exp(scaled)  # against the likeliest token
    odds = lax.cond(rules.top_k > 0, lambda: _likeliest(odds, jnp.ones_like(odds), rules.top_k), lambda: odds)
    odds = lax.cond(rules.top_p < 1, lambda: _likeliest(odds, odds, rules.top_p * odds.sum(-1)), lambda: odds)
    bits = noise.fold(seeds[:, None], jnp.arange(logits.shape[1])[None])
    # The largest noise comes from the smallest of these, where float32 is finest.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return jnp.where((odds == 0) | (odds < rules.min_p), -jnp.inf, scaled - jnp.log(-jnp.log1p(-uniform)))


def _likeliest(odds: Array, weights: Array, needed: Array) -> Array:
    """Keeps the fewest of the highest `odds` whose `weights` add up to what is `needed`, and any that tie with them.

    It finds the lowest of them a bit at a time, since positive floats are ordered as their bits are. On CPU that takes
    a tenth of the time of a sort.
    """
    bits = lax.bitcast_convert_type(odds, jnp.int32)

    def with_bit(number: Array, lowest: Array) -> Array:
        higher = lowest | (2**29 >> number)  # no higher bit is set in a float of at most 1
        return jnp.where(jnp.where(bits >= higher[:, None], weights, 0).sum(-1) >= needed, higher, lowest)

    lowest = lax.fori_loop(0, 30, with_bit, jnp.zeros_like(bits[:, 0]))
    return jnp.where((bits < lowest[:, None]) & (odds < 1), 0, odds)
