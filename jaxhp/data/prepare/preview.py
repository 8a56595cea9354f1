"""The examples of raw inputs as a model sees them, for a person to read."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from jaxhp.base.terminal import counted, printable, warn
from jaxhp.data.chat.messages import Span
from jaxhp.data.chat.pairs import encoding_of
from jaxhp.data.chat.prompts import each_prompt
from jaxhp.data.find.kinds import Input
from jaxhp.data.formats.documents import documents
from jaxhp.data.formats.fields import SIDES
from jaxhp.data.formats.reading import Reading
from jaxhp.data.prepare.encoding import separator, start_ids, with_start
from jaxhp.data.prepare.prepared import all_conversations, no_examples
from jaxhp.data.tokenizers.tokenizer import Tokenizer

LONGEST_TEXT = 2000  # characters that are shown of a document, which may be of any size
_TARGET, _CONTEXT = "target | ", "       | "
_GREEN, _PLAIN = "\x1b[32m", "\x1b[0m"


class Example(NamedTuple):
    origin: str
    ids: np.ndarray
    targets: list[Span]


def first_examples(inputs: Sequence[Input], tokenizer: Tokenizer, reading: Reading, count: int) -> list[Example]:
    """Reads no more of the inputs than these need."""
    chat = all_conversations(inputs, reading)
    read = _prompts if reading.form == "prompts" else _sequences if chat else _documents
    if not (examples := read(inputs, tokenizer, reading, count)):
        raise no_examples(inputs, chat, reading.form)
    return examples


def described(example: Example, tokenizer: Tokenizer, in_colour: bool) -> str:
    """A heading, and then the text. The margin marks the targets, so that no text can pass for a mark."""
    targets = sum(stop - start for start, stop in example.targets)
    lines = [f"{printable(example.origin)}: {counted(len(example.ids), 'token')}, {counted(targets, 'target')}"]
    for number, text in enumerate(_runs(example, tokenizer)):
        *ended, last = text.split("\n")
        for line in map(printable, filter(None, [*(f"{line}\n" for line in ended), last])):
            if number % 2:
                lines.append(f"{_GREEN}{_TARGET}{line}{_PLAIN}" if in_colour else _TARGET + line)
            else:
                lines.append(_CONTEXT + line)
    return "\n".join(lines)


def _runs(example: Example, tokenizer: Tokenizer) -> Iterator[str]:
    """The text before the first targets, that of those targets, and so on by turns."""
    bounds = [0, *itertools.chain.from_iterable(example.targets), len(example.ids)]
    lead = 0  # a run is decoded after the one before, since some decoders drop the space that a text begins with
    for start, stop in itertools.pairwise(bounds):
        before, text = tokenizer.decode(example.ids[lead:start]), tokenizer.decode(example.ids[lead:stop])
        yield text[len(os.path.commonprefix([before, text])) :]  # noqa: RUF071
        lead = start if stop > start else lead


def _sequences(inputs: Sequence[Input], tokenizer: Tokenizer, reading: Reading, count: int) -> list[Example]:
    encoding = encoding_of(reading)(inputs, tokenizer, reading, lambda _: None)
    sides = [f", {side}" for side in SIDES] if reading.form == "pairs" else [""]
    with closing(encoding.sequences()) as sequences:
        names = (side for _ in range(count) for side in sides)
        found = zip(names, sequences, strict=False)
        examples = [Example(f"{place}{side}", one.ids, one.targets) for side, (place, one) in found]
    if omissions := encoding.index.omissions(reading.form):
        warn(f"of the records that were read, these are left out: {'; '.join(omissions)}")
    return examples


def _prompts(inputs: Sequence[Input], tokenizer: Tokenizer, reading: Reading, count: int) -> list[Example]:
    prompts = (prompt for source in inputs for prompt in each_prompt(source, tokenizer, reading))
    return [Example(prompt.place, np.array(prompt.ids), []) for prompt in itertools.islice(prompts, count)]


def _documents(inputs: Sequence[Input], tokenizer: Tokenizer, reading: Reading, count: int) -> list[Example]:
    start = start_ids(tokenizer, reading.start_token)
    beginnings = (
        (source, text)
        for source in inputs
        for parts in documents(source, reading, lambda _: None)
        if (text := _beginning(parts))
    )
    found = list(itertools.islice(beginnings, count + 1))  # one more tells what ends the last
    encoded = [with_start(tokenizer.encode(text[:LONGEST_TEXT]), start, reading) for _, text in found]
    examples = []
    for (source, text), ids, following in zip(found[:count], encoded, [*encoded[1:], None], strict=False):
        origin = str(source.path)
        if len(text) > LONGEST_TEXT:
            origin += f", the first {LONGEST_TEXT:,} characters of a document"
        elif following is not None:
            ids = np.append(ids, np.array(separator(ids, following, tokenizer, reading), np.int64))
        examples.append(Example(origin, ids, [(0, len(ids))]))
    return examples


def _beginning(parts: Iterable[str]) -> str:
    """More than is shown, if there is more."""
    text = ""
    for part in parts:
        if len(text := text + part) > LONGEST_TEXT:
            break
    return text[: LONGEST_TEXT + 1]
