"""The delayed scale: sum in float32, reduce once, and only then divide."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxhp.errors import InputError
from jaxhp.parallel.collectives import mark_varying, varying_axes
from jaxhp.precision.loss_scale import LossScale

_NEVER = 2**31 - 1


def spec_axes(spec: PartitionSpec) -> tuple[str, ...]:
    """The mesh axes that a spec splits an array over."""
    return tuple(jax.tree.leaves(tuple(spec)))


def _update(steps: optax.MultiSteps, sums: Any, state: optax.MultiStepsState) -> Any:
    with jax.numpy_dtype_promotion("standard"):  # MultiSteps multiplies by a boolean
        return steps.update(sums, state)


@dataclass(frozen=True)
class Accumulator:
    """Turns microbatch gradients of summed losses into the gradient of the global mean, with `optax.MultiSteps`.

    Attributes:
      axes: the `shard_map` axes that split the batch; none under plain `jit`.
      specs: a tree, or tree prefix, of the parameters' `PartitionSpec`s. A gradient is not reduced over an axis that
        its parameter is split over, since each device there owns different weights.
      scatter: a like tree of specs for the result, where it should be reduce-scattered, as in ZeRO 1.
    """

    axes: str | Sequence[str] | None = None
    specs: Any = None
    scatter: Any = None

    def local(self, params: Any) -> Any:
        """Marks `params` as this device's own. Differentiate these, or JAX reduces on every microbatch."""
        return jax.tree.map(lambda leaf: mark_varying(leaf, self._names), params)

    def init(self, params: Any) -> optax.MultiStepsState:
        """An empty sum. Start each step with a new one: MultiSteps cannot clear an infinity."""
        return self._steps(_NEVER, None).init(self._float32(self.local(params), 0))

    def add(self, state: optax.MultiStepsState, gradients: Any, count: ArrayLike) -> optax.MultiStepsState:
        """Adds the gradients of a loss that is a sum over `count` items. No device talks to another."""
        if all(varying_axes(lax.axis_index(axis)) for axis in self._names):  # unless `check_vma` is off
            for path, leaf in jax.tree.leaves_with_path(gradients):
                if reduced := [axis for axis in self._names if axis not in varying_axes(leaf)]:
                    raise InputError(
                        f"the gradient {jax.tree_util.keystr(path)} is already summed over {reduced}, so it would "
                        "be counted many times. Differentiate with respect to accumulator.local(params)."
                    )
        # MultiSteps multiplies its sum by zero if the window ends, and else by one. Shown a constant mini-step, the
        # compiler sees that it is one, and can then add a gradient to the sum inside the product that computes it.
        first = state._replace(mini_step=jnp.zeros_like(state.mini_step))
        _, added = _update(self._steps(_NEVER, None), self._float32(gradients, count), first)
        return added._replace(mini_step=state.mini_step + 1)

    def finish(self, state: optax.MultiStepsState, loss_scale: LossScale | None = None) -> Any:
        """The one psum, then the division by the global count and the loss scale. Returns float32 gradients."""
        # MultiSteps runs its inner optimizer on a window's last mini-step, so add zeros in a window of one.
        last = state._replace(mini_step=jnp.zeros_like(state.mini_step))
        (gradients, _), _ = _update(self._steps(1, loss_scale), jax.tree.map(jnp.zeros_like, state.acc_grads), last)
        return gradients

    @property
    def _names(self) -> tuple[str, ...]:
        if self.axes is None and (present := jax.sharding.get_abstract_mesh().manual_axes):
            raise InputError(f"inside shard_map, tell the Accumulator which of the axes {present} split the batch.")
        return (self.axes,) if isinstance(self.axes, str) else tuple(self.axes or ())

    def _float32(self, gradients: Any, count: ArrayLike) -> tuple[Any, Array]:
        # MultiSteps casts its sum to the dtype of what it is given.
        total = mark_varying(jnp.asarray(count, jnp.float32), self._names)
        return jax.tree.map(lambda leaf: leaf.astype(jnp.float32), gradients), total

    def _steps(self, window: ArrayLike, loss_scale: LossScale | None) -> optax.MultiSteps:
        def reduce_then_divide(sums: Any, _: Any) -> Any:
            gradients, count = sums
            specs, scatter = (
                jax.tree.broadcast(PartitionSpec() if tree is None else tree, gradients)
                for tree in (self.specs, self.scatter)
            )
            gradients, count = jax.tree.map(self._reduce, gradients, specs, scatter), lax.psum(count, self._names)
            return (loss_scale or LossScale.create("off")).unscale(gradients, count), count

        # In `add` nobody reads the inner result, so the compiler drops its psum.
        inner = optax.stateless(reduce_then_divide)
        return optax.MultiSteps(inner, lambda _: jnp.asarray(window, jnp.int32), use_grad_mean=False)

    def _reduce(self, gradient: Array, spec: PartitionSpec, scatter: PartitionSpec) -> Array:
        axes = [axis for axis in self._names if axis not in spec_axes(spec)]
        for dim, names in enumerate(scatter):
            for axis in [axis for axis in jax.tree.leaves(names) if axis in axes]:
                gradient = lax.psum_scatter(gradient, axis, scatter_dimension=dim, tiled=True)
                axes.remove(axis)
        return lax.psum(gradient, tuple(axes))
