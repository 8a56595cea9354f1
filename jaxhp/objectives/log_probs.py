"""Numbers for each token that depend on all its logits, which never exist for all tokens at once.

Each device reduces its part of the vocabulary a chunk at a time, and the devices talk only after that loop.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhp.base.arithmetic import round_up
from jaxhp.core.protocols import Parts
from jaxhp.core.spmd import collectives as c

# A chunk with no target is passed over, so several small ones are quicker than the fewest.
CHUNKS, LEAST_CHUNK = 8, 128


class Softmax(NamedTuple):
    """Each is `[example, position]`, and means nothing where no token is wanted."""

    parts: Parts
    temperature: float
    log_probs: Array  # of the targets
    entropy: Array  # it has no gradient
    log_total: Array  # nor has this: the log-sum-exp


def softmax(parts: Parts, targets: Array, wanted: Array, temperature: float) -> Softmax:
    """Its `log_probs` are `take_along_axis(log_softmax(logits / temperature), targets)`."""

    def on_chunk(x: Array, targets: Array) -> tuple[Array, ...]:
        logits = parts.logits(x) / temperature
        top = lax.stop_gradient(logits).max(-1)
        odds = jnp.exp(shifted := logits - top[:, None])
        is_target = parts.first + jnp.arange(logits.shape[1])[None] == targets[:, None]
        return top, odds.sum(-1), jnp.where(is_target, logits, 0).sum(-1), lax.stop_gradient(odds * shifted).sum(-1)

    top, total, chosen, moment = _on_wanted(on_chunk, parts.chunks, wanted, parts.inputs, targets)
    highest = c.pmax(top := lax.stop_gradient(top), parts.axes)
    share = jnp.exp(top - highest)
    own = jnp.stack([share * total, chosen, share * (moment + total * (top - highest))])
    total, chosen, moment = c.psum(own, parts.axes)
    total = jnp.where(total == 0, 1, total)
    entropy, log_total = lax.stop_gradient((jnp.log(total) - moment / total, highest + jnp.log(total)))
    return Softmax(parts, temperature, chosen - highest - jnp.log(total), entropy, log_total)


def divergence(student: Softmax, teacher: Softmax, wanted: Array, beta: float) -> Array:
    """`_terms(log_softmax(student's logits), log_softmax(teacher's), beta).sum(-1)`.

    The loop takes the student's log-sum-exp as fixed. The last line, whose value is 0, adds the gradient through it.
    """

    def on_chunk(x: Array, log_total: Array, their_x: Array, their_log_total: Array) -> tuple[Array, ...]:
        ours = student.parts.logits(x) / student.temperature - log_total[:, None]
        theirs = lax.stop_gradient(teacher.parts.logits(their_x)) / teacher.temperature - their_log_total[:, None]
        value, slope = jax.jvp(lambda ours: _terms(ours, theirs, beta).sum(-1), (ours,), (jnp.ones_like(ours),))
        return value, lax.stop_gradient(slope), jnp.exp(ours).sum(-1)

    inputs = student.parts.inputs, student.log_total, teacher.parts.inputs, teacher.log_total
    own = _on_wanted(on_chunk, student.parts.chunks, wanted, *inputs)
    value, slope, mass = c.psum(jnp.stack(own), student.parts.axes)
    return value - lax.stop_gradient(slope) * jnp.log(jnp.where(mass == 0, 1, mass))


def _terms(student: Array, teacher: Array, beta: float) -> Array:
    """Of the generalized Jensen-Shannon divergence (Agarwal et al., 2023), from log-probabilities."""

    def kl(of: Array, against: Array) -> Array:
        return jnp.exp(of) * (of - against)

    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = jnp.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def _on_wanted(function: Callable[..., tuple[Array, ...]], chunks: int, wanted: Array, *inputs: Array) -> list[Array]:
    """`function(*inputs)`, which takes and returns `[token, ...]`, for `[example, position, ...]`.

    The wanted tokens go first, and a chunk with none gives zeros. The backward pass computes each chunk again.
    """
    size = wanted.size
    chunks = max(chunks, min(size // LEAST_CHUNK, CHUNKS))
    order = jnp.argsort(~wanted.ravel(), stable=True)

    def chunked(array: Array) -> Array:
        flat = array.reshape(size, *array.shape[2:]).at[order].get(unique_indices=True)
        flat = jnp.pad(flat, [(0, round_up(size, chunks) - size)] + [(0, 0)] * (flat.ndim - 1))
        return flat.reshape(chunks, -1, *flat.shape[1:])

    def zeros(*inputs: Array) -> tuple[Array, ...]:
        return jax.tree.map(jnp.zeros_like, function(*inputs))  # the compiler drops all but the types

    @jax.checkpoint
    def on_chunk(chunk: list[Array]) -> tuple[Array, ...]:
        return lax.cond(chunk[0].any(), function, zeros, *chunk[1:])

    results, back = lax.map(on_chunk, [chunked(array) for array in (wanted, *inputs)]), jnp.argsort(order)
    return [result.ravel().at[back].get(unique_indices=True).reshape(wanted.shape) for result in results]
