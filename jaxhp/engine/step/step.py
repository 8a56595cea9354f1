"""The training step: `gradients` on each device, inside `shard_map`, and then `update` on the sharded arrays."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxhp.core.batches import Batch
from jaxhp.core.metrics import require_metric_names
from jaxhp.core.precision.finite import all_finite
from jaxhp.core.precision.loss_scale import LossScale
from jaxhp.core.weights import Arrays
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
    frozen: Arrays  # the parameters that do not train, in stored form: in their compute dtypes, or quantised
    ceilings: Array  # of the loss and the gradient norm: a step that is above either is skipped
    inherited_steps: Array  # those of `step` that are from before a fork
    average: Arrays  # of `params` over the steps, if the run keeps one
    second: Arrays  # as `frozen`, those that only a reference or a teacher has

    @property
    def steps_done(self) -> Array:
        """The steps of this run, as its metrics count them."""
        return self.step - self.inherited_steps


# From the state before an update, and the parameters and the optimizer's state after it, to the new average.
Averaging = Callable[[State, Arrays, optax.OptState], Arrays]


def moving_average(decay: float) -> Averaging:
    """An exponential one of the weights after each update, in which those before step 1 have no part."""

    def averaged(state: State, params: Arrays, _: optax.OptState) -> Arrays:
        share = (1 - decay) / -jnp.expm1(math.log(decay) * (state.updates + 1).astype(jnp.float32))
        return optax.incremental_update(params, state.average, share)

    return averaged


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
    model: Sharded,
    params: Arrays,
    frozen: Arrays,
    second: Arrays,
    scale: LossScale,
    seed: Array,
    number: Array,
    batch: Batch,
) -> tuple[Arrays, Measured]:
    """The gradient of the mean loss over the global batch. `seed` is the step's own."""
    weights = model.cast(params, frozen)
    sums, means, statistics = model.accumulate(
        weights, model.cast_second(weights, frozen, second), batch, seed, number, scale
    )
    mean_gradients = model.accumulator.finish(sums, scale)  # the one psum, and then the division

    means, statistics = model.over_replicas(means), model.by_layer(statistics)
    loss, tokens = means.pop("loss"), means.pop("tokens", None)
    counts = tokens and {"tokens": tokens[0], "target_tokens": tokens[1]}
    require_metric_names([*statistics.sums, *means], taken=tuple(counts or ()))
    require_metric_names(means, taken=tuple(statistics.sums))
    metrics = {name: jnp.where(mean.count == 0, jnp.nan, mean.value) for name, mean in means.items()}
    return mean_gradients, Measured(loss.value, metrics, statistics, loss.count != 0, counts)  # type: ignore[arg-type]


def update(
    optimizer: Optimizer,
    clip_norm: float,
    averaging: Averaging | None,
    state: State,
    grads: Arrays,
    squares: Array,
    measured: Measured,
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

    if averaging:
        state = state._replace(average=optax.tree.where(applied, averaging(state, *updated), state.average))

    report = Report(measured, norm, rate, state.scale.scale, ~finite, ~jnp.isfinite(squares))
    state = state._replace(
        params=params,
        optimizer=optimizer_state,
        scale=state.scale.update(finite),
        step=state.step + 1,
        updates=state.updates + applied.astype(jnp.int32),
    )
    return state, report
