"""The contract between a model, its objective and the engine."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxhp.base.errors import InputError
from jaxhp.core.batches import Batch
from jaxhp.core.call import Call
from jaxhp.core.metrics import Means

Stream: TypeAlias = Any  # what passes from block to block: a pytree of floating arrays, each [example, position, ...]


class Block(Protocol):
    """An `nnx.Module` that returns the shapes that it is given. No example may affect another."""

    def __call__(self, x: Stream, call: Call) -> Stream: ...


class Losses(NamedTuple):
    """Each summed over the targets."""

    total: Array
    z_loss: Array  # the part of it that is
    right: Array  # how many targets are the likeliest token. One that ties with others counts for its share


class Parts(NamedTuple):
    """This device's part of the vocabulary, for any function of the logits that goes a chunk of tokens at a time."""

    inputs: Array  # [example, position, ...]
    logits: Callable[[Array], Array]  # from `[token, ...]` of those to float32 `[token, row]`. Padding is `NO_LOGIT`
    first: Array | int = 0  # the token of its first row
    axes: tuple[str, ...] = ()  # of the mesh, along which the other parts lie
    chunks: int = 1  # the fewest


NO_LOGIT = -1e20  # it has no probability, and unlike minus infinity gives no NaN


class TokenOutput(Protocol):
    """A language model's logits, which need never exist all at once."""

    @property
    def hidden(self) -> Array | None:
        """What they are computed from."""

    @property
    def vocab(self) -> int: ...

    def cross_entropy(self, targets: Array, weights: Array, z_weight: float) -> Losses:
        """The targets' losses times their weights, summed. Only that has a gradient. Put any loss scale in `weights`.

        A target's loss is its cross-entropy, plus `z_weight` times the square of the logits' log-sum-exp (Chowdhery et
        al., 2022).
        """

    def whole(self) -> Array:
        """Float32 `[example, position, vocab]`."""

    def in_parts(self) -> Parts: ...


class Model(nnx.Module):
    """The base of a language model that works on whole batches, and so can use every axis of a mesh.

    A run calls `embed`, each of the `blocks` and `read_out`, as `__call__` does. No example may affect another.

    Attributes:
      blocks: an `nnx.List` of modules, each called as `block(x, call)`. They may differ, but share no parameter.
      splits_positions: set it, here and on each block, if their own code treats each position alone. Only then may
        the `context` axis, `parallel.sequence` and generation give them a part of each sequence.
      loss_terms: functions to add to the loss, by name, as for `CustomGPT`. Set it on the class.

    Example:
      >>> class Bigrams(jaxhp.Model):
      ...     def __init__(self, vocab, rngs):
      ...         self.tokens = jaxhp.layers.TokenEmbedding(vocab, 64, rngs=rngs)
      ...         self.output = jaxhp.layers.Logits()
      ...     def embed(self, tokens, call):
      ...         return self.tokens(tokens, call)
      ...     def read_out(self, x, call):
      ...         return self.output(x, self.tokens, call)
    """

    blocks: Sequence[Block] = ()
    splits_positions = False
    loss_terms: ClassVar[Mapping[str, Callable[[Any], Array]]] = {}
    deterministic = False  # `eval()` sets it
    trained_steps = 0  # outside a run, what `call.step` is
    writer: Callable[..., list[str]] | None = None  # `jaxhp.load` sets it: `writer(model, ...)` does `generate`

    def embed(self, tokens: Array, call: Call) -> Stream:
        """From int32 `[example, position]` to the first block's input."""
        raise NotImplementedError(f"{type(self).__name__} needs a method embed(tokens, call)")

    def read_out(self, x: Stream, call: Call) -> TokenOutput | Array:
        """From the last block's output to that of `layers.Logits`, or to `[example, position, vocab]` logits."""
        raise NotImplementedError(f"{type(self).__name__} needs a method read_out(x, call)")

    def __call__(self, tokens: Array) -> Array:
        """The logits for `[example, position]` tokens, without dropout."""
        tokens = jnp.asarray(tokens)
        if tokens.ndim != 2:
            raise InputError(f"the tokens have the shape {tokens.shape}, but must be [example, position].")
        step = jnp.full(len(tokens), self.trained_steps, jnp.int32)
        return logits_of(forward(self, tokens, Call(tokens.shape[1], step=step, reports={})))

    def generate(self, prompts: Sequence[Any], tokens: int | None = None, **options: Any) -> list[str]:
        """The reply to each prompt, as from `LanguageModel.generate`. Only a loaded model has a tokenizer for it."""
        if self.writer is None:
            raise InputError("only a model from jaxhp.load(run, model=...) can generate, after a run on tokens.")
        return self.writer(self, prompts, tokens, **options)


def forward(model: Model, tokens: Array, call: Call) -> TokenOutput | Array:
    """What a run computes, on one device and with one call for all the parts."""
    x = model.embed(tokens, call)
    for call.layer, block in enumerate(model.blocks):
        x = through(block, x, call)
    return model.read_out(x, call)


def through(block: Block, x: Stream, call: Call) -> Stream:
    y = block(x, call)
    given, returned = (jax.tree.map(jnp.shape, stream) for stream in (x, y))
    if returned != given:
        raise InputError(f"a block returns the shape {returned}, but must return that of its input, {given}.")
    return y


def logits_of(output: TokenOutput | Array) -> Array:
    return output if isinstance(output, Array) else output.whole()


class Given(NamedTuple):
    """What a model gets to see of a batch. To the model, each row of an example is an example."""

    inputs: Any  # for `embed`
    counts: Array  # [example]: how much each counts in the loss
    documents: Array | None = None  # as in `Call`
    real: Array | None = None


class Objective(Protocol):
    """What is minimized. It is a sum and a count over the global batch, so that no layout changes it.

    Attributes:
      example: the `jax.ShapeDtypeStruct`s of one row of a batch.
      length: the most positions in an example, if a mesh may split them; or else 0.
    """

    example: Batch
    length: int

    def given(self, batch: Batch) -> Given: ...

    def __call__(self, output: Any, batch: Batch, call: Call, factor: Array) -> tuple[Array, Means]:
        """Returns `factor` times the summed loss, which is what is differentiated, and the means to report.

        In a task with a second model, `output` is a pair, with that model's last.
        """
