"""The logits and their cross-entropy, in chunks of tokens, with the vocabulary split over `pipe` and `tensor`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxhp.base.arithmetic import round_up
from jaxhp.base.errors import InputError
from jaxhp.core.call import Call
from jaxhp.core.parameters import Layer
from jaxhp.core.precision.policy import FLOAT32
from jaxhp.core.protocols import NO_LOGIT, Losses, Parts, TokenOutput
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd.tensor import Residual
from jaxhp.core.weights import Weight, dense, product
from jaxhp.layers.vocabulary import TokenEmbedding, first_row, loss_chunks


class Logits(Layer):
    """A `Model`'s output layer, which finds the loss a chunk of tokens at a time, and never holds all the logits.

    It has no parameters, so a precision rule on it sets the dtype in which training stores the logits. Their softmax is
    always float32.

    Args:
      cap: a soft limit, which makes them `cap * tanh(logits / cap)`.
    """

    chunks = staticmethod(loss_chunks)

    def __init__(self, cap: float | None = None) -> None:
        self.cap = cap

    def __call__(self, x: Array, table: TokenEmbedding, call: Call) -> TokenOutput:
        """What `read_out` returns: the product of the stream `x` with each row of the `table`."""
        if not isinstance(table, TokenEmbedding):
            raise InputError(f"Logits is given a {type(table).__name__}, but its table must be a TokenEmbedding.")
        dtype = jnp.dtype(self.dtype or FLOAT32) if call.training else FLOAT32
        return _Product(x, table.table, table.vocab, call.residual, dtype, self.cap)


@dataclass(frozen=True)
class _Product:
    """A `TokenOutput`."""

    hidden: Array
    table: Weight
    vocab: int  # rows past this are padding, and get no probability
    residual: Residual
    dtype: np.dtype
    cap: float | None

    def whole(self) -> Array:
        x = self.residual.enter_vocab(self.hidden.astype(self.table.dtype))
        logits = dense("btd,vd->btv", x, self.table, FLOAT32)
        for axis in reversed(c.VOCAB):
            logits = c.gather(logits, axis, -1, to="invarying")
        return _capped(logits[..., : self.vocab], self.cap)

    def in_parts(self) -> Parts:
        table = self.table.whole()
        x, first = self.residual.enter_vocab(self.hidden.astype(table.dtype)), first_row(table.value)

        def logits(x: Array) -> Array:
            found = _capped(dense("td,vd->tv", x, table, FLOAT32), self.cap)
            is_padded = len(table.value) * c.size(c.VOCAB) > self.vocab
            return (
                jnp.where(first + jnp.arange(found.shape[1])[None] < self.vocab, found, NO_LOGIT)
                if is_padded
                else found
            )

        # These are float32, and `cross_entropy` mostly has half precision.
        return Parts(x, logits, first, c.VOCAB, loss_chunks(2 * x.shape[0] * x.shape[1], *table.value.shape))

    def cross_entropy(self, targets: Array, weights: Array, z_weight: float) -> Losses:
        table = self.table.whole()
        x = self.residual.enter_vocab(self.hidden.astype(table.dtype))
        chunks = loss_chunks(targets.size, *table.value.shape)
        padding = round_up(targets.size, chunks) - targets.size  # tokens of weight zero

        def chunked(array: Array) -> Array:
            """From `[batch, position, ...]` to `[chunk, token, ...]`."""
            flat = array.reshape(targets.size, *array.shape[2:])
            flat = jnp.pad(flat, [(0, padding)] + [(0, 0)] * (flat.ndim - 1))
            return flat.reshape(chunks, -1, *flat.shape[1:])

        softmax = _Softmax(self.vocab, self.dtype if self.dtype == table.dtype else FLOAT32, z_weight, self.cap)
        losses = _losses(softmax, table, chunked(x), chunked(targets), chunked(weights))
        return lax.stop_gradient(losses)._replace(total=losses.total)


class _Softmax(NamedTuple):
    vocab: int
    dtype: np.dtype  # of the stored logits
    z_weight: float
    cap: float | None


def _capped(logits: Array, cap: float | None) -> Array:
    return (cap * jnp.tanh(logits.astype(FLOAT32) / cap)).astype(logits.dtype) if cap else logits


def _chunk(softmax: _Softmax, table: Array, x: Array, targets: Array, loss_weights: Array) -> tuple[Losses, Array]:
    """A chunk's losses, and the gradient by this device's logits. Four numbers a token cross the mesh."""
    vocab, dtype, z_weight, cap = softmax
    # Without the barrier XLA may round the target's logit and not those in the sum, and the loss would be wrong.
    stored = lax.optimization_barrier(_capped(product("td,vd->tv", x, table, dtype), cap))  # [token, row]
    rows = (first_row(table) + jnp.arange(len(table)))[None]
    logits = stored.astype(FLOAT32)
    if len(table) * c.size(c.VOCAB) > vocab:
        logits = jnp.where(rows < vocab, logits, -jnp.inf)
    top = c.pmax(logits.max(-1, keepdims=True), c.VOCAB)
    total = jnp.exp(logits - top).sum(-1, keepdims=True)
    ties = (logits == top).sum(-1, FLOAT32, keepdims=True)

    place = targets[:, None] - first_row(table)
    chosen = jnp.take_along_axis(stored, place.clip(0, len(table) - 1), -1).astype(FLOAT32) - top
    chosen = jnp.where((place >= 0) & (place < len(table)), chosen, 0)  # one device holds each target's row
    total, chosen, ties = c.psum(jnp.stack([total, chosen, ties]), c.VOCAB)

    log_total, loss_weights = jnp.log(total), loss_weights[:, None]
    probabilities = jnp.exp(logits - (top + log_total))
    z_loss = jnp.zeros(())
    if z_weight:  # it is a penalty whatever the sign of the weight
        z_loss = (z_weight * (top + log_total) ** 2 * jnp.abs(loss_weights)).sum()
        probabilities *= 1 + 2 * z_weight * (top + log_total) * jnp.sign(loss_weights)
    d_logits = (probabilities - (rows == targets[:, None]).astype(FLOAT32)) * loss_weights
    if cap:
        d_logits *= 1 - jnp.square(stored.astype(FLOAT32) / cap)
    right = jnp.where((chosen == 0) & (loss_weights != 0), 1 / ties, 0).sum()
    return Losses(((log_total - chosen) * loss_weights).sum() + z_loss, z_loss, right), d_logits.astype(x.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _losses(softmax: _Softmax, table: Weight, *chunks: Array) -> Losses:
    """With no z-loss, `(loss_weights * softmax_cross_entropy(x @ table.T, targets)).sum()`, from chunks of those."""
    losses = lax.map(lambda chunk: _chunk(softmax, table.value.astype(table.dtype), *chunk)[0], chunks)
    return jax.tree.map(jnp.sum, losses)


def _forward(softmax: _Softmax, table: Weight, *chunks: Array) -> tuple[Losses, Any]:
    """Finds the gradients while each chunk's logits exist, so that they are neither kept nor computed twice.

    A loss scale that is applied to the result therefore comes too late to stop them underflowing.
    """
    value = table.value.astype(table.dtype)

    def visit(d_table: Array | None, chunk: tuple[Array, ...]) -> Any:
        loss, d_logits = _chunk(softmax, value, *chunk)
        dx = product("tv,vd->td", d_logits, value, value.dtype)
        if d_table is not None:
            d_table += product("tv,td->vd", d_logits, chunk[0], FLOAT32)
        return d_table, (loss, dx)

    zeros = None if table.master is None else jnp.zeros_like(table.master, FLOAT32)
    d_table, (losses, dx) = lax.scan(visit, zeros, chunks)
    return jax.tree.map(jnp.sum, losses), (replace(table, master=d_table), dx)


def _backward(softmax: _Softmax, saved: Any, d_losses: Losses) -> Any:
    (table, dx), d_loss = saved, d_losses.total
    d_master = None if table.master is None else (table.master * d_loss).astype(table.use.gradient)
    d_table = replace(table, value=jnp.zeros_like(table.value), master=d_master)
    return d_table, dx * d_loss.astype(dx.dtype), None, None


_losses.defvjp(_forward, _backward)
