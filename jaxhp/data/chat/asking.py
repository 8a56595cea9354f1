"""The tokens that ask a model for a reply, in the form in which it has learned to be asked.

A fault raises ValueError, whose text continues a sentence that names the prompt.
"""

from collections.abc import Sequence

from jaxhp.data.chat.messages import Conversation
from jaxhp.data.chat.template import ChatTemplate
from jaxhp.data.formats.fields import require_characters_in, shown
from jaxhp.data.tokenizers.tokenizer import Tokenizer


def prompt_in(record: dict, name: str) -> str | list:
    """The text or the messages in that field."""
    if not isinstance(value := record[name], str | list):
        raise ValueError(f"{name} is {shown(value)}, not a string or a list of messages.")
    require_characters_in(value)
    return value


def asking_ids(conversation: Conversation, template: ChatTemplate) -> list[int]:
    """Its messages, and then the generation prompt."""
    turns, variables = conversation
    if unreadable := next((turn.unreadable for turn in turns if turn.unreadable), None):
        raise ValueError(f"it has {unreadable}, but the model reads only text.")
    if not turns or turns[-1].message["role"] == "assistant":
        raise ValueError("its messages leave nothing to reply to. End them with a user's turn or a tool's result.")
    return template.tokenizer.encode(template.render([turn.message for turn in turns], variables, asks=True)).tolist()


def require_embedded(ids: Sequence[int], vocab: int, tokenizer: Tokenizer) -> None:
    if (last := max(ids)) >= vocab:
        raise ValueError(f"the prompt holds {tokenizer.decode([last])}, which the model has no embedding for.")
