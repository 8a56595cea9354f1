"""What a record is, by its fields."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

MEDIA = ("image", "images", "videos", "audios")
RECORD_MARKS = ("weight", "loss_weight", "train", "label")  # that keep a whole record out of the loss
TOKEN_MASKS = ("completion_mask", "assistant_masks")
TEXTS = ("text", "system", "instruction", "input", "output")  # never a list, whatever they begin with
LISTS = (  # or objects
    *("messages", "conversations", "history", "tools", "functions", "chat_template_kwargs"),
    *("input_ids", "labels", "attention_mask", "seq_lengths", *TOKEN_MASKS, *MEDIA),
)
CONVERSATION_FIELDS = ("prompt", "completion", "system", "instruction", "input", "output", *LISTS, *RECORD_MARKS)
_WHOLE = ("messages", "conversations", "input_ids")  # each is a conversation by itself
SIDES = ("chosen", "rejected")  # of a pair
FOR_PAIRS = "To train on chosen and rejected, add --objective dpo."  # for messages
FOR_PROMPTS = "To train on prompts alone, add --grpo.rewards or --distill.teacher."


def is_conversation(record: dict, field: str) -> bool:
    """Whether it has targets of its own. `field` is the one that would hold a text, and may hold messages instead."""
    if field == "text" and record.get("input_ids") and any(record.get(mask) for mask in ("labels", *TOKEN_MASKS)):
        return True
    if (value := record.get(field)) is not None:
        return has_messages(record, field) or (field == "input_ids" and isinstance(value, list))
    return bool(record.keys() & _WHOLE) or _has_completion(record) or is_alpaca(record, field)


def is_alpaca(record: dict, field: str) -> bool:
    """Whether it has an instruction and an output, and no conversation in another form."""
    if not record.keys() >= {"instruction", "output"} or has_messages(record, field):
        return False
    is_completed = record.get("completion") is not None and bool(record.get("prompt") or record["completion"])
    return not is_completed and all(record.get(name) is None for name in _WHOLE)


def messages_field(record: dict, field: str) -> str | None:
    """The field with its messages. None if it has a prompt and a completion instead."""
    if has_messages(record, field):
        return field
    names = [name for name in ("messages", "conversations") if name in record]
    filled = [name for name in names if record[name] is not None]
    return next(iter(filled if filled or _has_completion(record) else names), None)


def has_messages(record: dict, field: str) -> bool:
    value = record.get(field) if field == "text" else parsed(record.get(field))
    return are_messages(value) or (field == "messages" and isinstance(value, list))


def are_messages(value: object) -> bool:
    return isinstance(value, list) and any(map(_is_message, value))


def is_one_message(value: object) -> bool:
    return isinstance(value, dict) and (value.keys() >= {"role", "content"} or value.keys() >= {"from", "value"})


def has_sides(record: dict) -> bool:
    return all(name in record for name in SIDES)


def _has_completion(record: dict) -> bool:
    return record.keys() >= {"prompt", "completion"}


def _is_message(value: object) -> bool:
    return isinstance(message := parsed(value), dict) and ("role" in message or "from" in message)


def parsed(value: Any) -> Any:
    """The list or object, if `value` is one written as JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def shown(value: object, limit: int = 40) -> str:
    """A record's value, for a message. Parquet's may be of a type that JSON lacks."""
    return json.dumps(value, default=repr)[:limit]


def quoted(names: Iterable[str]) -> str:
    """A record's fields, for a message."""
    return ", ".join(map(repr, names))[:120] or "none"


def require_characters_in(value: object) -> None:
    """In each text that a record or a value of one holds."""
    require_characters(json.dumps(value, ensure_ascii=False, default=lambda _: None))


def require_characters(text: str) -> None:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            half = f"\\u{ord(text[error.start]):x}"
            raise ValueError(f"{half} is half of a surrogate pair, not a character. Mend or remove it.") from None
