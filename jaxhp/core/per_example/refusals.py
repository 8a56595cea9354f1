"""What no layout could train rightly, found by tracing a model that has no weights."""

from collections.abc import Callable

import jax
from flax import errors, nnx
from jax import Array

from jaxhp.base.errors import InputError, first_line
from jaxhp.core.batches import Example
from jaxhp.core.parameters import by_name, parameters
from jaxhp.core.per_example.expressions import numbered
from jaxhp.core.per_example.template import Template
from jaxhp.core.weights import Arrays

WHY_STATELESS = (
    "What it would hold then depends on which examples share a device, so the layout would change the run. "
    "Use a norm with no running statistics, such as GroupNorm or LayerNorm, or freeze them with "
    "use_running_average=True."
)


def require_stateless(model: nnx.Module, call: Callable[[nnx.Module, Example], object], example: Example) -> None:
    """Refuses a model of which `call(model, example)` changes any variable but a random key."""

    def values(module: nnx.Module) -> dict[str, list[Array]]:
        state = nnx.state(module, nnx.Not(nnx.RngState))
        return {name: jax.tree.leaves(leaf) for name, (_, leaf) in by_name(state).items()}

    def before_and_after(params: Arrays, example: Example) -> dict[str, tuple[list[Array], list[Array]]]:
        module = Template(model).filled(params, 0, training=True)
        before = values(module)
        call(module, example)
        after = values(module)
        return {name: (before[name], after.get(name, [])) for name in before}

    try:
        variables = numbered(before_and_after, parameters(model), example)
    except errors.ModifyScopeVariableError as error:  # Linen's word for it
        cause = first_line(error).partition(" because")[0]
        raise InputError(f"the model changes a variable when it is called ({cause}). {WHY_STATELESS}") from None
    for name, (before, after) in variables.items():
        if before != after:
            raise InputError(f"the model changes its {name} when it is called. {WHY_STATELESS}")
