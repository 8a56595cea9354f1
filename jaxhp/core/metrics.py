"""Metrics in a form that microbatches and replicas can be joined in, whichever examples each had."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxhp.base.errors import InputError

# What a line of metrics holds whatever the model, besides names that begin with `val_`.
RESERVED = (
    *("step", "loss", "grad_norm", "lr", "loss_scale", "skipped", "overflow", "seconds", "tokens", "examples"),
    *("checksum", "spike", "rolled_back_from", "first_sample", "epoch"),
)


class Mean(NamedTuple):
    """A metric that is logged as the batch's whole `total` over its whole `count`.

    Example:
      >>> metrics = {"accuracy": jaxhp.Mean((is_right & is_real).sum(), is_real.sum())}
    """

    total: Array
    count: Array  # type: ignore[assignment]

    @property
    def value(self) -> Array:
        """Zero if nothing was counted."""
        return self.total / jnp.where(self.count == 0, 1, self.count)


class Max(NamedTuple):
    """A metric that is logged as the batch's largest `value`, of those whose `count` is not 0.

    Example:
      >>> metrics = {"largest_logit": jaxhp.Max(logits.max())}
    """

    value: Any
    count: Any = 1  # type: ignore[assignment]

    def largest(self) -> Array:
        """Along the first dimension. A NaN counts as infinity, since a collective's maximum might lose it."""
        value = jnp.where(jnp.isnan(self.value), jnp.inf, self.value)
        return jnp.where(self.count != 0, value, -jnp.inf).max(0)


Metric = Mean | Max
Means = dict[str, Metric]  # "loss", and any metrics to log


def joined(metric: Metric, present: Array) -> Metric:
    """From one entry for each example to one for all those that are `present`."""
    total, count = (jnp.where(present, jnp.asarray(part, jnp.float32), 0) for part in metric)
    if isinstance(metric, Max):
        return Max(Max(total, count).largest(), count.sum())
    return Mean(total.sum(), count.sum())


def require_metric_names(names: Iterable[object], taken: tuple[str, ...] = ()) -> None:
    """`taken` are the names that are logged besides."""
    for name in names:
        if not isinstance(name, str) or name in RESERVED + taken or name.startswith("val_"):
            raise InputError(
                f"a metric is named {name!r}, but a name must be text, not begin with val_, and be none of those "
                f"that are logged anyway: {', '.join(sorted(RESERVED + taken))}."
            )
