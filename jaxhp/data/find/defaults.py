"""The data settings whose defaults follow from what the inputs hold."""

import datetime

from jaxhp.base.config.flat import Flat
from jaxhp.base.config.settings import DataSettings
from jaxhp.base.terminal import warn
from jaxhp.data.find.forms import form_in
from jaxhp.data.find.inputs import find_inputs
from jaxhp.data.find.sources import named_inputs
from jaxhp.data.formats.reading import Form, Reading
from jaxhp.data.prepare.prepared import are_conversations, read_record
from jaxhp.data.tokenizers.tokenizer import Tokenizer


def form_of(settings: DataSettings) -> Form:
    """What the training inputs plainly hold, by their first records."""
    return form_in(find_inputs(settings.train, lambda _: None, use="training"), Reading.of(settings))


def data_defaults(
    settings: DataSettings, tokenizer: Tokenizer | None, expects_start: bool, form: Form = "windows"
) -> Flat:
    """Values for those that `settings` leaves unset.

    Args:
      expects_start: whether the model has learned to see a start token before each document.
    """
    inputs = named_inputs(settings)
    kinds = {source: are_conversations(source, Reading.of(settings, form=form)) for source in inputs}
    chosen: Flat = {}
    if any(kinds.values()):
        if form == "windows":  # elsewhere a row holds one sequence
            chosen["separate_documents"] = True
        if tokenizer and tokenizer.reads_date:
            chosen["template_date"] = datetime.date.today().isoformat()
    text = [source for source in inputs if kinds[source] is False]
    has_start = {
        source.path.parent: read_record(source.path.parent).start_token for source in text if source.kind == "prepared"
    }
    lacking = [folder for folder, has in has_start.items() if not has]
    wants_start = expects_start and tokenizer is not None and bool(tokenizer.start)
    can_add_start = form != "windows" or any(source.raw for source in text)
    if not lacking and (has_start or (wants_start and can_add_start)):
        chosen["start_token"] = True
    elif lacking and wants_start and settings.start_token is None:
        warn(f"the model expects a start token before each text, which {lacking[0]} lacks. Prepare it with one.")
    return {f"data.{key}": value for key, value in chosen.items() if getattr(settings, key) is None}


def kinds_of(settings: DataSettings) -> set[bool]:
    """Whether each input that is not empty holds conversations."""
    kinds = (are_conversations(source, Reading.of(settings)) for source in named_inputs(settings))
    return {kind for kind in kinds if kind is not None}
