"""A run's length, batch, context and rate, from the size of its data. None of them may follow from the mesh."""

import math

from jaxhp.base.arithmetic import round_up
from jaxhp.base.config.flat import Flat
from jaxhp.base.config.settings import Config
from jaxhp.base.errors import InputError
from jaxhp.base.terminal import muted
from jaxhp.data.find.defaults import kinds_of
from jaxhp.data.sampling.corpus import Corpus
from jaxhp.run.settings.drafts import Drafts
from jaxhp.run.settings.merge import MergedSettings
from jaxhp.run.settings.objective import draws_of, form_for
from jaxhp.run.settings.origin import room_for_conversations
from jaxhp.run.settings.recipe import Recipe

EPOCHS = 3
LONG_EPOCH = 1000  # steps; data that gives more is passed over once
ENOUGH_STEPS = 200  # for which the usual rates are meant
LEAST_BATCH = 8  # which the usual host's devices divide
LEAST_CONTEXT = 16
CONTEXT_STEP = 32  # where each sequence is padded to the context. The devices that share one must divide it
LONGEST_PAIR = 1024  # as in TRL: one long pair would slow every step
MOST_SPEED_UP = 5  # of the rate, in a run that has too few steps


def sized(merged: MergedSettings, drafts: Drafts) -> tuple[MergedSettings, Corpus]:
    """Opens the data. Unless `steps` is given, a fine-tune makes a few epochs, in steps small enough to be many."""
    free, roomy = _free(merged), merged
    if merged.source and "model.context" in free:
        roomy = merged.with_defaults({"model.context": _room(merged.config, merged.source.settings)})
    corpus = drafts.corpus(roomy)
    if free:
        merged = merged.with_defaults(_sizes(corpus, drafts.recipe(roomy), merged.config.model.context, free))
    try:
        batch, config = drafts.recipe(merged).layout.batch, merged.config
    except InputError as error:
        sizes = f"--batch.size {merged.config.batch.size} and --model.context {merged.config.model.context}"
        raise InputError(f"{error} The size of the data led to {sizes}: give others to suit this layout.") from None
    if config.model.context != roomy.config.model.context:
        with muted(True):  # the same conversations, of which all has been said
            corpus = drafts.corpus(merged)
    if not config.epochs and "steps" not in free:
        return merged, corpus

    epochs = config.epochs or (1 if corpus.epoch > LONG_EPOCH * batch else EPOCHS)
    chosen: Flat = {"steps": max(math.ceil(round(epochs * corpus.epoch / batch, 6)), 1)}
    if "optimizer.lr" in free:
        speed_up = min(max(ENOUGH_STEPS / chosen["steps"], 1) ** 0.5, MOST_SPEED_UP)
        chosen["optimizer.lr"] = float(f"{config.optimizer.lr * speed_up:.1g}")
    return merged.with_defaults(chosen), corpus


def _room(config: Config, model: Flat) -> int:
    room = room_for_conversations(model)
    if draws := draws_of(config):
        return min(room + draws.tokens, max(room, model["model.max_context"]))
    return min(room, LONGEST_PAIR) if form_for(config) == "pairs" else room


def _free(merged: MergedSettings) -> set[str]:
    """The settings to choose."""
    if not merged.is_tuning:
        return set()
    batch, data = merged.config.batch, merged.config.data
    may_choose = {
        "steps": True,
        "optimizer.lr": merged.is_free("steps"),
        "batch.size": merged.is_free("steps") and not (batch.local or (batch.micro and batch.accumulation)),
        # Anywhere else the context decides what a token can see.
        "model.context": form_for(merged.config) != "windows" or (data.separate_documents and kinds_of(data) == {True}),
    }
    return {key for key, may in may_choose.items() if may and merged.is_free(key)}


def _sizes(corpus: Corpus, roomy: Recipe, inherited_context: int, free: set[str]) -> Flat:
    """Halves the batch, and then the context of conversations, until the run has enough steps to learn in."""
    batch, context = roomy.layout.batch, roomy.context
    holds_all = min(max(1 << (corpus.longest - 2).bit_length(), LEAST_CONTEXT), context)
    if form_for(roomy.config) != "windows":  # nothing is packed, so more room is only more padding
        longest = corpus.longest + (roomy.draws.tokens if roomy.draws else 0)
        context = inherited_context = holds_all = min(round_up(longest - 1, CONTEXT_STEP), context)
    tokens = (roomy.config.epochs or EPOCHS) * corpus.epoch * context
    if "steps" not in free:
        return {"model.context": max(inherited_context, holds_all)}
    while (
        "batch.size" in free and corpus.repeats == 1 and batch > LEAST_BATCH and tokens < ENOUGH_STEPS * batch * context
    ):
        batch //= 2
    while context > holds_all and tokens < ENOUGH_STEPS * batch * context:
        context = max(context // 2, holds_all)
    return {key: value for key, value in {"batch.size": batch, "model.context": context}.items() if key in free}
