"""The scratch memory of cuDNN's backward pass, and how attention is cut into calls to keep it small.

cuDNN states its workspace only on a GPU, so these sizes follow from its frontend's source. None has been measured.
"""

from typing import NamedTuple

import jax

from jaxhp.base.arithmetic import divisors, round_up
from jaxhp.core.batches import MOST_DOCUMENTS

MOST_BYTES = 3 * 2**30  # for one call. Smaller calls would leave a GPU's cores without work
# Before that, JAX scales the packed keys' offsets by the queries' number of heads, so the two must be equal.
PACKS_GROUPED_KEYS = jax.__version_info__ >= (0, 11, 2)


class Call(NamedTuple):
    """One call of cuDNN's attention."""

    sequences: int
    length: int
    key_heads: int
    group: int  # query heads for each key head
    channels: int
    packed: bool  # with separate documents
    deterministic: bool

    @property
    def workspace(self) -> int:
        """In bytes. XLA has cuDNN make room for each document that a sequence might have, at the sequence's length."""
        rows = self.sequences * (MOST_DOCUMENTS if self.packed else 1) * self.key_heads * self.group * self.length
        # For each query: its scores' gradient in half precision, or else a float32 sum for its own gradient.
        for_query = 2 * round_up(self.length, 64) if self.deterministic else 4 * self.channels
        for_group = 2 * 2 * self.channels if self.group > 1 else 0  # a key's and a value's gradient for each head
        return rows * (for_query + for_group)

    def with_repeated_keys(self) -> "Call":
        """The same, with a key for each query head if JAX needs that, or if one group is too much for a call."""
        if (self.packed and not PACKS_GROUPED_KEYS) or self._replace(sequences=1, key_heads=1).workspace > MOST_BYTES:
            return self._replace(key_heads=self.key_heads * self.group, group=1)
        return self

    def part(self) -> "Call":
        """The largest equal part of it that stays within `MOST_BYTES`, or else the smallest that there is."""
        whole = self.with_repeated_keys()
        parts = [whole._replace(sequences=count) for count in reversed(divisors(whole.sequences))]
        parts += [whole._replace(sequences=1, key_heads=count) for count in reversed(divisors(whole.key_heads))]
        return next((part for part in parts if part.workspace <= MOST_BYTES), parts[-1])
