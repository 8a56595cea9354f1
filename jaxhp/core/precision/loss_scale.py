"""The loss scale (Micikevicius et al., 2018, "Mixed Precision Training"), as a pytree."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxhp.base.errors import InputError
from jaxhp.core.precision.finite import all_true, portable, spans_meshes
from jaxhp.core.precision.pytrees import PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LossScale:
    """A loss scale and its counters. Make one with `LossScale.create`.

    A loss summed over its items is multiplied by `scale / unit`. The unit stands in for the division by the batch
    that has not happened yet: it keeps scales in their familiar range and depends on no layout.

    It is an immutable pytree: pass it into a jitted step, and return the one that `update` gives.

    Attributes:
      scale: the present scale, in float32.
      clean: the finite steps since the scale last grew or a step overflowed.
      overflows: the overflows in a row since the scale last fell.
      mode, minimum, maximum, growth_interval, hysteresis, unit: as given to `create`.

    Example:
      >>> scale = jaxhp.LossScale.create(unit=1)
      >>> scaled = jax.grad(lambda w: scale.apply(w * w))(3.0)
      >>> gradient = scale.unscale(scaled)
      >>> scale = scale.update(jaxhp.all_finite(gradient))
      >>> float(gradient), int(scale.clean)
      (6.0, 1)
    """

    scale: PyTree  # these three are the leaves: NumPy's scalars at first, and JAX's after a step
    clean: PyTree
    overflows: PyTree
    mode: str = jax.tree.static(default="dynamic")
    minimum: float = jax.tree.static(default=2.0**4)
    maximum: float = jax.tree.static(default=2.0**24)
    growth_interval: int = jax.tree.static(default=1000)
    hysteresis: int = jax.tree.static(default=1)
    unit: float = jax.tree.static(default=1024.0)

    @classmethod
    def create(
        cls,
        mode: str = "dynamic",
        *,
        initial: float = 2.0**15,
        minimum: float = 2.0**4,
        maximum: float = 2.0**24,
        growth_interval: int = 1000,
        hysteresis: int = 1,
        unit: float = 1024.0,
    ) -> "LossScale":
        """Makes a loss scale with its counters at zero.

        Args:
          mode: `dynamic` adapts the scale, `static` keeps it, and `off` multiplies by 1.
          initial: the first scale.
          minimum: a dynamic scale never falls below this.
          maximum: a dynamic scale never grows beyond this.
          growth_interval: the finite steps in a row after which the scale doubles.
          hysteresis: the overflows in a row after which it halves.
          unit: the loss is multiplied by `scale / unit`. Pass 1 if the loss is already a mean.

        Returns:
          The loss scale for the first step.

        Raises:
          InputError: the mode is unknown, or a number is out of range.
        """
        if mode not in ("dynamic", "static", "off"):
            raise InputError(f"the loss scale's mode is {mode!r}, but must be 'dynamic', 'static' or 'off'.")
        if not (min(initial, minimum, unit) > 0 and min(growth_interval, hysteresis) >= 1):
            raise InputError("a loss scale's initial, minimum and unit must be positive, and its intervals 1 or more.")
        if mode == "dynamic" and not minimum <= initial <= maximum:
            raise InputError(f"the initial loss scale is {initial:g}, but must lie from {minimum:g} to {maximum:g}.")
        if mode == "off":
            initial = unit = 1.0
        return cls(
            np.float32(initial), np.int32(0), np.int32(0), mode, minimum, maximum, growth_interval, hysteresis, unit
        )

    @property
    def factor(self) -> jax.Array:
        """What the loss is multiplied by: `scale / unit`."""
        return portable(self.scale) / np.float32(self.unit)

    def apply(self, loss: ArrayLike) -> jax.Array:
        """Returns `loss * factor` in float32. Differentiate this in place of the loss."""
        return jnp.asarray(loss, jnp.float32) * self.factor

    def unscale(self, gradients: PyTree, count: ArrayLike = 1) -> PyTree:
        """Undoes `apply` on the gradients, and turns their sum into a mean.

        Args:
          gradients: a pytree of gradients of the scaled loss. Each array stays on its devices.
          count: the number of items that the loss is a sum over. 0 is taken as 1.

        Returns:
          `gradients / (factor * count)`, in float32.

        Raises:
          InputError: two of the arrays live on meshes that share only some of their devices.
        """
        spans_meshes(gradients)  # for its check
        total = jnp.asarray(portable(count), jnp.float32)
        inverse = 1 / (self.factor * jnp.where(total == 0, 1, total))
        return jax.tree.map(lambda leaf: leaf.astype(jnp.float32) * inverse, gradients)

    def update(self, finite: PyTree) -> "LossScale":
        """Counts one step, and adapts a dynamic scale.

        The scale doubles after `growth_interval` finite steps in a row, and halves after `hysteresis` overflows in a
        row.

        Args:
          finite: what `all_finite` said of the step's gradients, or a pytree of such, as one from each sub-mesh.

        Returns:
          The loss scale for the next step.
        """
        if self.mode != "dynamic":
            return self
        finite, scale, clean, overflows = map(portable, (all_true(finite), self.scale, self.clean, self.overflows))
        clean = jnp.where(finite, clean + 1, 0)
        overflows = jnp.where(finite, 0, overflows + 1)
        grow = clean >= self.growth_interval
        shrink = overflows >= self.hysteresis
        scale = jnp.where(grow, scale * 2, jnp.where(shrink, scale / 2, scale))
        return replace(
            self,
            scale=jnp.clip(scale, self.minimum, self.maximum),
            clean=jnp.where(grow, 0, clean),
            overflows=jnp.where(shrink, 0, overflows),
        )
