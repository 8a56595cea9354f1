"""The code that the stored runs were given in Python. Like those runs, it never changes."""

import jax
import numpy as np
import optax
from flax import nnx

import jaxhp


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(8, rngs=rngs)
        self.attention = jaxhp.layers.Attention(8, heads=2, causal=True, dropout_rate=0.1, rngs=rngs)
        self.mlp = jaxhp.layers.MLP(8, 16, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return x + self.dropout(self.mlp(self.attention(self.norm(x))))


class Tagger(nnx.Module):
    def __init__(self, rngs):
        self.embed = jaxhp.layers.Embed(11, 8, rngs=rngs)
        self.places = nnx.Variable(rngs.normal((6, 8)))  # a constant
        self.blocks = nnx.List([Block(rngs), Block(rngs)])
        self.out = nnx.Linear(8, 11, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens) + self.places[...]
        for block in self.blocks:
            x = block(x)
        return self.out(x)


def tagging_loss(model, tokens):
    logits, labels = model(tokens).astype("float32"), (tokens + 1) % 11
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses.sum(), len(tokens), {"accuracy": (logits.argmax(-1) == labels).mean()}


def mean_of_the_past(q, k, v, head):
    weights = jax.numpy.tril(jax.nn.sigmoid(q @ k.T))
    return weights @ v / weights.sum(-1, keepdims=True)


def own_model():
    rows = np.arange(24 * 6).reshape(24, 6) ** 2 % 23 % 11
    optimizer = optax.lamb(optax.cosine_decay_schedule(1e-2, 6))
    return {"model": Tagger, "loss": tagging_loss, "data": rows[:20], "validation": rows[20:], "optimizer": optimizer}


def custom_gpt():
    model = jaxhp.CustomGPT(
        attention=mean_of_the_past,
        mlp=lambda width, rngs: jaxhp.layers.MLP(width, 12, gated=True, rngs=rngs),
        loss_terms={"size": lambda outputs: 1e-2 * (outputs.hidden**2).mean(-1)},
    )
    return {"model": model}
