"""Keeps the collectives inside a loop or a branch from overlapping those around it, on CPU.

XLA's CPU runtime starts a collective once the one before it has been launched. A loop or a branch is launched long
before the collectives inside it are done, so devices can meet in different ones, and swap data or hang. (Seen with
JAX 0.10.2.) It does wait for data, so each phase of a step is made to depend on the results of the phase before.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxhp.core.spmd.opaque import apart, barrier, call_opaque, sealed

Tree = TypeVar("Tree")
Turn = Callable[[Tree, Any], tuple[Tree, Any]]  # a loop's body, as for `lax.scan`

_KEEP_LOOP = {"skip-simplify-while-loops_trip-count-one": "true"}  # XLA's name for it


class Order:
    """One chain of phases, within one loop body. Switched off, it adds nothing to the program.

    `gathers` says that using a weight gathers it, as under ZeRO 3, so that weights must wait their turn too.
    """

    def __init__(self, on: bool, gathers: bool = False) -> None:
        self._on, self._gathers = on, gathers
        self._never: Array | None = None

    def loop(self, turn: Turn[Tree], carry: Tree, table: Any) -> tuple[Tree, Any]:
        """`lax.scan`, but with no loop for one turn: on CPU a convolution's gradient is far slower in one."""
        if len(jax.tree.leaves(table)[0]) > 1:
            return lax.scan(turn, carry, table)
        carry, results = turn(carry, jax.tree.map(lambda column: jnp.asarray(column[0]), table))
        return carry, jax.tree.map(lambda leaf: leaf[None], results)

    def begin(self, row: Tree) -> Tree:
        """For what tells one turn of a loop from another."""
        return self.next(row)

    def given(self, inputs: Tree) -> Tree:
        """For what a phase is given from outside the loop."""
        return inputs

    def done(self, results: Tree) -> Tree:
        """Whatever passes through `next` from now on waits for `results`."""
        if self._on and (leaves := jax.tree.leaves((results, self._never))):
            firsts = [leaf[(0,) * leaf.ndim] for leaf in leaves]
            self._never = call_opaque(_never, jax.typeof(jnp.zeros((), bool)), *firsts)
        return results

    def next(self, inputs: Tree) -> Tree:
        """`inputs`, unchanged, but not available before everything that is `done`."""
        never = self._never
        if never is None:
            return inputs
        return jax.tree.map(lambda leaf: jnp.where(never, jnp.zeros_like(leaf), leaf), inputs)

    def next_weights(self, weights: Tree) -> Tree:
        return self.given(self.next(weights) if self._gathers else weights)

    def next_gradients(self, gradients: Tree) -> Tree:
        return gradients

    def run(self, phase: Callable[..., Tree], *inputs: object) -> Tree:
        return self.done(phase(*self.next(inputs)))


class Isolating(Order):
    """Also gives each phase the same kernels on every layout, on every platform, and even when switched off.

    A product and a sum that share a kernel may be rounded once or twice, and any change to the kernel can decide which:
    even the length of an array that it only slices. So a phase is cut off from what surrounds it, and sees nothing
    whose shape or place depends on the number of microbatches.
    """

    _turn: Array | None = None

    def loop(self, turn: Turn[Tree], carry: Tree, table: Any) -> tuple[Tree, Any]:
        """A loop even for one turn. The compiler moves what is constant out of a loop, and otherwise into kernels."""
        length = len(jax.tree.leaves(table)[0])
        # With a spare row, even a single turn's row depends on the turn. If the GPU compiler knew the table it would
        # try to work out each row, and fail at the barrier in `begin`.
        table = apart(jax.tree.map(lambda column: jnp.concatenate([column, column[:1]]), table))

        def counted(carry: tuple[Array, Tree], _: None) -> tuple[tuple[Array, Tree], Any]:
            number, inner = carry
            inner, results = turn(inner, jax.tree.map(lambda column: column[number], table))
            return (number + 1, inner), apart(results)

        (count, carry), results = lax.scan(counted, (jnp.int32(0), carry), length=length)
        # The mark goes on the loop that made `count`, and the barrier keeps it from being dropped as unused.
        return barrier((set_xla_metadata(count, **_KEEP_LOOP), (carry, results)))[1]

    def begin(self, row: Tree) -> Tree:
        row = apart(super().begin(row))
        self._turn = jax.tree.leaves(row)[0]
        return row

    def given(self, inputs: Tree) -> Tree:
        """Tied to the turn, nothing that is computed from them alone is moved out of the loop."""
        return jax.tree.map(lambda leaf: barrier((leaf, self._turn))[0], inputs)

    def done(self, results: Tree) -> Tree:
        return super().done(apart(results))

    def next_gradients(self, gradients: Tree) -> Tree:
        return self.next(sealed(gradients))  # adding them to their sums may send them to other devices


def after(first: Array, then: Array) -> Array:
    """`then`, but on CPU not before `first`. There XLA drops a barrier before it decides what to compute when."""

    def waiting(first: Array, then: Array) -> Array:
        order = Order(on=True)
        order.done(first)
        return order.next(then)

    on_cpu = partial(lax.platform_dependent, cpu=waiting, default=lambda _, then: then)
    return call_opaque(on_cpu, jax.typeof(then), first, then)


def _never(*scalars: Array) -> Array:
    """Always False, since n * n % 4 is 0 or 1, but XLA cannot prove it. A `where` on it only adds a dependency."""
    count = sum((scalar.astype(jnp.float32) > 0).astype(jnp.uint32) for scalar in scalars)
    # A reduction runs once. Without it XLA copies the whole sum into every kernel that waits, and compiles each copy.
    return (jnp.stack([count, count + 1]) ** 2 % 4 == 2).any()
