"""Generation with a key-value cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhp.base.errors import InputError
from jaxhp.base.runtime.flags import compiler_options
from jaxhp.core.protocols import Call, Model, logits_of

States = list[dict[int, Any]]  # each block's `Call.state`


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

    def choose(self, logits: np.ndarray, rng: np.random.Generator, history: Sequence[int] = ()) -> int:
        tokens, penalty = np.arange(len(logits)), self.repetition_penalty
        logits = np.where(np.isin(tokens, history), np.where(logits < 0, logits * penalty, logits / penalty), logits)
        logits[np.isin(tokens, self.suppress_tokens)] = -np.inf
        if not self.temperature:
            return int(logits.argmax())
        best = np.argsort(-logits, kind="stable")[: self.top_k or None]
        probabilities = np.exp((logits[best].astype(np.float64) - logits.max()) / self.temperature)
        probabilities /= probabilities.sum()
        past_top_p = probabilities.cumsum() - probabilities >= self.top_p
        probabilities[past_top_p | (probabilities < self.min_p * probabilities[0])] = 0
        return int(rng.choice(best, p=probabilities / probabilities.sum()))


def generate(
    model: Model, most_positions: int, prompt: Sequence[int], count: int, sampling: Sampling, vocab: int
) -> Iterator[int]:
    """Yields `count` tokens below `vocab`. When the model's context is full, it goes on from the latter half."""
    capacity = min(most_positions, len(prompt) + count)
    history, rng = list(prompt), np.random.default_rng(sampling.seed)
    next_logits = _compiled_for(next(iter(jnp.asarray(jax.tree.leaves(model)[0]).devices())).platform)
    unseen, start = history[-capacity:], 0
    states: States = [{} for _ in model.blocks]
    for _ in range(count):
        if start + len(unseen) > capacity:
            unseen, start = history[-max(capacity // 2, 1) :], 0
        logits, states = next_logits(model, states, np.array([unseen], np.int32), start, capacity)
        history.append(sampling.choose(np.asarray(logits)[:vocab], rng, history))
        unseen, start = history[-1:], start + len(unseen)
        yield history[-1]


@cache
def _compiled_for(platform: str) -> Callable[..., tuple[Array, States]]:
    return jax.jit(_next_logits, donate_argnums=1, static_argnums=4, compiler_options=compiler_options(platform))


def _next_logits(model: Model, states: States, tokens: Array, start: Array, capacity: int) -> tuple[Array, States]:
    new_call = partial(Call, tokens.shape[1], start=start, capacity=capacity)
    x = model.embed(tokens, new_call())
    for block, state in zip(model.blocks, states, strict=True):
        x = block(x, new_call(state=state, reports={}))
    output = model.read_out(jax.tree.map(lambda leaf: leaf[:, -1:], x), Call(1))
    return logits_of(output)[0, 0], states
