"""Whether inputs hold windows, pairs or prompts."""

import itertools
from collections.abc import Sequence
from contextlib import closing, suppress

from jaxhp.base.errors import InputError
from jaxhp.data.chat.messages import read_conversation
from jaxhp.data.chat.template import ChatTemplate
from jaxhp.data.find.kinds import WITH_FIELDS, Input
from jaxhp.data.formats.fields import (
    CONVERSATION_FIELDS,
    FOR_PAIRS,
    SIDES,
    has_sides,
    is_conversation,
    messages_field,
)
from jaxhp.data.formats.reading import Form, Reading
from jaxhp.data.formats.records import records
from jaxhp.data.prepare.prepared import read_record
from jaxhp.data.tokenizers.tokenizer import ByteTokenizer

_LOOKED_AT = 100  # records; a file of conversations may begin with some that have no reply


def form_in(inputs: Sequence[Input], reading: Reading) -> Form:
    """That of the first input that is not empty. Whatever has something to be learned as it is, is windows."""
    for source in inputs:
        if source.kind == "prepared":
            return read_record(source.path.parent).form
        if not (source.has_fields and reading.has_default_field):
            return "windows"
        if first := _first_records(source, 1):
            form = _form_of(first[0])
            is_plain = form == "windows" or "windows" not in map(_form_of, _first_records(source, _LOOKED_AT))
            return form if is_plain else "windows"
    return "windows"


def unused_preferences(inputs: Sequence[Input], reading: Reading) -> Input | None:
    """The first input, if it is read as text or conversations and also has pairs."""
    if inputs and inputs[0].has_fields and reading.form == "windows" and reading.has_default_field:
        for record in _first_records(inputs[0], 1):
            return inputs[0] if has_sides(record) and _form_of(record) == "windows" else None
    return None


def require_form(inputs: Sequence[Input], reading: Reading) -> None:
    """Refuses an input that cannot be read so, whatever its records are."""
    form = reading.form
    if form == "pairs" and not reading.has_default_field:
        raise InputError(
            f"the field is set to {reading.field!r}, but pairs are read from chosen and rejected. Leave it out."
        )
    for source in (source for source in inputs if not source.has_fields):
        is_prepared = source.kind == "prepared"
        path = source.path.parent if is_prepared else source.path
        held = read_record(path).form if is_prepared else "windows"
        if held != form == "windows":
            raise InputError(f"{path} was prepared as pairs, not as text or conversations. {FOR_PAIRS}")
        if held != form:
            remedy = ", or prepare them with --pairs" if is_prepared and form == "pairs" else ""
            raise InputError(f"{path} holds no {form}. Give them as records, in {WITH_FIELDS}{remedy}.")


def _first_records(source: Input, count: int) -> list[dict]:
    """Up to one that is unreadable, which is refused when the file is read."""
    found: list[dict] = []
    with (
        suppress(InputError),
        closing(records(source, ["text", *CONVERSATION_FIELDS, *SIDES], lambda _: None)) as lines,
    ):
        found.extend(record for _, record in itertools.islice(lines, count))
    return found


def _form_of(record: dict) -> Form:
    if is_conversation(record, "text"):
        if not _is_unanswered(record):
            return "windows"
    elif record.get("text") is not None or not (has_sides(record) or "prompt" in record):
        return "windows"
    return "pairs" if has_sides(record) else "prompts"


def _is_unanswered(record: dict) -> bool:
    """Whether it has messages that end in a user's turn, and of which none is trained on."""
    if record.get("input_ids") is not None or not messages_field(record, "text"):
        return False
    with suppress(ValueError):
        turns, _ = read_conversation(record, "text", ChatTemplate(ByteTokenizer()))  # no template decides either
        return bool(turns) and turns[-1].message["role"] == "user" and not any(turn.is_trained for turn in turns)
    return False
