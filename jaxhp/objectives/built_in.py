"""The losses of DPO, distillation and GRPO, each a `TokenLoss` as a user might write it. The conventions are TRL's."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhp.base.config.post_training import DpoSettings, GrpoSettings
from jaxhp.base.config.settings import Config
from jaxhp.core.metrics import Mean
from jaxhp.objectives.token_loss import Scores, TokenLoss


def token_loss_for(config: Config) -> TokenLoss | None:
    """None for next-token prediction."""
    return {
        "dpo": TokenLoss(partial(dpo, config.dpo), reference=True),
        "distill": TokenLoss(distill, temperature=config.distill.temperature),
        "grpo": TokenLoss(partial(grpo, config.grpo), bool(config.grpo.beta), config.grpo.temperature),
    }.get(config.objective or "")


def dpo(settings: DpoSettings, scores: Scores) -> tuple[Array, dict[str, Any]]:
    """Of a pair (Rafailov et al., 2023)."""
    beta, log_ratios = settings.beta, (scores.log_probs - scores.reference).sum(-1)
    chosen, rejected = beta * log_ratios
    if settings.loss == "ipo":
        by_token = log_ratios / jnp.maximum(scores.weights.sum(-1), 1)
        loss = jnp.square(by_token[0] - by_token[1] - 1 / (2 * beta))
    elif settings.loss == "hinge":
        loss = jax.nn.relu(1 - (chosen - rejected))
    else:
        loss = -jax.nn.log_sigmoid(chosen - rejected)
    return loss, {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
        "rewards/accuracies": chosen > rejected,
        "logps/chosen": scores.log_probs[0].sum(),
        "logps/rejected": scores.log_probs[1].sum(),
        "entropy": _by_token(scores.entropy, scores),
    }


def distill(scores: Scores) -> tuple[Array, Array, dict[str, Any]]:
    metrics = {
        "entropy": _by_token(scores.entropy, scores),
        "cross_entropy": _by_token(-scores.log_probs, scores),
        "teacher_cross_entropy": _by_token(-scores.reference, scores),
    }
    return (scores.divergence * scores.weights).sum(), jnp.abs(scores.weights).sum(), metrics


def grpo(settings: GrpoSettings, scores: Scores) -> tuple[Array, Array | int, dict[str, Any]]:
    """Of a completion (Shao et al., 2024). The weights that drew it get one update, so no ratio is ever clipped."""
    ratio = jnp.exp(scores.log_probs - lax.stop_gradient(scores.log_probs))  # 1, with a gradient
    losses, metrics = -ratio * scores.example["advantage"], {"entropy": _by_token(scores.entropy, scores)}
    if settings.beta:
        gap = scores.reference - scores.log_probs
        kl = (jnp.expm1(gap) - gap) * ratio
        losses, metrics["kl"] = losses + settings.beta * kl, _by_token(kl, scores)
    total, length = _by_token(losses, scores)
    if settings.loss == "grpo":
        return total / jnp.maximum(length, 1), 1, metrics
    return total, length if settings.loss == "dapo" else settings.tokens, metrics


def _by_token(values: Array, scores: Scores) -> Mean:
    weights = jnp.abs(scores.weights)
    return Mean((values * weights).sum(), weights.sum())
