"""The embeddings, with the vocabulary split over `pipe` and `tensor`."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxhp.core.parameters import declare
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd.tensor import Residual
from jaxhp.core.weights import Weight, lookup
from jaxhp.layers.dense import INIT_STD, Layer

# What LoRA's changes to a table's rows are multiplied by. They must go much further than its adapters, at one rate.
ROWS_SCALE = 8.0


class PositionEmbedding(Layer):
    def __init__(self, positions: int, width: int) -> None:
        self.embedding = declare(std=INIT_STD, position=positions, width=width)

    def __call__(self, positions: Array) -> Array:
        return lookup(self.weight(self.embedding), positions)


class TokenEmbedding(Layer):
    """Each device holds a run of rows. The last runs may end in padding.

    As in PyTorch, looking up the `padding_token` gives its row no gradient.
    """

    def __init__(self, vocab: int, width: int, padding_token: int | None = None) -> None:
        self.embedding = declare(std=INIT_STD, vocab=vocab, width=width)
        self.padding_token = padding_token
        self.lora_tokens: tuple[int, ...] = ()

    def add_adapter(self, tokens: Sequence[int]) -> None:
        """The rows of these tokens then train, though the table is frozen."""
        self.lora_rows = declare(token=len(tokens), width=self.embedding.get_metadata()["declared"].shape[1])
        self.lora_tokens = tuple(tokens)

    @property
    def table(self) -> Weight:
        """With an adapter it is in effect `embedding.at[lora_tokens].add(ROWS_SCALE * lora_rows)`."""
        if not self.lora_tokens:
            return self.weight(self.embedding)
        table, rows = self.weight(self.embedding).whole(), self.weight(self.lora_rows).whole()
        places = np.array(self.lora_tokens) - first_row(table.value)

        def added(to: Array, change: Array) -> Array:
            change = ROWS_SCALE * c.vary(change, c.VOCAB).astype(to.dtype)
            return to.at[places].add(change, mode="drop", wrap_negative_indices=False, unique_indices=True)

        value = added(table.value, lax.stop_gradient(rows.value))
        if rows.master is None:
            return replace(table, value=value)
        # A master is never read. This one only hands those rows of the table's gradient on.
        master = added(jnp.zeros_like(table.value, rows.master.dtype), rows.master)
        return Weight(value, master, replace(table.use, gradient=rows.use.gradient))

    def __call__(self, tokens: Array, residual: Residual) -> Array:
        table = self.table
        rows = lookup(table, tokens - first_row(table.value))
        if self.padding_token is not None:
            rows = jnp.where((tokens == self.padding_token)[..., None], lax.stop_gradient(rows), rows)
        return residual.leave_vocab(rows.astype(table.dtype)).astype(jnp.float32)


def first_row(table: Array) -> Array | int:
    """The token that this device's part of the table begins with."""
    return c.index(c.VOCAB) * len(table)
