"""Preferences: a prompt with a chosen and a rejected reply, as two sequences.

A malformed record raises ValueError, whose text continues a sentence that names the line.
"""

import itertools
import os
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from jaxhp.data.chat.alpaca import questions_of
from jaxhp.data.chat.conversations import ConversationEncoding, Index
from jaxhp.data.chat.messages import Conversation, is_wanted, read_conversation, without_replies
from jaxhp.data.chat.plain import is_plain, joined
from jaxhp.data.chat.sequences import Sequences
from jaxhp.data.chat.targets import Rendering, common_ids
from jaxhp.data.chat.template import ChatTemplate
from jaxhp.data.chat.turns import LeftOut
from jaxhp.data.find.kinds import Input
from jaxhp.data.formats.fields import (
    SIDES,
    has_messages,
    has_sides,
    is_one_message,
    parsed,
    quoted,
    require_characters_in,
    shown,
)
from jaxhp.data.formats.reading import Reading
from jaxhp.data.tokenizers.tokenizer import Tokenizer

_ASKING = ("question", "query", "input", "system", "tools")  # fields that are of use only beside a prompt
_NO_PROMPT = "it has no prompt, and chosen and rejected do not begin with the same one. Put it in the field prompt."


class PairEncoding(ConversationEncoding):
    """Each record gives two sequences, the chosen one first, or none."""

    def __init__(
        self, inputs: Sequence[Input], tokenizer: Tokenizer, reading: Reading, advance: Callable[[int], None]
    ) -> None:
        super().__init__(inputs, tokenizer, reading, advance)
        self._shared = array("q")

    @property
    def index(self) -> Index:
        return super().index._replace(shared=np.array(self._shared))

    @property
    def _kept(self) -> int:
        return self.documents

    def _renderings(self, record: dict) -> Iterator[Rendering]:
        if not has_sides(record):
            raise ValueError(f"a pair needs the fields chosen and rejected, but it has {quoted(record)}. Rename them.")
        require_characters_in(record)
        try:
            sides = _sides(record, self._template) if is_wanted(record) else []
        except LeftOut as reason:
            self._left_out[str(reason)] += 1
            return
        if len(sides) == len(SIDES):
            self._shared.append(common_ids(sides[0].ids, sides[1].ids))
            yield from sides


def encoding_of(reading: Reading) -> type[ConversationEncoding]:
    """The one for records that have targets of their own."""
    return PairEncoding if reading.form == "pairs" else ConversationEncoding


def _sides(record: dict, template: ChatTemplate) -> list[Rendering]:
    """The sequence of each side that has a target."""
    record = record | {name: _side(record, name) for name in SIDES}
    are_texts = all(isinstance(record[name], str) for name in SIDES)
    prompt, texts = _prompt(record, are_texts), [record[name] for name in SIDES]
    if are_texts and not prompt:  # a common beginning may end within a reply, so it is no user's turn
        prompt = _common_text(record)
        return _aligned([side for text in texts for side in joined(prompt, text[len(prompt) :], template)])
    record |= {"prompt": prompt}
    if are_texts and is_plain(record, template):
        return _aligned([side for text in texts for side in joined(record["prompt"], text, template)])
    conversations = _conversations(record, template)
    sides = [side for conversation in conversations for side in _sequence(conversation, template)]
    return _aligned(sides) if _begin_together(conversations) else sides


def _side(record: dict, name: str) -> str | list:
    value = record[name]
    if is_one_message(message := parsed(value)):
        return [message]
    if has_messages(record, name):
        return list(parsed(value))
    if not isinstance(value, str):
        raise ValueError(f"{name} is {shown(value)}, not a string or a list of messages. Mend or remove the line.")
    return value


