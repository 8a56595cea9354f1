"""Conversations in files of records, and their tokens."""

from array import array
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np

from jaxhp.base.errors import InputError
from jaxhp.base.terminal import counted
from jaxhp.data.chat.alpaca import with_messages
from jaxhp.data.chat.messages import is_wanted, read_conversation
from jaxhp.data.chat.plain import plain_renderings
from jaxhp.data.chat.released import released_renderings
from jaxhp.data.chat.sequences import Sequences
from jaxhp.data.chat.targets import Rendering
from jaxhp.data.chat.template import ChatTemplate
from jaxhp.data.find.kinds import Input
from jaxhp.data.formats.fields import CONVERSATION_FIELDS, SIDES, is_alpaca, require_characters_in
from jaxhp.data.formats.places import Place, Records
from jaxhp.data.formats.reading import Form, Reading
from jaxhp.data.formats.records import records
from jaxhp.data.prepare.encoding import token_dtype
from jaxhp.data.tokenizers.tokenizer import Tokenizer


class Index(NamedTuple):
    """What a stream of conversations' tokens holds. Its sequences lie end to end."""

    lengths: np.ndarray  # int64 [sequence]
    conversations: np.ndarray  # int64 [sequence]: the number of each one's conversation, as some have several
    targets: np.ndarray  # int64 [run, 2]: the start and stop in the stream of each run of tokens that the loss is on
    unanswered: int  # conversations that were left out, as they ask for no turn to be trained on
    ends: np.ndarray  # int64 [turn]: where in the stream each trained turn stops
    left_out: Counter[str]  # turns that were to be trained on and are not, by the reason. Of pairs, it counts pairs
    shared: np.ndarray  # int64 [pair]: how many tokens its two sequences begin with alike. Empty for conversations

    @classmethod
    def joined(cls, parts: Sequence["Index"]) -> "Index":
        """That of the parts' streams, end to end."""
        tokens = np.cumsum([0, *(part.lengths.sum() for part in parts)])
        conversations = np.cumsum([0, *(part.conversations.max(initial=-1) + 1 for part in parts)])
        return cls(
            np.concatenate([part.lengths for part in parts]),
            np.concatenate([part.conversations + first for part, first in zip(parts, conversations, strict=False)]),
            np.concatenate([part.targets + first for part, first in zip(parts, tokens, strict=False)]),
            sum(part.unanswered for part in parts),
            np.concatenate([part.ends + first for part, first in zip(parts, tokens, strict=False)]),
            sum((part.left_out for part in parts), Counter()),
            np.concatenate([part.shared for part in parts]),
        )

    def omissions(self, form: Form = "windows") -> list[str]:
        """What is not trained on, whatever the context."""
        noun = "pair" if form == "pairs" else "conversation"
        unanswered = f"{counted(self.unanswered, noun)} with no assistant turn to train on"
        return [*_described(self.left_out, form), *([unanswered] if self.unanswered else [])]


def _unit(form: Form) -> str:
    """What is trained on whole, or left out."""
    return "pair" if form == "pairs" else "turn"


def _described(left_out: Counter[str], form: Form) -> list[str]:
    return [f"{counted(count, _unit(form))}, as {reason}" for reason, count in left_out.most_common()]


def holds_conversations(source: Input, reading: Reading) -> bool | None:
    """Whether the first record of a raw input is one. None if the file is empty, or that record is unreadable."""
    if not source.has_fields:
        return False
    with suppress(InputError), closing(_records(source, reading, lambda _: None)) as lines:  # it is refused when read
        return next((reading.is_conversation(record) for _, record in lines), None)
    return None


def _records(source: Input, reading: Reading, advance: Callable[[int], None]) -> Records:
    fields = [reading.field, *CONVERSATION_FIELDS, *(SIDES if reading.form == "pairs" else ())]
    return records(source, fields, advance, decodes_json=not reading.as_released)


class ConversationEncoding:
    """Iterates over the ids of each sequence of `inputs`. Once that has ended, `index` describes them."""

    def __init__(
        self, inputs: Sequence[Input], tokenizer: Tokenizer, reading: Reading, advance: Callable[[int], None]
    ) -> None:
        self._inputs, self._reading, self._advance = inputs, reading, advance
        self._template = ChatTemplate(tokenizer, reading.template_date)
        self.dtype = token_dtype(tokenizer)
        self.documents = self._unanswered = self._tokens = 0  # so far
        self._lengths, self._conversations, self._targets, self._ends = (array("q") for _ in range(4))
        self._left_out: Counter[str] = Counter()

    def __iter__(self) -> Iterator[np.ndarray]:
        return (rendering.ids.astype(self.dtype) for _, rendering in self.sequences())

    def sequences(self) -> Generator[tuple[Place, Rendering], None, None]:
        """Each with the place of its record."""
        for source in self._inputs:
            kept_before, left_out_before, first = self._kept, self._left_out.copy(), None
            for place, record in _records(source, self._reading, self._advance):
                with place.blamed():
                    yield from ((place, rendering) for rendering in self._encoded(record))
                first = first or (place if self._left_out.total() > left_out_before.total() else None)
            left_out, kept = self._left_out - left_out_before, self._kept - kept_before
            if first and left_out.total() > kept:
                raise _mostly_left_out(first, left_out, kept, self._reading.form)

    @property
    def index(self) -> Index:
        lengths, conversations, targets = map(np.array, (self._lengths, self._conversations, self._targets))
        runs, ends = targets.reshape(-1, 2), np.array(self._ends)
        return Index(lengths, conversations, runs, self._unanswered, ends, self._left_out, np.zeros(0, np.int64))

    @property
    def _kept(self) -> int:
        """How many are trained on so far, of what `left_out` counts."""
        return len(self._ends)

    def _encoded(self, record: dict) -> Iterator[Rendering]:
        tokens_before, lost_before = self._tokens, self._left_out.total()
        for ids, targets, ends in self._renderings(record):
            self._lengths.append(len(ids))
            self._conversations.append(self.documents)
            self._targets.extend(self._tokens + bound for run in targets for bound in run)
            self._ends.extend(self._tokens + end for end in ends)
            self._tokens += len(ids)
            yield Rendering(ids, targets, ends)
        if self._tokens > tokens_before:
            self.documents += 1
        elif self._left_out.total() == lost_before:
            self._unanswered += 1

    def _renderings(self, record: dict) -> Iterator[Rendering]:
        """Counts what is left out. Raises ValueError, whose text continues a sentence that names the line."""
        field = self._reading.field
        if not self._reading.is_conversation(record):
            raise ValueError(
                "the file began with conversations, so each line needs messages, or prompt and completion, or "
                f"instruction and output, and no text in the field {field}."
            )
        if self._reading.as_released:
            yield from released_renderings(record, self._template)
            return
        require_characters_in(record)
        if not is_wanted(record):
            return
        if is_alpaca(record, field):
            record = with_messages(record)
        if (plain := plain_renderings(record, field, self._template)) is not None:
            yield from plain
            return
        sequences = Sequences(read_conversation(record, field, self._template), self._template)
        yield from sequences
        self._left_out.update(sequences.left_out)


def _mostly_left_out(first: Place, left_out: Counter[str], kept: int, form: Form) -> InputError:
    return InputError(
        f"most of the {_unit(form)}s in {first.source.path} cannot be trained on, the first in {first.unit} "
        f"{first.number:,}. Of {left_out.total() + kept:,}, these would be left out: "
        f"{'; '.join(_described(left_out, form))}. Use a model or a chat_template.jinja that renders them, or take "
        "those fields out of the file."
    )
