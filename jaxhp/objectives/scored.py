"""A `TokenLoss` as an `Objective`."""

import math
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import partial_eval

from jaxhp.base.errors import InputError
from jaxhp.core.batches import Batch, Tokens, describe, real_tokens
from jaxhp.core.call import Call
from jaxhp.core.metrics import Mean, Means, joined
from jaxhp.core.outline import Text
from jaxhp.core.protocols import Given
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd.context import all_positions, own_positions
from jaxhp.core.spmd.one_device import as_on_one_device
from jaxhp.engine.per_example.loss import means_in
from jaxhp.objectives.log_probs import divergence, softmax
from jaxhp.objectives.output import Whole, token_output
from jaxhp.objectives.token_loss import Scores, TokenLoss


class Scored:
    """A batch is `Tokens`, or `Rows` of dicts with the same fields and more. An example may have several rows.

    Args:
      teacher_beta: if the second model is a teacher, which divergence from it to find.
    """

    def __init__(self, text: Text, example: Batch, loss: TokenLoss, teacher_beta: float | None) -> None:
        self.example, self.length, self._text, self._loss, self._beta = example, text.context, text, loss, teacher_beta
        self.has_second = loss.reference or teacher_beta is not None
        self._require_fixed_count()

    def given(self, batch: Batch) -> Given:
        fields, present = _opened(batch)
        ids, weights = _by_row(fields["ids"]), _by_row(fields["loss_weights"])
        documents = None
        if self._text.separate_documents:
            one_each = jnp.zeros_like(ids[:, 1:]) + jnp.arange(weights.shape[1])[None]
            documents = _by_row(fields["positions"]) if "positions" in fields else one_each
        # What the blocks add to the loss is divided by the same count, so the rows share it out.
        rows, counts = len(ids) // len(present), jnp.where(present, self._counts(fields), 0)
        real = real_tokens(weights, jnp)[:, :-1]
        return Given(own_positions(ids[:, :-1]), jnp.repeat(counts / rows, rows), documents, real)

    def __call__(self, output: Any, batch: Batch, call: Call, factor: Array) -> tuple[Array, Means]:
        fields, present = _opened(batch)
        weights = fields["loss_weights"]
        targets, wanted = own_positions(_by_row(fields["ids"])[:, 1:]), own_positions(_by_row(weights) != 0)

        def whole(values: Array) -> Array:
            return all_positions(jnp.where(wanted, values, 0)).reshape(weights.shape)

        outputs = [token_output(one, self._text, call) for one in (output if self.has_second else [output])]
        if isinstance(outputs[0], Whole):  # a teacher's vocabulary must be split as its student's is
            outputs = [Whole(one.whole()) for one in outputs]
        ours, *second = (softmax(one.in_parts(), targets, wanted, self._loss.temperature or 1) for one in outputs)
        scores = Scores(
            log_probs=whole(ours.log_probs),
            reference=whole(second[0].log_probs) if second else None,
            divergence=None if self._beta is None else whole(divergence(ours, second[0], wanted, self._beta)),
            entropy=whole(ours.entropy),
            weights=weights,
            example=fields,
            step=call.step[: len(present)],
        )
        # Every `context` device has found the same, so one counts.
        counted = present & (c.index("context") == 0)
        means = {name: joined(metric, counted) for name, metric in self._on_each_example(scores).items()}
        if call.training:
            real = own_positions(real_tokens(_by_row(weights), jnp)[:, :-1])
            means["tokens"] = Mean(real.sum(dtype=jnp.float32), wanted.sum(dtype=jnp.float32))
        return means["loss"][0] * factor, means

    @cached_property
    def _on_each_example(self) -> Any:
        return as_on_one_device(jax.vmap(self._means), c.EVERY)

    def _means(self, scores: Scores) -> Means:
        try:
            return means_in(self._loss.function(scores))
        except (TypeError, ValueError, IndexError, KeyError, AttributeError) as error:
            lacking = "" if self.has_second else " `scores.reference` is None unless the TokenLoss has reference=True."
            error.add_note(f"jaxhp calls the loss on one example: {describe(scores.example):.300}.{lacking}")
            raise

    def _blank(self, fields: dict[str, Array], zeros: Array) -> Scores:
        """Without a model."""
        reference, gap = zeros if self.has_second else None, None if self._beta is None else zeros
        steps = jnp.ones(len(zeros), jnp.int32)
        return Scores(zeros, reference, gap, zeros, fields["loss_weights"], fields, steps)

    def _counts(self, fields: dict[str, Array]) -> Array:
        return self._on_each_example(self._blank(fields, jnp.zeros_like(fields["loss_weights"])))["loss"].count

    def _require_fixed_count(self) -> None:
        """The step divides by the count after the backward pass. This also catches `return loss, accuracy`."""

        def count(zeros: Array, batch: Batch) -> Array:
            return jax.vmap(self._means)(self._blank(_opened(batch)[0], zeros))["loss"].count

        batch = jax.tree.map(lambda row: row.update(shape=(1, *row.shape)), self.example)
        weights = jax.eval_shape(_opened, batch)[0]["loss_weights"]
        if partial_eval.dce_jaxpr(jax.make_jaxpr(count)(weights, batch).jaxpr, [True])[1][0]:
            raise InputError(
                "the loss returns a second number that depends on the model, but that place is for a count to divide "
                "by, such as that of the targets. Return a metric in a dict: `loss, {'accuracy': accuracy}`."
            )


def _opened(batch: Batch) -> tuple[dict[str, Array], Array]:
    """Its fields, and which examples are not padding. One that is has no targets."""
    if isinstance(batch, Tokens):
        fields: Any = {name: value for name, value in batch._asdict().items() if value is not None}
        return fields, (batch.loss_weights != 0).reshape(len(batch.ids), -1).any(1)
    weights = batch.examples["loss_weights"]
    weights = jnp.where(jnp.expand_dims(batch.present, range(1, weights.ndim)), weights, 0)
    return batch.examples | {"loss_weights": weights}, batch.present


def _by_row(array: Array) -> Array:
    return array.reshape(math.prod(array.shape[:-1]), -1)
