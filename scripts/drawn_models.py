"""Models as users write them, for `drawn_runs.py`. Each maps a sequence of token ids to logits."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

import jaxhp

VOCAB, WIDTH, HEADS = 37, 24, 2


def rotated(x: Array) -> Array:
    """Rotary positions on `[position, channel]`. The angles are constants, which a compiler may fold or move."""
    half = x.shape[-1] // 2
    angles = jnp.arange(len(x))[:, None] * 10000.0 ** (-jnp.arange(half) / half)
    a, b = jnp.split(x.astype(jnp.float32), 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def rotary_attention(q: Array, k: Array, v: Array, head: Array) -> Array:
    distance = jnp.arange(len(q))[:, None] - jnp.arange(len(q))
    scores = (rotated(q) @ rotated(k).T).astype(jnp.float32) / q.shape[-1] ** 0.5 - distance * 0.5 ** (head + 1.0)
    return jax.nn.softmax(jnp.where(distance >= 0, scores, -jnp.inf)).astype(v.dtype) @ v


class SplitBlock(nnx.Module):
    """Of jaxhp's layers, so that it splits over `tensor`."""

    def __init__(self, dropout: float, rngs: nnx.Rngs) -> None:
        self.norm, self.dropout = nnx.RMSNorm(WIDTH, rngs=rngs), nnx.Dropout(dropout, rngs=rngs)
        self.attention = jaxhp.layers.Attention(WIDTH, HEADS, attend=rotary_attention, rngs=rngs)
        self.mlp = jaxhp.layers.MLP(WIDTH, 40, activation=jax.nn.silu, gated=True, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = x + self.attention(self.norm(x))
        return x + self.dropout(self.mlp(x))


class StockBlock(nnx.Module):
    def __init__(self, dropout: float, rngs: nnx.Rngs) -> None:
        self.norm, self.out = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, dropout_rate=dropout, decode=False, rngs=rngs)
        self.attention.train()

    def __call__(self, x: Array) -> Array:
        x = x + self.attention(rotated(self.norm(x)), mask=jnp.tri(len(x), dtype=bool)[None])
        return x + self.out(nnx.gelu(x))


class RecurrentBlock(nnx.Module):
    """A convolution, and a scan with a matrix and a decay of its own."""

    def __init__(self, dropout: float, rngs: nnx.Rngs) -> None:
        self.convolution = nnx.Conv(WIDTH, WIDTH, 3, padding="CAUSAL", rngs=rngs)
        self.matrix, self.decay = nnx.Param(rngs.normal((WIDTH, WIDTH)) / WIDTH), nnx.Param(rngs.normal((WIDTH,)))
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        inputs, matrix, kept = self.convolution(x), self.matrix[...], jax.nn.sigmoid(self.decay[...])

        def cell(state: Array, row: Array) -> tuple[Array, Array]:
            state = jnp.tanh(kept * state + state @ matrix + row)
            return state, state

        return x + self.dropout(jax.lax.scan(cell, jnp.zeros_like(inputs[0]), inputs)[1])


BLOCKS = {"split": SplitBlock, "stock": StockBlock, "recurrent": RecurrentBlock}


class Sequencer(nnx.Module):
    def __init__(self, block: str, layers: int, dropout: float, rngs: nnx.Rngs) -> None:
        self.embed, self.out = nnx.Embed(VOCAB, WIDTH, rngs=rngs), nnx.Linear(WIDTH, VOCAB, rngs=rngs)
        self.blocks = nnx.List([BLOCKS[block](dropout, rngs) for _ in range(layers)])

    def __call__(self, tokens: Array) -> Array:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.out(x)


def next_token_loss(model: Any, tokens: Array) -> tuple[Array, Array, dict[str, Array]]:
    """Token 0 is padding, so examples count unequally."""
    logits, targets = model(tokens[:-1]).astype(jnp.float32), tokens[1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets) * (targets > 0)
    return losses.sum(), (targets > 0).sum(), {"confidence": jax.nn.softmax(logits).max(-1).mean()}
