"""The logits and their cross-entropy, in chunks of tokens, with the vocabulary split over `pipe` and `tensor`."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxhp.config.layout import round_up
from jaxhp.model.vocabulary import first_row
from jaxhp.parallel import collectives as c
from jaxhp.parallel.tensor import Stream
from jaxhp.parallel.weights import Weight, dense, product
from jaxhp.precision.policy import FLOAT32

# Each chunk reads the table and adds to its whole gradient, so a chunk should have many times the table's entries.
# Within these bounds on its logits, it has up to that many.
CHUNK_TABLES, LEAST_CHUNK_LOGITS, MOST_CHUNK_LOGITS = 24, 2**25, 2**30


def loss_chunks(tokens: int, rows: int, width: int) -> int:
    """How many parts a microbatch's logits are computed in, where a device holds `rows` of the vocabulary."""
    logits = min(max(CHUNK_TABLES * rows * width, LEAST_CHUNK_LOGITS), MOST_CHUNK_LOGITS)
    needed = math.ceil(tokens * rows / logits)
    return 1 << (needed - 1).bit_length()  # a power of two is likely to divide the tokens


class Logits(nnx.Module):
    """The output layer, given its table. It has no parameters, so a precision rule on it sets the logits' dtype."""

    def __init__(self, vocab: int, dtype: np.dtype = FLOAT32) -> None:
        self.vocab = vocab  # rows past this are padding, and get no probability
        self.dtype = dtype  # in which the loss stores them. Its softmax is always float32

    def __call__(self, x: Array, table: Weight) -> Array:
        """Float32 `[batch, position, vocab]`, on one device."""
        return dense("btd,vd->btv", x, table, FLOAT32)

    def cross_entropy(self, x: Array, table: Weight, targets: Array, weights: Array, stream: Stream) -> Array:
        """The targets' losses times their weights, summed. Put any loss scale in `weights`: see `_forward`."""
        table = table.whole()
        x = stream.enter_vocab(x.astype(table.dtype))
        chunks = loss_chunks(targets.size, *table.value.shape)
        padding = round_up(targets.size, chunks) - targets.size  # tokens of weight zero

        def chunked(array: Array) -> Array:
            """From `[batch, position, ...]` to `[chunk, token, ...]`."""
            flat = array.reshape(targets.size, *array.shape[2:])
            flat = jnp.pad(flat, [(0, padding)] + [(0, 0)] * (flat.ndim - 1))
            return flat.reshape(chunks, -1, *flat.shape[1:])

        dtype = table.dtype if table.dtype == self.dtype else FLOAT32
        return _cross_entropy(self.vocab, dtype, table, chunked(x), chunked(targets), chunked(weights))


def _chunk(vocab: int, dtype: np.dtype, table: Array, x: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
    """A chunk's loss, and its gradient by this device's logits. Three numbers a token cross the mesh."""
    # Without the barrier XLA may round the target's logit and not those in the sum, and the loss would be wrong.
    stored = lax.optimization_barrier(product("td,vd->tv", x, table, dtype))  # [token, row]
    rows = (first_row(table) + jnp.arange(len(table)))[None]
    logits = stored.astype(FLOAT32)
    if len(table) * c.size(c.VOCAB) > vocab:
        logits = jnp.where(rows < vocab, logits, -jnp.inf)
    top = c.pmax(logits.max(-1, keepdims=True), c.VOCAB)
    total = jnp.exp(logits - top).sum(-1, keepdims=True)

    place = targets[:, None] - first_row(table)
    chosen = jnp.take_along_axis(stored, place.clip(0, len(table) - 1), -1).astype(FLOAT32) - top
    chosen = jnp.where((place >= 0) & (place < len(table)), chosen, 0)  # one device holds each target's row
    total, chosen = c.psum(jnp.stack([total, chosen]), c.VOCAB)

    log_total, weights = jnp.log(total), weights[:, None]
    probabilities = jnp.exp(logits - (top + log_total))
    d_logits = (probabilities - (rows == targets[:, None]).astype(FLOAT32)) * weights
    return ((log_total - chosen) * weights).sum(), d_logits.astype(x.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _cross_entropy(vocab: int, dtype: np.dtype, table: Weight, *chunks: Array) -> Array:
    """`(weights * softmax_cross_entropy(x @ table.T, targets)).sum()`, from chunks of `x`, `targets` and `weights`."""
    return lax.map(lambda chunk: _chunk(vocab, dtype, table.value.astype(table.dtype), *chunk)[0], chunks).sum()


def _forward(vocab: int, dtype: np.dtype, table: Weight, *chunks: Array) -> tuple[Array, Any]:
    """Finds the gradients while each chunk's logits exist, so that they are neither kept nor computed twice.

    A loss scale that is applied to the result therefore comes too late to stop them underflowing.
    """
    value = table.value.astype(table.dtype)

    def visit(d_table: Array, chunk: tuple[Array, ...]) -> Any:
        loss, d_logits = _chunk(vocab, dtype, value, *chunk)
        dx = product("tv,vd->td", d_logits, value, value.dtype)
        return d_table + product("tv,td->vd", d_logits, chunk[0], FLOAT32), (loss, dx)

    d_table, (losses, dx) = lax.scan(visit, jnp.zeros_like(table.master, FLOAT32), chunks)
    return losses.sum(), (replace(table, master=d_table), dx)


def _backward(vocab: int, dtype: np.dtype, saved: Any, d_loss: Array) -> Any:
    table, dx = saved
    d_master = (table.master * d_loss).astype(table.use.gradient)
    d_table = replace(table, value=jnp.zeros_like(table.value), master=d_master)
    return d_table, dx * d_loss.astype(dx.dtype), None, None


_cross_entropy.defvjp(_forward, _backward)