def _prompt(record: dict, are_texts: bool) -> object:
    """What the sides reply to. ShareGPT's and Alpaca's records have it where a conversation of theirs would."""
    if (prompt := record.get("prompt")) not in (None, "", []):
        return prompt
    if are_texts or all(len(record[name]) == 1 for name in SIDES):
        if name := next((name for name in ("messages", "conversations") if record.get(name)), None):
            return without_replies(record, name) or None
        if record.get("instruction") is not None:
            return questions_of(record)
    return None


def _common_text(record: dict) -> str:
    """What both sides begin with, without a last space, which goes with the word that follows it."""
    # Two replies may begin alike by chance, and what they answer would then be lost.
    if "prompt" in record:
        raise ValueError("prompt is empty. Mend or remove the line.")
    if name := next((name for name in _ASKING if name in record), None):
        raise ValueError(f"it has no prompt, so its {name} would be lost. Put what is asked in the field prompt.")
    if not (common := os.path.commonprefix([record[name] for name in SIDES]).removesuffix(" ")):  # noqa: RUF071
        raise ValueError(_NO_PROMPT)
    return common


def _conversations(record: dict, template: ChatTemplate) -> list[Conversation]:
    """Each side after its prompt, of which no turn is trained on."""
    if record["prompt"] is not None and not any(_has_prompt(record, name, template) for name in SIDES):
        return [read_conversation(record, "prompt", template, reply=name) for name in SIDES]
    if text := next((name for name in SIDES if isinstance(record[name], str)), None):
        raise ValueError(f"{text} is a string, but the other side is a whole conversation. Give both in one form.")
    conversations = [read_conversation(record | {"prompt": None}, name, template) for name in SIDES]
    alike = zip(*([turn.message for turn in turns[:-1]] for turns, _ in conversations), strict=False)
    shared = len(list(itertools.takewhile(lambda both: both[0] == both[1], alike)))
    if not all(any(turn.message["role"] != "assistant" for turn in turns) for turns, _ in conversations):
        raise ValueError(_NO_PROMPT)
    for turns, _ in conversations:
        turns[:shared] = (replace(turn, is_trained=False) for turn in turns[:shared])
    return conversations


def _has_prompt(record: dict, name: str, template: ChatTemplate) -> bool:
    """Whether a side is a whole conversation, as UltraFeedback's are, which `prompt` only repeats."""

    def said(field: str) -> list[tuple[str, str]]:
        turns, _ = read_conversation({field: record[field]}, field, template)
        return [(turn.message["role"], turn.message["content"]) for turn in turns]

    if isinstance(record[name], str):
        return False
    if not has_messages(record, "prompt"):
        return any(role == "user" for role, _ in said(name))
    prompt = said("prompt")
    return said(name)[: len(prompt)] == prompt


def _sequence(conversation: Conversation, template: ChatTemplate) -> list[Rendering]:
    """One, or none if no turn is trained on. Raises LeftOut unless that holds all the trained turns."""
    sequences = Sequences(conversation, template)
    renderings = list(sequences)
    if sequences.left_out:
        raise LeftOut(next(iter(sequences.left_out)))
    if len(renderings) > 1:
        raise LeftOut("the chat template rewrites a turn of a reply once another follows")
    return renderings


def _begin_together(conversations: list[Conversation]) -> bool:
    """Whether the targets of both begin with the same turn, and no mask holds them back."""
    firsts = {
        next((number for number, turn in enumerate(turns) if turn.is_trained), None) for turns, _ in conversations
    }
    return len(firsts) == 1 and not any(turn.masked for turns, _ in conversations for turn in turns)


def _aligned(sides: list[Rendering]) -> list[Rendering]:
    """Where one reply merges with the prompt's last token, both begin there, so that both follow the same tokens."""
    first = min((side.targets[0][0] for side in sides), default=0)
    if len(sides) < len(SIDES) or first > common_ids(sides[0].ids, sides[1].ids):
        return sides
    return [side._replace(targets=[(first, side.targets[0][1]), *side.targets[1:]]) for side in sides]
