"""Tensor and sequence parallelism (Shoeybi et al., 2019; Korthikanti et al., 2022).

The stream, `[batch, position, width]`, is whole on every `tensor` device or, under sequence parallelism, split by
position. Layers whose weights are split work between `enter` and `leave`.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxhp.base.arithmetic import divisors, one_of
from jaxhp.base.errors import InputError
from jaxhp.core.spmd import collectives as c


def require_divisible(what: str, size: int, axis: str = "tensor") -> None:
    if size % c.size(axis):
        raise InputError(
            f"{what} is {size}, but must be a multiple of the mesh's {axis} axis ({c.size(axis)}). "
            f"Make that axis {one_of(divisors(size))}."
        )


@dataclass(frozen=True)
class Residual:
    """How the residual stream lies on the `tensor` axis."""

    by_position: bool = False

    @property
    def parts(self) -> int:
        """How many devices share a sequence's positions."""
        return c.size(("context", "tensor") if self.by_position else "context")

    def own(self, x: Array) -> Array:
        """The inverse of `whole`."""
        return c.own_part(x, "tensor", 1) if self.by_position else x

    def whole(self, x: Array) -> Array:
        """The stream `x` at all of this `context` device's positions, alike on all `tensor` devices."""
        return c.gather(x, "tensor", 1, to="invarying") if self.by_position else x

    def positions(self, length: int) -> Array:
        """The global position of each of the `length` rows that this device's stream holds."""
        return jnp.arange(length) + length * c.index(("context", "tensor") if self.by_position else "context")

    def enter(self, x: Array) -> Array:
        return c.gather(x, "tensor", 1) if self.by_position else c.vary(x, "tensor")

    def leave(self, partial: Array) -> Array:
        return c.psum_scatter(partial, "tensor", 1) if self.by_position else c.psum(partial, "tensor")

    # The vocabulary is split over `pipe` as well. Its links are slow, so in both directions of both methods each
    # device sends only its `tensor` share across them. The share is cut from the flattened array: to cut the
    # width, a GPU would transpose the whole stream.

    def enter_vocab(self, x: Array) -> Array:
        if self.by_position or not c.active("pipe"):
            return self.enter(c.vary(x, "pipe"))
        return c.gather(c.vary(c.own_part(x.ravel(), "tensor", 0), "pipe"), "tensor", 0).reshape(x.shape)

    def leave_vocab(self, partial: Array) -> Array:
        if self.by_position or not c.active("pipe"):
            return c.psum(self.leave(partial), "pipe")
        share = c.psum(c.psum_scatter(partial.ravel(), "tensor", 0), "pipe")
        return c.gather(share, "tensor", 0, to="invarying").reshape(partial.shape)
