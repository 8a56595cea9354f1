"""Recipes for commands that read no data."""

import os
from contextlib import suppress

from jaxhp.base.config.flat import Flat
from jaxhp.base.errors import InputError
from jaxhp.base.terminal import warn
from jaxhp.data.find.defaults import data_defaults, form_of
from jaxhp.data.formats.reading import Form
from jaxhp.data.tokenizers.tokenizer import load_tokenizer
from jaxhp.run.settings.merge import MergedSettings, merge_settings
from jaxhp.run.settings.objective import form_for
from jaxhp.run.setup.job import find_tokenizer
from jaxhp.run.setup.post_training import with_objective


def merge_without_data(
    given: Flat, own: frozenset[str] = frozenset(), stored: Flat | None = None
) -> tuple[MergedSettings, int | None]:
    """The settings, and the tokenizer's vocabulary if the model does not state its own."""
    merged = merge_settings(given, own, stored)
    data = merged.config.data
    at_hand = all(map(os.path.exists, (*data.train, *data.validation)))
    found: Form = "windows"
    with suppress(InputError):  # `train` would refuse that data, but its shapes can still be planned for
        found = form_of(data) if at_hand else found
    merged = with_objective(merged, found)
    with suppress(InputError):
        merged = merged.with_defaults(data_defaults(data, None, False, form_for(merged.config)) if at_hand else {})
    if merged.config.model.vocab or "model" in own:
        return merged, None
    if not at_hand and not data.tokenizer:
        warn("the data is not here, so the vocabulary is taken to be bytes. Give --data.tokenizer or --model.vocab.")
    tokenizer = find_tokenizer(merged) if at_hand else load_tokenizer(data.tokenizer or "bytes")
    return merged, tokenizer.vocab if tokenizer else None
