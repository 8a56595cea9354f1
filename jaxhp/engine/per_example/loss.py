"""Calling a user's `loss(model, example)`, and reading what it returns."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxhp.base.errors import InputError
from jaxhp.data.sampling.examples import Example, describe
from jaxhp.engine.pipeline.stages import Mean, Means
from jaxhp.engine.task import require_metric_names

Loss = Callable[[Any, Example], Any]  # see `means_of`


def means_of(loss: Loss, model: nnx.Module, example: Example) -> Means:
    """One example's part in each mean. `loss` returns a scalar or `(sum, count)`, and may add a dict of metrics."""
    try:
        result = loss(model, example)
    except (TypeError, ValueError, IndexError, KeyError) as error:
        error.add_note(f"jaxhp calls the loss on one example, with no batch dimension: {describe(example):.300}")
        raise
    parts = list(result) if isinstance(result, tuple) else [result]
    metrics = parts.pop() if parts and isinstance(parts[-1], Mapping) else {}
    if len(parts) not in (1, 2):
        raise InputError(
            f"loss returns {result!r:.100}, but must return a scalar, or a summed loss and its count, and then "
            "optionally a dict of metrics."
        )
    require_metric_names(metrics)
    total, count = parts if len(parts) == 2 else (parts[0], 1)
    means = {name: Mean(_scalar(f"the metric {name}", value), jnp.float32(1)) for name, value in metrics.items()}
    return {"loss": Mean(_scalar("the loss", total), jnp.abs(_scalar("the loss's count", count))), **means}


def _scalar(what: str, value: ArrayLike) -> Array:
    is_numeric = isinstance(value, Array | np.ndarray | np.generic | int | float)
    if not is_numeric or jnp.size(value) != 1:
        found = f"has the shape {jnp.shape(value)}" if is_numeric else f"is {value!r:.60}"
        raise InputError(f"{what} {found}, but must be one number. The loss is called on one example at a time.")
    return jnp.asarray(value).astype(jnp.float32).reshape(())
