"""Builds a run's objective, whichever it is."""

from dataclasses import replace

import jax
import numpy as np
from flax import nnx

from jaxhp.base.errors import InputError
from jaxhp.core.batches import Batch, Rows
from jaxhp.core.protocols import Objective
from jaxhp.engine.per_example.adapter import SumOverExamples
from jaxhp.objectives.built_in import token_loss_for
from jaxhp.objectives.next_token import NextToken, window
from jaxhp.objectives.scored import Scored
from jaxhp.objectives.token_loss import TokenLoss
from jaxhp.run.settings.recipe import Recipe
from jaxhp.run.setup.own import OwnParts


def token_loss(recipe: Recipe, own: OwnParts) -> TokenLoss | None:
    """The user's, or else the objective's."""
    built_in = token_loss_for(recipe.config)
    if not (own.token_loss and built_in):
        return own.token_loss or built_in
    return replace(own.token_loss, temperature=own.token_loss.temperature or built_in.temperature)


def objective_for(recipe: Recipe, own: OwnParts, module: nnx.Module) -> Objective:
    text, example = recipe.model.text, _example(recipe, own)
    if own.loss or not text:
        return SumOverExamples(example)
    terms = {**own.loss_terms, **module.loss_terms}  # type: ignore[attr-defined]
    if not (loss := token_loss(recipe, own)):
        return NextToken(text, terms)
    if terms:
        raise InputError(f"the model has the loss term {min(terms)}, but those add only to next-token prediction.")
    return Scored(text, example, loss, recipe.config.distill.beta if recipe.teacher else None)


def _example(recipe: Recipe, own: OwnParts) -> Batch:
    """The types of one row of a batch."""
    if (given := own.example(recipe)) is not None:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), given)
    assert recipe.model.text
    row = window(recipe.model.text)
    if recipe.draws:
        fields = {"ids": row.ids, "loss_weights": row.loss_weights}
        advantage = {"advantage": jax.ShapeDtypeStruct((), np.float32)} if recipe.draws.are_rewarded else {}
        return Rows(fields | advantage, jax.ShapeDtypeStruct((), bool))  # type: ignore[arg-type]
    if (rows := recipe.layout.rows) > 1:
        return jax.tree.map(lambda one: one.update(shape=(rows, *one.shape)), row._replace(positions=None))
    return row
