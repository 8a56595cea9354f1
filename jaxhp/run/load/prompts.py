"""From texts, conversations and records to the tokens that a model continues."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from jaxhp.base.errors import InputError
from jaxhp.data.chat import ChatTemplate
from jaxhp.data.chat.asking import asking_ids, prompt_in, require_embedded
from jaxhp.data.chat.messages import Turn, read_conversation
from jaxhp.data.formats.fields import shown
from jaxhp.data.tokenizers.tokenizer import Tokenizer
from jaxhp.run.load.model_source import ModelSource
from jaxhp.run.load.provenance import stop_tokens

_FIELDS = ("messages", "conversations", "prompt")  # the first that a record has is its prompt


class Prompt(NamedTuple):
    ids: list[int]
    shown: list[int]  # the text that is continued. A reply in a conversation continues none
    is_chat: bool


class Prompts:
    """A fault in one prompt raises ValueError, whose text continues a sentence that names it.

    Args:
      vocab: the model's.
      chat: a text is a user's turn.
      system: a system turn, for each conversation.
    """

    def __init__(self, source: ModelSource, tokenizer: Tokenizer, vocab: int, chat: bool, system: str | None) -> None:
        if system is not None and not chat:
            raise InputError("system is given, but chat is off. Add --chat.")
        self._source, self._tokenizer, self._vocab, self._chat, self._system = source, tokenizer, vocab, chat, system

    def read(self, prompt: object) -> Prompt:
        """A text, a list of messages, or a record that has either as `prompt` or `messages`."""
        record = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
        name = next((name for name in _FIELDS if record.get(name) is not None), None)
        if name is None:
            raise ValueError(f"it has neither prompt nor messages, but {shown(list(record), 80)}.")
        value = prompt_in(record, name)
        if name != "prompt" or not isinstance(value, str):
            found = self._conversation(record | {"messages": value, "prompt": None})
        elif self._chat:
            found = self._conversation(record | {"messages": [{"role": "user", "content": value}], "prompt": None})
        else:
            found = self._text(value)
        if not found.ids:
            raise ValueError("the prompt is empty, and the tokenizer has no end-of-text token to start from.")
        require_embedded(found.ids, self._vocab, self._tokenizer)
        return found

    def stop_tokens(self, is_chat: bool) -> set[int]:
        ends = {self._tokenizer.eot, self._template.end_of_turn() if is_chat else None}
        return {token for token in (*ends, *stop_tokens(self._source.provenance)) if token is not None}

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._tokenizer, self._source.settings.get("data.template_date"))

    def _text(self, text: str) -> Prompt:
        tokenizer = self._tokenizer
        start, ids = tokenizer.start if self._source.expects_start else (), tokenizer.encode(text).tolist()
        return Prompt([*start, *ids] or ([] if tokenizer.eot is None else [tokenizer.eot]), ids, False)

    def _conversation(self, record: dict[str, Any]) -> Prompt:
        """It is read as for training, so the model is asked in the form that it has learned."""
        conversation = read_conversation(record, "messages", self._template)
        turns = conversation.turns
        if self._system is not None and turns and turns[0].message["role"] != "system":
            turns.insert(0, Turn({"role": "system", "content": self._system}, is_trained=False))
        return Prompt(asking_ids(conversation, self._template), [], True)
