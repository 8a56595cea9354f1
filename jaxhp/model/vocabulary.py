"""The embeddings, with the vocabulary split over `pipe` and `tensor`."""

import jax.numpy as jnp
from jax import Array

from jaxhp.model.layers import INIT_STD, Layer, declare
from jaxhp.parallel import collectives as c
from jaxhp.parallel.tensor import Stream
from jaxhp.parallel.weights import Weight, lookup


class PositionEmbedding(Layer):
    def __init__(self, positions: int, width: int) -> None:
        self.embedding = declare(std=INIT_STD, position=positions, width=width)

    def __call__(self, positions: Array) -> Array:
        return lookup(self.weight(self.embedding), positions)


class TokenEmbedding(Layer):
    """Each device holds a run of rows. The last runs may end in padding."""

    def __init__(self, vocab: int, width: int) -> None:
        self.embedding = declare(std=INIT_STD, vocab=vocab, width=width)

    @property
    def table(self) -> Weight:
        return self.weight(self.embedding)

    def __call__(self, tokens: Array, stream: Stream) -> Array:
        rows = lookup(self.table, tokens - first_row(self.table.value))
        return stream.leave_vocab(rows.astype(self.table.dtype)).astype(jnp.float32)


def first_row(table: Array) -> Array | int:
    """The token that this device's part of the table begins with."""
    return c.index(c.VOCAB) * len(table)
