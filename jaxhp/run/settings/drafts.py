"""Trying settings out, while some of them have yet to be chosen."""

from dataclasses import dataclass, replace

from jaxhp.base.config.layout import MeshShape
from jaxhp.data.find.sources import open_corpus
from jaxhp.data.sampling.corpus import Corpus
from jaxhp.data.tokenizers.tokenizer import Tokenizer
from jaxhp.run.settings.merge import MergedSettings
from jaxhp.run.settings.objective import form_for
from jaxhp.run.settings.recipe import Recipe, resolve
from jaxhp.run.setup.own import OwnParts


@dataclass(frozen=True)
class Drafts:
    """Gives the recipe and the data that some settings would have. It tries nothing on a device."""

    mesh: MeshShape
    platform: str
    tokenizer: Tokenizer | None
    own: OwnParts
    trained_on: str | None  # the data's fingerprint, if the run is resumed

    def recipe(self, merged: MergedSettings) -> Recipe:
        vocab = self.tokenizer.vocab if self.tokenizer else None
        return resolve(merged.config, self.mesh, self.platform, vocab, merged.inherited, merged.own)

    def corpus(self, merged: MergedSettings) -> Corpus:
        recipe = self.recipe(merged)
        if self.own.data is not None:
            return self.own.corpus(recipe)
        text = recipe.model.text
        assert text
        config, draws = recipe.config, recipe.draws
        room = text.context + 1 - draws.tokens if draws else text.context
        corpus = open_corpus(config.data, self.tokenizer, room, text.vocab, self.trained_on, form_for(config))
        return replace(corpus, repeats=draws.completions if draws else 1)
