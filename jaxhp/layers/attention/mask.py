"""Which keys a query may attend to."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import Array


@dataclass(frozen=True)
class Mask:
    """Causal, and within a document and a sliding window if there are any. So a query's keys are always one run.

    Attributes:
      positions: int32 `[batch, position]`: each token's position in its document. None if documents are not separate.
      window: the latest tokens that a token attends to, itself included. None for all.
    """

    positions: Array | None = None
    window: int | None = None

    def within(self, length: int) -> "Mask":
        """The same for a sequence of that length, without a window that would hide nothing."""
        return self if self.window and self.window < length else replace(self, window=None)

    def document_starts(self) -> Array | None:
        """The place in the sequence of the first token of each token's document: `[batch, position]`."""
        return None if self.positions is None else jnp.arange(self.positions.shape[1])[None] - self.positions

    def first_keys(self, queries: Array) -> Array | None:
        """The earliest key of each of the `queries`, as `[batch or 1, position]`. None if it is always the first."""
        starts = self.document_starts()
        if self.window is None:
            return starts
        in_window = (queries - self.window + 1)[None]
        return in_window if starts is None else jnp.maximum(starts, in_window)
