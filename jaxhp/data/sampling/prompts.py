"""Prompts for a model to reply to, held in memory."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from jaxhp.base.errors import InputError
from jaxhp.base.terminal import counted
from jaxhp.data.chat.asking import require_embedded
from jaxhp.data.chat.prompts import Prompt, read_prompts
from jaxhp.data.find.inputs import and_more
from jaxhp.data.find.kinds import Input
from jaxhp.data.formats.reading import Reading
from jaxhp.data.prepare.preparing import identity
from jaxhp.data.sampling.unpacked import Items
from jaxhp.data.tokenizers.tokenizer import Tokenizer

__all__ = ["Prompt", "Prompts"]


class _File:
    """A file's prompts, and what each opening needs to know of them."""

    def __init__(self, prompts: list[Prompt]) -> None:
        self.prompts = prompts
        self.largest_ids = [max(prompt.ids) for prompt in prompts]
        self.hashes = [hashlib.sha256(_spelled(prompt).encode()).digest() for prompt in prompts]


def _spelled(prompt: Prompt) -> str:
    """Without its null columns, which depend on the other records of its file."""
    columns = {name: value for name, value in prompt.columns.items() if value is not None}
    return json.dumps([list(prompt.ids), columns], sort_keys=True, default=repr)


_read: dict[str, tuple[str, _File]] = {}  # by the path: the `identity` of its last reading, and the result


def _file(source: Input, tokenizer: Tokenizer, reading: Reading) -> _File:
    """A start opens its data several times, and reads it once."""
    path, key = str(source.path), identity([source], tokenizer, reading)
    if path not in _read or _read[path][0] != key:
        _read[path] = key, _File(read_prompts(source, tokenizer, reading))
    return _read[path][1]


class Prompts(Items[Prompt]):
    """A data set: the prompts of some files in their order, but for those of more than `context` tokens.

    Args:
      note: is told what is left out.
    """

    noun = "prompt"

    def __init__(
        self, inputs: Sequence[Input], tokenizer: Tokenizer, reading: Reading, context: int, note: Callable[[str], None]
    ) -> None:
        self._name, self._tokenizer = and_more([source.path for source in inputs]), tokenizer
        self._files = [_file(source, tokenizer, reading) for source in inputs]
        self._prompts = [prompt for file in self._files for prompt in file.prompts]
        if not self._prompts:
            raise InputError(f"{self} has no prompt. Check the path.")
        lengths = np.array([len(prompt.ids) for prompt in self._prompts])
        self._kept = np.flatnonzero(lengths <= context)
        self.lengths = lengths[self._kept]
        if not len(self):
            raise InputError(
                f"{self} has no prompt to use: the shortest has {lengths.min():,} tokens, and there is room for "
                f"{context:,}. Raise --model.context."
            )
        if too_long := len(lengths) - len(self):
            note(
                f"of {self}, these are left out: {too_long:,} of {counted(len(lengths), 'prompt')}, as there is room "
                f"for {context:,} tokens of each (the longest has {lengths.max():,})"
            )

    def __len__(self) -> int:
        return len(self._kept)

    def __str__(self) -> str:
        return self._name

    def fingerprint(self, vocab: int) -> str:
        largest = np.array([token for file in self._files for token in file.largest_ids])[self._kept]
        prompt = self.read(int(largest.argmax()), vocab)
        try:
            require_embedded(prompt.ids, vocab, self._tokenizer)
        except ValueError as error:
            raise InputError(f"{prompt.place}: {error} Check --data.tokenizer and --model.vocab.") from None
        return self._digest

    def read(self, number: int, vocab: int) -> Prompt:
        return self._prompts[self._kept[number]]

    def collated(self, items: list[Prompt | None]) -> list[Prompt | None]:
        return items

    @cached_property
    def _digest(self) -> str:
        hashes = [one for file in self._files for one in file.hashes]
        return hashlib.sha256(b"".join(hashes[number] for number in self._kept)).hexdigest()
