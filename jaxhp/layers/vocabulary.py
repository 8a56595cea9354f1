"""The embeddings, with the vocabulary split over `pipe` and `tensor`."""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxhp.base.config.layout import Layout
from jaxhp.base.errors import InputError
from jaxhp.core.call import Call
from jaxhp.core.parameters import Layer, declare, shard_length
from jaxhp.core.spmd import collectives as c
from jaxhp.core.weights import Weight, lookup
from jaxhp.layers.dense import INIT_STD

# What LoRA's changes to a table's rows are multiplied by. They must go much further than its adapters, at one rate.
ROWS_SCALE = 8.0
# Each chunk reads the table and adds to its whole gradient, so a chunk should have many times the table's entries.
# Within these bounds on its logits, it has up to that many.
CHUNK_TABLES, LEAST_CHUNK_LOGITS, MOST_CHUNK_LOGITS = 24, 2**25, 2**30


class PositionEmbedding(Layer):
    """A learned vector for each position in a document, for a `Model`.

    Args:
      positions: their number.
      width: the size of each.
      std: their initial deviation.
      rngs: draws them. Without it, the layer has values only in a run.
    """

    def __init__(self, positions: int, width: int, *, std: float = INIT_STD, rngs: nnx.Rngs | None = None) -> None:
        self.embedding = declare(0.0, std, rngs, position=positions, width=width)
        self.positions = positions

    def __call__(self, call: Call) -> Array:
        """Float32 `[example or 1, position, width]`, to add to the stream."""
        if call.length > self.positions:
            raise InputError(f"the model has {self.positions} positions, but is given {call.length} tokens.")
        return lookup(self.weight(self.embedding), call.positions)


class TokenEmbedding(Layer):
    """A table of tokens for a `Model`, whose rows are split over `pipe` and `tensor`. `Logits` takes one too.

    Args:
      vocab: the number of rows. Each device holds a run of them, and the last runs may end in padding.
      width: the size of each.
      padding_token: as in PyTorch, looking it up gives its row no gradient.
      std, rngs: as for `PositionEmbedding`.
    """

    def __init__(
        self,
        vocab: int,
        width: int,
        *,
        padding_token: int | None = None,
        std: float = INIT_STD,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.embedding = declare(0.0, std, rngs, vocab=vocab, width=width)
        self.vocab, self.width, self.padding_token = vocab, width, padding_token
        self.lora_tokens: tuple[int, ...] = ()

    def add_adapter(self, tokens: Sequence[int]) -> None:
        """The rows of these tokens then train, though the table is frozen."""
        if max(tokens) >= self.vocab:
            raise InputError(f"lora.tokens has {max(tokens)}, but the model's ids end at {self.vocab - 1}.")
        self.lora_rows = declare(token=len(tokens), width=self.width)
        self.lora_tokens = tuple(tokens)

    def has_loops(self, layout: Layout, length: int, training: bool) -> bool:
        rows = shard_length("vocab", math.ceil(self.vocab / (layout.mesh.pipe * layout.mesh.tensor)))
        return loss_chunks(layout.micro_tokens(length), rows, self.width) > 1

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

    def __call__(self, tokens: Array, call: Call) -> Array:
        """From `[example, position]` to the float32 stream."""
        table = self.table
        rows = lookup(table, tokens - first_row(table.value))
        if self.padding_token is not None:
            rows = jnp.where((tokens == self.padding_token)[..., None], lax.stop_gradient(rows), rows)
        return call.residual.leave_vocab(rows.astype(table.dtype)).astype(jnp.float32)


def first_row(table: Array) -> Array | int:
    """The token that this device's part of the table begins with."""
    return c.index(c.VOCAB) * len(table)


def loss_chunks(tokens: int, rows: int, width: int) -> int:
    """How many parts a microbatch's logits are computed in, where a device holds `rows` of the vocabulary."""
    logits = min(max(CHUNK_TABLES * rows * width, LEAST_CHUNK_LOGITS), MOST_CHUNK_LOGITS)
    needed = math.ceil(tokens * rows / logits)
    return 1 << (needed - 1).bit_length()  # a power of two is likely to divide the tokens
