"""Next-token prediction: the cross-entropy of a language model, and any terms that a user adds to it."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhp.base.errors import InputError
from jaxhp.core.batches import Tokens, real_tokens
from jaxhp.core.call import Call
from jaxhp.core.metrics import Mean, Means, require_metric_names
from jaxhp.core.outline import Text
from jaxhp.core.protocols import Given, TokenOutput
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd.context import all_positions, own_positions
from jaxhp.core.spmd.one_device import as_on_one_device
from jaxhp.objectives.output import token_output


class Outputs(NamedTuple):
    """What a loss term is given, for one sequence. Whatever it does not read is not computed."""

    hidden: Array | None  # [position, width]: what `Logits` was given, if the model uses that
    logits: Array  # float32 [position, vocab]
    targets: Array  # int32 [position]
    step: Array  # int32: the number of the run's step, from 1


Term = Callable[[Outputs], Array]


def window(text: Text) -> Tokens:
    """The `jax.ShapeDtypeStruct`s of one row of a batch."""
    row = jax.ShapeDtypeStruct((text.context,), np.int32)
    positions = row if text.separate_documents else None
    return Tokens(row.update(shape=(text.context + 1,)), row.update(dtype=np.float32), positions)  # type: ignore[arg-type]


class NextToken:
    """An `Objective`. "loss" is the cross-entropy alone: the z-loss and each of the `terms` are logged beside it."""

    def __init__(self, text: Text, terms: Mapping[str, Term]) -> None:
        require_metric_names(terms, taken=("token_accuracy", *(["z_loss"] if text.z_loss else [])))
        self.example, self.length, self._text, self._terms = window(text), text.context, text, terms

    def given(self, batch: Tokens) -> Given:
        counts = jnp.abs(batch.loss_weights).sum(-1)  # a negative weight turns the gradient round
        real = real_tokens(batch.loss_weights, jnp)[:, :-1]
        return Given(own_positions(batch.ids[:, :-1]), counts, batch.positions, real)  # type: ignore[arg-type]

    def __call__(self, output: TokenOutput | Array, batch: Tokens, call: Call, factor: Array) -> tuple[Array, Means]:
        output = token_output(output, self._text, call)
        targets, weights = own_positions(batch.ids[:, 1:]), own_positions(batch.loss_weights)  # type: ignore[arg-type]
        count, z_weight = jnp.abs(weights).sum(), self._text.z_loss if call.training else 0
        loss, z_loss, right = output.cross_entropy(targets, weights * factor, z_weight)
        means: Means = {"loss": Mean(loss / factor, count)}
        if z_weight:
            means = {"loss": Mean((loss - z_loss) / factor, count), "z_loss": Mean(z_loss / factor, count)}
        target_tokens = (weights != 0).sum(dtype=jnp.float32)
        means["token_accuracy"] = Mean(right, target_tokens)
        if call.training:
            means["tokens"] = Mean(own_positions(self.given(batch).real).sum(dtype=jnp.float32), target_tokens)  # type: ignore[arg-type]
        for name, term in self._terms.items():
            total = (own_positions(_values(name, term, output, batch, call)) * jnp.abs(weights)).sum()
            means[name], loss = Mean(total, count), loss + total * factor
        return loss, means


def _values(name: str, term: Term, output: TokenOutput, batch: Tokens, call: Call) -> Array:
    """Those of a loss term: `[example, position]`, of whole sequences."""
    targets = jnp.asarray(batch.ids[:, 1:])
    hidden = None if output.hidden is None else all_positions(call.residual.whole(output.hidden))
    outputs = Outputs(hidden, all_positions(output.whole()), targets, call.step)  # type: ignore[arg-type]
    values = as_on_one_device(jax.vmap(term), c.EVERY)(outputs)
    if jnp.shape(values) not in (targets.shape, targets.shape[:1]):
        raise InputError(
            f"the loss term {name} returns the shape {jnp.shape(values)[1:]}, but must return one number or one for "
            f"each of the {targets.shape[1]} positions."
        )
    return jnp.broadcast_to(values.reshape(len(targets), -1), targets.shape).astype(jnp.float32)
