"""A hybrid language model, trained with Muon on a mesh that has expert, pipeline and tensor axes.

Its blocks are of two kinds. One mixes neighbouring tokens with a short gated convolution, and has a dense MLP. The
other has rotary attention with grouped heads, and a mixture of experts. Prepare some text, and train on it:

    jaxhp prepare corpus.txt --out tokens
    python examples/hybrid_lm.py runs/hybrid tokens

With no arguments it trains on the built-in corpus.
"""

import sys

import jax
import jax.numpy as jnp
from flax import nnx

import jaxhp
from jaxhp.layers import MLP, Attention, Experts, Linear, Logits, PerExample, RMSNorm, TokenEmbedding

TAPS = 3  # the tokens that a convolution sees, the present one included


class ShortConvolution(nnx.Module):
    """A causal convolution of each channel by itself. It is plain JAX, and sees one whole sequence."""

    def __init__(self, width, rngs):
        # It is shaped like a matrix, but multiplies no vector. So Muon and LoRA must leave it alone.
        self.taps = nnx.Param(TAPS**-0.5 * rngs.normal((TAPS, width)), matrix=False)

    def __call__(self, x, positions):  # [position, width], and each token's position in its document
        y = jnp.zeros(x.shape, jnp.float32)
        for back in range(TAPS):
            earlier = jnp.where((positions >= back)[:, None], jnp.roll(x, back, axis=0), 0)  # never another document's
            y += self.taps[back][None].astype(jnp.float32) * earlier.astype(jnp.float32)
        return y

    # With these two, generation computes each new token alone, and not the whole sequence again.

    def initial_state(self):
        return jnp.zeros(self.taps.shape, jnp.float32)  # the latest tokens, the newest first

    def step(self, state, x, position):  # [width]
        state = jnp.concatenate([x[None].astype(jnp.float32), state[:-1]])
        return state, (self.taps[...].astype(jnp.float32) * state).sum(0)


class ConvolutionBlock(nnx.Module):
    splits_positions = True  # all that mixes positions is inside jaxhp's layers

    def __init__(self, width, dropout, rngs):
        self.mix_norm = RMSNorm(width, rngs=rngs)
        self.value = Linear(width, width, use_bias=False, rngs=rngs)
        self.gate = Linear(width, width, use_bias=False, rngs=rngs)
        self.convolution = PerExample(ShortConvolution(width, rngs))
        self.mlp_norm = RMSNorm(width, rngs=rngs)
        self.mlp = MLP(width, 2 * width, activation=jax.nn.silu, gated=True, use_bias=False, rngs=rngs)
        self.dropout = dropout

    def __call__(self, x, call):  # [example, position, width]
        normal = self.mix_norm(x)
        gate = jax.nn.sigmoid(self.gate(normal, call).astype(jnp.float32))
        mixed = gate * self.convolution(self.value(normal, call), call, call.positions)
        call.report("open_gates", gate.mean((1, 2)))
        x = x + call.dropout(mixed.astype(x.dtype), self.dropout)
        return x + call.dropout(self.mlp(self.mlp_norm(x), call), self.dropout)


class AttentionBlock(nnx.Module):
    splits_positions = True

    def __init__(self, width, dropout, rngs):
        self.attention_norm = RMSNorm(width, rngs=rngs)
        self.attention = Attention(width, 4, kv_heads=2, rope=10000, causal=True, use_bias=False, rngs=rngs)
        self.experts_norm = RMSNorm(width, rngs=rngs)
        # The layer reports `balance_loss`, and adds a hundredth of it to what is minimized.
        self.experts = Experts(width, width, experts=4, per_token=2, balance_weight=0.01, rngs=rngs)
        self.dropout = dropout

    def __call__(self, x, call):
        x = x + call.dropout(self.attention(self.attention_norm(x), call), self.dropout)
        return x + call.dropout(self.experts(self.experts_norm(x), call), self.dropout)


class Hybrid(jaxhp.Model):
    """`pattern` has a letter for each block. jaxhp gives `vocab`, from the data's tokenizer."""

    splits_positions = True

    def __init__(self, vocab, rngs, width=64, pattern="CACA", dropout=0.1):
        kinds = {"C": ConvolutionBlock, "A": AttentionBlock}
        self.tokens = TokenEmbedding(vocab, width, rngs=rngs)
        self.blocks = nnx.List([kinds[letter](width, dropout, rngs) for letter in pattern])
        self.norm = RMSNorm(width, rngs=rngs)
        self.output = Logits()

    def embed(self, tokens, call):  # [example, position]
        return self.tokens(tokens, call)

    def read_out(self, x, call):
        return self.output(self.norm(x), self.tokens, call)  # the embedding is the output layer too


def show_experts(step, model):
    """A hook sees the weights as the run goes."""
    routers = [block.experts.router.kernel[...] for block in model.blocks if isinstance(block, AttentionBlock)]
    print(f"step {step}: the routers' norms are", ", ".join(f"{jnp.linalg.norm(router):.3f}" for router in routers))


if __name__ == "__main__":
    config = jaxhp.Config(
        out=sys.argv[1] if len(sys.argv) > 1 else None,
        mesh="expert=2,pipe=2,tensor=2",
        steps=40,
        batch={"size": 16},
        data={"train": sys.argv[2:]},
        model={"context": 32},
        optimizer={"kind": "muon", "lr": 1e-2},
    )
    result = jaxhp.train(config, model=Hybrid, callbacks=[jaxhp.Hook(show_experts, every=20)])

    model = jaxhp.load(result.out, model=Hybrid)  # it needs the code and the run, and none of the data
    print(model.generate(["import ", "def "], tokens=20, temperature=0.7))
