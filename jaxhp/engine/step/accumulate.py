"""The delayed scale: sum in float32, reduce once, and only then divide."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxhp.base.errors import InputError
from jaxhp.core.precision.loss_scale import LossScale
from jaxhp.core.precision.pytrees import PyTree
from jaxhp.core.spmd.collectives import mark_varying, varying_axes

_NEVER = 2**31 - 1  # a window of mini-steps so long that it does not end


def spec_axes(spec: PartitionSpec) -> tuple[str, ...]:
    """The mesh axes that a spec splits an array over."""
    return tuple(jax.tree.leaves(tuple(spec)))


def _update(
    steps: optax.MultiSteps, sums: PyTree, state: optax.MultiStepsState
) -> tuple[PyTree, optax.MultiStepsState]:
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

    Example:
      >>> accumulator = jaxhp.Accumulator()  # inside `shard_map`, Accumulator("data")
      >>> params = jnp.float32(2)
      >>> state = accumulator.init(params)
      >>> for x in jnp.array([1.0, 2.0]), jnp.array([6.0]):  # microbatches
      ...     gradients = jax.grad(lambda w: (w * x).sum())(accumulator.local(params))
      ...     state = accumulator.add(state, gradients, count=len(x))
      >>> float(accumulator.finish(state))
      3.0
    """

    axes: str | Sequence[str] | None = None
    specs: PyTree = None
    scatter: PyTree = None

    def local(self, params: PyTree) -> PyTree:
        """Marks `params` as varying over `axes` (`lax.pcast`), so that `grad` adds no psum of its own.

        Args:
          params: a pytree of parameters.

        Returns:
          The same values. Differentiate with respect to these.

        Raises:
          InputError: this is inside `shard_map`, and `axes` was not given. The other methods raise that too.
        """
        return jax.tree.map(lambda leaf: mark_varying(leaf, self._names), params)

    def init(self, params: PyTree) -> optax.MultiStepsState:
        """Starts a sum. Start each step with a new one: MultiSteps clears its sum by multiplying it by zero, which
        leaves NaN after an overflow.

        Args:
          params: a pytree with the gradients' structure and shapes.

        Returns:
          A state that holds float32 zeros and a count of zero.
        """
        return self._steps(_NEVER, None).init(self._float32(self.local(params), 0))

    def add(self, state: optax.MultiStepsState, gradients: PyTree, count: ArrayLike) -> optax.MultiStepsState:
        """Adds one microbatch to this device's sum. No device talks to another.

        Args:
          state: from `init`, or from the last `add`.
          gradients: of a loss that is a sum over the microbatch's items, with respect to `local(params)`.
          count: the number of those items on this device.

        Returns:
          The new state.

        Raises:
          InputError: a gradient is already summed over `axes`, because it was not taken with respect to `local`.
        """
        if all(varying_axes(lax.axis_index(axis)) for axis in self._names):  # unless `check_vma` is off
            for path, leaf in jax.tree.leaves_with_path(gradients):
                if reduced := [axis for axis in self._names if axis not in varying_axes(leaf)]:
                    raise InputError(
                        f"the gradient {jax.tree_util.keystr(path)} is already summed over {reduced}, so it would "
                        "be counted many times. Differentiate with respect to accumulator.local(params)."
                    )
        # MultiSteps multiplies its sum by 0 when a window ends, and otherwise by 1. With a constant `mini_step` the
        # compiler knows that the factor is 1, and can fuse the addition into the product that computes the gradient.
        first = state._replace(mini_step=jnp.zeros_like(state.mini_step))
        _, added = _update(self._steps(_NEVER, None), self._float32(gradients, count), first)
        return added._replace(mini_step=state.mini_step + 1)

    def finish(self, state: optax.MultiStepsState, loss_scale: LossScale | None = None) -> PyTree:
        """Sums over the devices with one psum, and only then divides by the global count and the loss scale.

        Args:
          state: from the last `add`.
          loss_scale: the one that was applied to the losses, if any.

        Returns:
          The gradients of the mean loss over all items on all devices, in float32.
        """
        # MultiSteps runs its inner optimizer, here the psum, only on the last mini-step of a window. To trigger it,
        # add zeros as the only mini-step of a window of one.
        last = state._replace(mini_step=jnp.zeros_like(state.mini_step))
        (gradients, _), _ = _update(self._steps(1, loss_scale), jax.tree.map(jnp.zeros_like, state.acc_grads), last)
        return gradients

    @property
    def _names(self) -> tuple[str, ...]:
        if self.axes is None and (present := jax.sharding.get_abstract_mesh().manual_axes):
            raise InputError(f"inside shard_map, tell the Accumulator which of the axes {present} split the batch.")
        return (self.axes,) if isinstance(self.axes, str) else tuple(self.axes or ())

    def _float32(self, gradients: PyTree, count: ArrayLike) -> tuple[PyTree, Array]:
        # MultiSteps casts its sum to the dtype of what it is given.
        total = mark_varying(jnp.asarray(count, jnp.float32), self._names)
        return jax.tree.map(lambda leaf: leaf.astype(jnp.float32), gradients), total

    def _steps(self, window: ArrayLike, loss_scale: LossScale | None) -> optax.MultiSteps:
        def reduce_then_divide(sums: PyTree, _: PyTree) -> PyTree:
            gradients, count = sums
            specs, scatter = (
                jax.tree.broadcast(PartitionSpec() if tree is None else tree, gradients)
                for tree in (self.specs, self.scatter)
            )
            gradients = jax.tree.map(self._reduce, gradients, specs, scatter)
            count = lax.psum(count, self._names)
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
