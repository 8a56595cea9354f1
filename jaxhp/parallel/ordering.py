"""Keeps the collectives inside a loop or a branch from overlapping those around it, on CPU.

XLA's CPU runtime starts a collective once the one before it has been launched. A loop or a branch is launched long
before the collectives inside it are done, so devices can meet in different ones, and swap data or hang. (Seen with
JAX 0.10.2.) It does wait for data, so each phase of a step is made to depend on the results of the phase before.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxhp.parallel.opaque import call_opaque


class Order:
    """One chain of phases, within one loop body. Switched off, it adds nothing to the program."""

    def __init__(self, on: bool) -> None:
        self._on, self._never = on, None

    def done(self, results: Any) -> Any:
        """Whatever passes through `next` from now on waits for `results`."""
        if self._on:
            firsts = [leaf[(0,) * leaf.ndim] for leaf in jax.tree.leaves((results, self._never))]
            self._never = call_opaque(_never, jax.typeof(jnp.zeros((), bool)), *firsts)
        return results

    def next(self, inputs: Any) -> Any:
        if self._never is None:
            return inputs
        return jax.tree.map(lambda leaf: jnp.where(self._never, jnp.zeros_like(leaf), leaf), inputs)

    def run(self, phase: Callable[..., Any], *inputs: Any) -> Any:
        return self.done(phase(*self.next(inputs)))


def _never(*scalars: Array) -> Array:
    """False, on every device alike, for a reason that XLA does not know: no square leaves 2 when divided by 4."""
    count = sum((scalar.astype(jnp.float32) > 0).astype(jnp.uint32) for scalar in scalars)
    # A reduction runs once. Without it XLA copies the whole sum into every kernel that waits, and compiles each copy.
    return (jnp.stack([count, count + 1]) ** 2 % 4 == 2).any()
