"""Prompts in files of records, for a model to reply to while it trains."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jaxhp.data.chat.alpaca import questions_of
from jaxhp.data.chat.asking import asking_ids, prompt_in
from jaxhp.data.chat.messages import read_conversation, without_replies
from jaxhp.data.chat.plain import is_plain, missing_start
from jaxhp.data.chat.template import ChatTemplate, Message
from jaxhp.data.find.kinds import Input
from jaxhp.data.formats.fields import has_messages, quoted
from jaxhp.data.formats.reading import Reading
from jaxhp.data.formats.records import records
from jaxhp.data.tokenizers.tokenizer import Tokenizer

_FIELDS = ("prompt", "messages", "conversations", "instruction")  # the first that a record fills is its prompt


@dataclass(frozen=True)
class Prompt:
    ids: Sequence[int]  # ready to be continued
    is_chat: bool  # whether a reply ends with the chat template's end of a turn
    given: str | list[Message]  # as a reward function gets it
    columns: dict  # the record's other fields, and its messages if they are not its `prompt`
    place: str  # the file and the line


def read_prompts(source: Input, tokenizer: Tokenizer, reading: Reading) -> list[Prompt]:
    """All of a file's, each with all of the file's columns."""
    prompts = list(each_prompt(source, tokenizer, reading))
    lacking = dict.fromkeys(name for prompt in prompts for name in prompt.columns)
    return [replace(prompt, columns=lacking | prompt.columns) for prompt in prompts]


def each_prompt(source: Input, tokenizer: Tokenizer, reading: Reading) -> Iterator[Prompt]:
    template = ChatTemplate(tokenizer, reading.template_date)
    for place, record in records(source, None, lambda _: None, has_marks=False):
        with place.blamed():
            name = _field_of(record, reading)
            ids, given = _asked(record, name, template)
        columns = {key: value for key, value in record.items() if key != "prompt" or name != "prompt"}
        yield Prompt(array("i", ids), bool(tokenizer.chat_templates), given, columns, str(place))


def _field_of(record: dict, reading: Reading) -> str:
    names = _FIELDS if reading.has_default_field else (reading.field,)
    if name := next((name for name in names if record.get(name) not in (None, "", [])), None):
        return name
    if name := next((name for name in names if name in record), None):
        raise ValueError(f"{name} is empty. Mend or remove the line.")
    wanted = "prompt or messages" if reading.has_default_field else f"field {reading.field!r}"
    raise ValueError(f"there is no {wanted} (it has {quoted(record)}). Name the prompt's field with --data.field.")


def _asked(record: dict, name: str, template: ChatTemplate) -> tuple[list[int], str | list[Message]]:
    """The ids, and the prompt as it is given. Raises ValueError, whose text continues a sentence that names a line."""
    value = prompt_in(record, name)
    if name == "instruction":
        name, value = "messages", questions_of(record)
    elif name != "prompt" and (has_messages(record, name) or name in _FIELDS):
        value = without_replies(record, name)
    elif isinstance(value, str) and not has_messages(record, name):
        return _text_ids(record | {"prompt": value}, template), value
    if not has_messages(record := record | {name: value}, name):
        raise ValueError(f"{name} has no message to reply to. Give it a user's turn, with a role and a content.")
    conversation = read_conversation(record, name, template)
    return asking_ids(conversation, template), [turn.message for turn in conversation.turns]


def _text_ids(record: dict, template: ChatTemplate) -> list[int]:
    """Those that the `prompt` would have before a `completion`."""
    if not is_plain(record, template):
        messages = [{"role": "user", "content": record["prompt"]}]
        return asking_ids(read_conversation(record | {"messages": messages}, "messages", template), template)
    if not len(ids := template.tokenizer.encode(record["prompt"])):
        raise ValueError("the prompt has no tokens. Mend or remove the line.")
    return [*missing_start(ids, template.tokenizer), *ids.tolist()]
