"""Float32 master weights and gradients for half-precision parameters, as Optax transformations."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxhp.base.errors import InputError
from jaxhp.core.precision.pytrees import PyTree


class MasterState(NamedTuple):
    masters: PyTree  # float32 copies of the parameters; None when they are switched off
    inner: optax.OptState


def with_masters(
    optimizer: optax.GradientTransformation, *, master_weights: bool = True, master_gradients: bool = True
) -> optax.GradientTransformationExtraArgs:
    """Gives `optimizer` float32 master weights and gradients, for a model that is decorated at O2.

    Args:
      optimizer: any Optax transformation.
      master_weights: update float32 copies, and set the parameters to their rounded values. Without them an update
        under half a unit in a parameter's last place is lost.
      master_gradients: keep gradients in float32. Without them each is first rounded to its parameter's dtype.

    Returns:
      An Optax transformation. Its `update` needs the parameters, and raises `InputError` without them.

    Example:
      >>> params = jnp.ones(2, jnp.float16)
      >>> optimizer = jaxhp.with_masters(optax.sgd(1e-4))
      >>> state = optimizer.init(params)
      >>> for _ in range(10):  # each update alone is too small for float16
      ...     updates, state = optimizer.update(jnp.ones(2), state, params)
      ...     params = optax.apply_updates(params, updates)
      >>> params
      Array([0.999, 0.999], dtype=float16)
    """
    inner = optax.with_extra_args_support(optimizer)

    def widened(tree: PyTree) -> PyTree:
        return optax.tree.cast(tree, jnp.float32)

    def for_optimizer(params: PyTree) -> PyTree:
        """Casts to the optimizer's one dtype: in float16, Adam's squared gradient would underflow."""
        return widened(params) if master_weights or master_gradients else params

    def init(params: PyTree) -> MasterState:
        masters = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.float32), params) if master_weights else None
        return MasterState(masters, inner.init(for_optimizer(params)))

    def update(gradients: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> tuple[PyTree, MasterState]:
        if params is None:
            raise InputError("with_masters needs the parameters: call update(gradients, state, params).")
        gradients = for_optimizer(gradients if master_gradients else optax.tree.cast_like(gradients, params))
        updates, inner_state = inner.update(
            gradients, state.inner, state.masters if master_weights else for_optimizer(params), **extra
        )
        if not master_weights:
            return updates, MasterState(None, inner_state)
        masters = optax.apply_updates(state.masters, updates)
        rounded = optax.tree.cast_like(masters, params)
        # In float32 the difference is exact, so `apply_updates` lands on the rounded master.
        updates = optax.tree.sub(widened(rounded), widened(params))
        return updates, MasterState(masters, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)
