"""Calling a user's `loss(model, example)`, and reading what it returns."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.interpreters import partial_eval
from jax.typing import ArrayLike

from jaxhp.base.errors import InputError
from jaxhp.core.batches import Example, describe
from jaxhp.core.metrics import Max, Mean, Means, Metric, require_metric_names
from jaxhp.core.parameters import parameters
from jaxhp.core.per_example.template import Template
from jaxhp.core.weights import Arrays

Loss = Callable[..., Any]  # see `means_in`


class Stepped(NamedTuple):
    example: Example
    step: Any


def called(loss: Loss, model: nnx.Module, stepped: Stepped) -> Any:
    """A loss that has an argument `step` is given the step's number, unless that is bound."""
    wanted = "step" not in getattr(loss, "keywords", ()) and inspect.signature(loss).parameters.get("step")
    if wanted and wanted.default is not wanted.empty:
        raise InputError(
            "loss has an argument `step` with a default. Drop that to be given the step's number, or rename it."
        )
    more = {"step": stepped.step} if wanted else {}
    try:
        return loss(model, stepped.example, **more)
    except (TypeError, ValueError, IndexError, KeyError) as error:
        error.add_note(
            f"jaxhp calls the loss on one example, with no batch dimension: {describe(stepped.example):.300}"
        )
        raise


def means_of(loss: Loss, model: nnx.Module, stepped: Stepped) -> Means:
    return means_in(called(loss, model, stepped))


def means_in(result: Any) -> Means:
    """One example's part in each mean. A loss returns a scalar or `(sum, count)`, and may add a dict of metrics."""
    parts = list(result) if isinstance(result, tuple) else [result]
    metrics = parts.pop() if parts and isinstance(parts[-1], Mapping) else {}
    if len(parts) not in (1, 2):
        raise InputError(
            f"loss returns {result!r:.100}, but must return a scalar, or a summed loss and its count, and then "
            "optionally a dict of metrics."
        )
    require_metric_names(metrics)
    total, count = parts if len(parts) == 2 else (parts[0], 1)
    means = {name: _metric(f"the metric {name}", value) for name, value in metrics.items()}
    return {"loss": Mean(_scalar("the loss", total), jnp.abs(_scalar("the loss's count", count))), **means}


def require_fixed_count(model: nnx.Module, loss: Loss, stepped: Stepped) -> None:
    """The step divides by the count after the backward pass. This also catches `return loss, accuracy`."""

    def count(params: Arrays, stepped: Stepped) -> Array:
        return means_of(loss, Template(model).filled(params, 0, training=True), stepped)["loss"][1]

    params = parameters(model)
    _, is_read = partial_eval.dce_jaxpr(jax.make_jaxpr(count)(params, stepped).jaxpr, [True])
    if any(is_read[: len(params)]):
        raise InputError(
            "loss returns a second number that depends on the model's parameters, but that place is for a count to "
            "divide by, such as that of the real tokens. Return a metric in a dict: `loss, {'accuracy': accuracy}`."
        )


def _metric(what: str, value: Any) -> Metric:
    """A plain pair is a sum and its count, as it is for the loss."""
    kind, parts = Max if isinstance(value, Max) else Mean, value if isinstance(value, tuple) else (value, 1)
    if len(parts) != 2:
        raise InputError(f"{what} is a tuple of {len(parts)}, but must be one number, or a sum and its count.")
    return kind(*(_scalar(what, part) for part in parts))


def _scalar(what: str, value: ArrayLike) -> Array:
    is_numeric = isinstance(value, Array | np.ndarray | np.generic | int | float)
    if not is_numeric or jnp.size(value) != 1:
        found = f"has the shape {jnp.shape(value)}" if is_numeric else f"is {value!r:.60}"
        raise InputError(f"{what} {found}, but must be one number. The loss is called on one example at a time.")
    return jnp.asarray(value).astype(jnp.float32).reshape(())
