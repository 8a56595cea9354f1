"""Generation with a key-value cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhp.config.architecture import Architecture
from jaxhp.errors import InputError
from jaxhp.model.context import Context
from jaxhp.model.gpt import GPT

Caches = list[tuple[Array, Array]]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        rules = {
            "temperature": (0 <= self.temperature < np.inf, "0 (greedy) or more"),
            "top_k": (self.top_k >= 0, "0 (off) or more"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "seed": (self.seed >= 0, "0 or more"),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise InputError(f"{name} is {getattr(self, name)}, but must be {rule}.")

    def choose(self, logits: np.ndarray, rng: np.random.Generator) -> int:
        if not self.temperature:
            return int(logits.argmax())
        best = np.argsort(-logits, kind="stable")[: self.top_k or None]
        shares = np.exp((logits[best].astype(np.float64) - logits.max()) / self.temperature)
        shares /= shares.sum()
        shares[shares.cumsum() - shares >= self.top_p] = 0  # keeps the fewest tokens that reach `top_p`
        return int(rng.choice(best, p=shares / shares.sum()))


def generate(
    gpt: GPT, shape: Architecture, prompt: Sequence[int], count: int, sampling: Sampling, vocab: int
) -> Iterator[int]:
    """Yields `count` tokens below `vocab`. When the model's context is full, it goes on from the latter half."""
    room = min(shape.max_context, len(prompt) + count)
    history, rng = list(prompt), np.random.default_rng(sampling.seed)
    caches = [
        (jnp.zeros(size), jnp.zeros(size)) for size in [(1, room, shape.kv_heads, shape.head_width)] * shape.layers
    ]
    unseen, start = history[-room:], 0
    for _ in range(count):
        if start + len(unseen) > room:
            unseen, start = history[-max(room // 2, 1) :], 0
        logits, caches = _next_logits(gpt, caches, np.array([unseen], np.int32), start)
        history.append(sampling.choose(np.asarray(logits)[:vocab], rng))
        unseen, start = history[-1:], start + len(unseen)
        yield history[-1]


@partial(jax.jit, donate_argnums=1)
def _next_logits(gpt: GPT, caches: Caches, tokens: Array, start: Array) -> tuple[Array, list]:
    x = gpt.embed(tokens, Context(start=start))
    contexts = [Context(start=start, cache=cache) for cache in caches]
    for block, context in zip(gpt.blocks, contexts, strict=True):
        x = block(x, context)
    return gpt.logits(x[:, -1:])[0, 0], [context.cache for context in contexts]
