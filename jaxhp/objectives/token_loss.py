"""`jaxhp.TokenLoss`. It loads no JAX, so that bad input is refused quickly."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxhp.base.errors import InputError


class Scores(NamedTuple):
    """What a `TokenLoss` is given of one example. The first five have the shape of its loss weights."""

    log_probs: Any
    reference: Any
    divergence: Any
    entropy: Any
    weights: Any
    example: dict[str, Any]
    step: Any


@dataclass(frozen=True)
class TokenLoss:
    """A loss on a language model's log-probabilities. Pass it to `jaxhp.train` as `loss`.

    The model stays the one that the settings describe, with `init`, LoRA, every mesh axis and `export`. The logits
    never exist all at once. In a DPO, distillation or GRPO run it takes the place of the built-in loss.

    Args:
      function: `function(scores)`, for one example. It returns a scalar or `(summed loss, count)`, and then optionally
        a dict of metrics. `scores.log_probs` are the targets' log-probabilities: `[position]`, or `[row, position]`
        for an example of several sequences, such as a pair. They are 0 where `scores.weights`, the loss weights, are.
        Of the same shape are `reference`, the log-probabilities under the reference or the teacher; `divergence`, from
        the teacher; and `entropy`, which has no gradient. `example` is a dict with `ids` and whatever else the example
        holds, and `step` is the step's number.
      reference: keep the model as it was before step 1, for `scores.reference`. Under LoRA that is only its adapters.
      temperature: what the logits are divided by. By default it is that of the `grpo.` or `distill.` settings, or 1.

    Example:
      >>> def simpo(scores):
      ...     chosen, rejected = scores.log_probs.sum(-1) / scores.weights.sum(-1)
      ...     return -jax.nn.log_sigmoid(2.0 * (chosen - rejected) - 0.5), {"accuracy": chosen > rejected}
      >>> jaxhp.train(config, loss=jaxhp.TokenLoss(simpo))
    """

    function: Callable[[Scores], Any]
    reference: bool = False
    temperature: float | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(f"a TokenLoss is given {self.function!r:.60}, but takes a function of the scores.")
        if self.temperature is not None and not 0 < self.temperature < math.inf:
            raise InputError(f"a TokenLoss has the temperature {self.temperature}, but that must be above 0.")
