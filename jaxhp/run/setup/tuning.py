"""What a run from `init` chooses by looking at its model's weights: new tokens, and adapters to go on from."""

from dataclasses import replace
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax.sharding import Mesh

from jaxhp.base.config.flat import Flat
from jaxhp.data.sampling.corpus import Corpus
from jaxhp.data.tokenizers.tokenizer import Tokenizer
from jaxhp.run.load.model_source import ModelSource
from jaxhp.run.settings.drafts import Drafts
from jaxhp.run.settings.merge import MergedSettings
from jaxhp.run.settings.recipe import Recipe
from jaxhp.run.setup.own import OwnParts

if TYPE_CHECKING:  # this and the imports below load Flax, which a refusal of bad input should not wait for
    from jaxhp.run.load.new_tokens import NewTokens


def ready_to_tune(merged: MergedSettings, drafts: Drafts, corpus: Corpus, mesh: Mesh) -> MergedSettings:
    """With the model as the run starts from it, and the settings that follow from its weights."""
    source, recipe = merged.source, drafts.recipe(merged)
    assert source
    # A pretrained GPT-2's logits lie near -100, where bfloat16's values are 0.5 apart.
    is_coarse = (recipe.config.model.family, recipe.compute) == ("gpt2", "bfloat16") and "config" in source.provenance
    chosen: Flat = {"precision.keep_fp32": ["Logits"]} if is_coarse and merged.is_free("precision.keep_fp32") else {}
    chooses = bool(recipe.config.lora.rank) and merged.is_free("lora.tokens")
    source, tokens = prepared(source, recipe, drafts.own, drafts.tokenizer, corpus, mesh, chooses)
    return replace(merged.with_defaults(chosen | ({"lora.tokens": tokens} if chooses else {})), source=source)


def prepared(
    source: ModelSource,
    recipe: Recipe,
    own: OwnParts,
    tokenizer: Tokenizer | None,
    corpus: Corpus,
    mesh: Mesh,
    chooses: bool = False,
) -> tuple[ModelSource, list[int]]:
    """The model as a run starts from it, and `lora.tokens`: those that the recipe has, unless this `chooses` them."""
    tokens = recipe.config.lora.tokens
    if tokenizer:
        new = _new_tokens(source, tokenizer, corpus, mesh)
        tokens = sorted({*new.tokens, *_adapted_tokens(source)}) if chooses else tokens
        starts = {name: rows.only(_may_change(name, recipe, own, tokens, new)) for name, rows in new.starts.items()}
        source = replace(source, rows=(*source.rows, {name: rows for name, rows in starts.items() if rows.tokens}))
    return replace(source, keeps_adapters=_can_keep_adapters(source, recipe, own, tokens)), tokens


def _may_change(table: str, recipe: Recipe, own: OwnParts, lora_tokens: list[int], new: "NewTokens") -> list[int]:
    """A row that the model had stays as it is unless it trains. An adapter could not hold the change."""
    from jaxhp.run.setup.model import BuiltModel

    if recipe.config.lora.rank:
        return lora_tokens
    is_frozen = recipe.config.freeze and not BuiltModel(recipe, own).declared[table].trains
    return new.added if is_frozen else new.tokens


def _adapted_tokens(source: ModelSource) -> set[int]:
    """Those whose rows the model's own adapters change."""
    rows = source.adapter.rows.values() if source.adapter else ()
    return {*source.settings.get("lora.tokens", []), *(token for one in rows for token in one.tokens)}


def _new_tokens(source: ModelSource, tokenizer: Tokenizer, corpus: Corpus, mesh: Mesh) -> "NewTokens":
    from jaxhp.run.load.adapter import TABLES
    from jaxhp.run.load.new_tokens import find_new_tokens
    from jaxhp.run.load.weights import ModelWeights

    weights, whole = ModelWeights(source), jax.NamedSharding(mesh, jax.P())
    tables = {}
    for name in weights.stored.types.keys() & TABLES:
        stored = weights.stored.types[name]
        like = stored.update(shape=(source.settings["model.vocab"], stored.shape[1]), sharding=whole)
        tables[name] = np.asarray(weights.read({name: like})[name])
    return find_new_tokens(tables, source.tokenizer(None) or tokenizer, tokenizer, corpus.train)


def _can_keep_adapters(source: ModelSource, recipe: Recipe, own: OwnParts, tokens: list[int]) -> bool:
    """Whether the run's adapters have room for all that the model's own change, so that they can go on from those."""
    from jaxhp.core.parameters import is_factor
    from jaxhp.run.load.weights import ModelWeights
    from jaxhp.run.setup.model import BuiltModel

    if not recipe.config.lora.rank or (source.adapter and source.adapter.replaced):
        return False
    if not source.adapter and not source.settings.get("lora.rank"):
        return False
    if not _adapted_tokens(source) <= set(tokens):
        return False
    ours, theirs = BuiltModel(recipe, own).declared, ModelWeights(source).stored.types
    return all(
        name in ours and np.less_equal(theirs[name].shape, ours[name].shape).all() for name in filter(is_factor, theirs)
    )
