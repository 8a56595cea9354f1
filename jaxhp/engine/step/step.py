"""The training step: `gradients` on each device, inside `shard_map`, and then `update` on the sharded arrays."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxhp.core.precision.finite import all_finite
from jaxhp.core.precision.loss_scale import LossScale
from jaxhp.core.spmd import noise
from jaxhp.core.weights import Arrays
from jaxhp.data.sampling.source import Batch
from jaxhp.engine.optimizers.optimizer import Optimizer
from jaxhp.engine.pipeline.stages import Statistics
from jaxhp.engine.step.sharded import Sharded


class State(NamedTuple):
    params: Arrays  # float32 masters, in stored form
    optimizer: optax.OptState
    scale: LossScale
    seed: Array
    step: Array  # global batches seen, skipped ones too
    updates: Array  # those of them that were applied
    inherited_updates: Array  # those from before a fork, which the schedule does not count
    frozen: Arrays  # the parameters that do not train, in stored form and in their compute dtypes
    ceilings: Array  # of the loss and the gradient norm: a step that is above either is skipped


class Measured(NamedTuple):
    """What the forward passes found, averaged over the global batch."""

    loss: Array
    metrics: dict[str, Array]
    statistics: Statistics
    has_targets: Array | bool = True  # False if the loss counted nothing
    counts: dict[str, Array] | None = None  # of a language model: its `tokens` without padding, and its `target_tokens`


class Report(NamedTuple):
    measured: Measured
    grad_norm: Array
    lr: Array | None  # None if the optimizer keeps its rate to itself
    loss_scale: Array
    skipped: Array
    overflow: Array  # [parameter], of those that train, in the order of their declaration
    checksum: Array | None = None  # under `exact`: of the weights and the optimizer's state after the step


def gradients(
    model: Sharded, params: Arrays, frozen: Arrays, scale: LossScale, seed: Array, step: Array, batch: Batch
) -> tuple[Arrays, Measured]:
    """The gradient of the mean loss over the global batch."""
    weights = model.cast(params, frozen)
    sums, means, statistics = model.accumulate(weights, batch, noise.fold(0, seed, step), scale)
    mean_gradients = model.accumulator.finish(sums, scale)  # the one psum, and then the division

    means = model.over_replicas(means)
    loss = means.pop("loss")
    peaks, totals = model.by_layer(statistics)
    statistics = Statistics(peaks, {name: loss._replace(total=total).value for name, total in totals.items()})
    counts = None
    if "tokens" in means:
        counts = {"tokens": means.pop("tokens").total, "target_tokens": means["token_accuracy"].count}
    metrics = {name: mean.value for name, mean in means.items()}
    return mean_gradients, Measured(loss.value, metrics, statistics, loss.count != 0, counts)


def update(
    optimizer: Optimizer, clip_norm: float, state: State, grads: Arrays, squares: Array, measured: Measured
) -> tuple[State, Report]:
    """Applies the gradient, or skips it on every device if any part of it on any device is not finite.

    A batch with no targets changes no weight either: momentum and decay would still move them. Nor does one that
    is above the state's `ceilings`.
    `squares` is each parameter's sum of squared gradients.
    """
    norm = jnp.sqrt(squares.sum())
    finite = all_finite((norm, measured.loss))
    if clip_norm:
        grads = optax.tree.scale(clip_norm / jnp.maximum(norm, clip_norm), grads)

    rate = optimizer.rate(state.updates - state.inherited_updates)
    updated = optimizer.update(grads, state.optimizer, state.params, rate, measured.loss)
    applied = finite & measured.has_targets & (jnp.stack([measured.loss, norm]) <= state.ceilings).all()
    params, optimizer_state = optax.tree.where(applied, updated, (state.params, state.optimizer))

    report = Report(measured, norm, rate, state.scale.scale, ~finite, ~jnp.isfinite(squares))
    state = state._replace(
        params=params,
        optimizer=optimizer_state,
        scale=state.scale.update(finite),
        step=state.step + 1,
        updates=state.updates + applied.astype(jnp.int32),
    )
    return state, report
