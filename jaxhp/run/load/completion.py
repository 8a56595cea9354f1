"""Generated text, as it arrives."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from jaxhp.data.tokenizers.tokenizer import Tokenizer


class Stops(NamedTuple):
    """What ends a reply, and is no part of it."""

    tokens: Collection[int] = ()
    strings: Collection[str] = ()


class Reply:
    """The text that follows the tokens `before`, which a tokenizer needs to see to put a space between the two.

    Attributes:
      text: so far.
      tokens: how many have been generated, without a stop token.
      reason: None until it ends. Then `stop` if the model ended it, or `length` if the limit on tokens did.
      stop_token: the text of the token, or the stop string, with which the model ended it.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int], stops: Stops) -> None:
        self.text, self.tokens = "", 0
        self.reason: Literal["stop", "length"] | None = None
        self.stop_token: str | None = None
        self._tokenizer, self._stops = tokenizer, stops
        # The last piece is decoded again before the new ids, since a tokenizer may treat the start of a text apart.
        self._last_piece, self._new_ids = list(before), list[int]()
        self._held = ""  # text that may turn out to begin a stop string

    def add(self, tokens: Sequence[int], is_last: bool) -> str:
        """Returns the text that these tokens have made certain."""
        if (end := next((n for n, token in enumerate(tokens) if token in self._stops.tokens), None)) is not None:
            tokens, self.stop_token, is_last = tokens[:end], self._tokenizer.decode([tokens[end]]), True
        self.tokens += len(tokens)
        self._new_ids += tokens
        decode = self._tokenizer.decode
        new = decode(self._last_piece + self._new_ids)[len(decode(self._last_piece)) :]
        if is_last or (new and not new.endswith("\ufffd")):  # or the next token may complete a character
            self._last_piece, self._new_ids, self._held = self._new_ids, [], self._held + new
        piece = self._released(is_last)
        if is_last or self.stop_token is not None:
            self.reason = "length" if self.stop_token is None else "stop"
        self.text += piece
        return piece

    def _released(self, is_last: bool) -> str:
        text, strings = self._held, self._stops.strings
        if found := [(text.find(string) + len(string), text.find(string)) for string in strings if string in text]:
            end, start = min(found)  # the first to be complete, however many tokens came at once
            self.stop_token = text[start:end]
            return text[:start]
        beginnings = (n for string in strings for n in range(len(string)) if text.endswith(string[:n]))
        certain = len(text) if is_last else len(text) - max(beginnings, default=0)
        self._held = text[certain:]
        return text[:certain]


class Completion(Reply):
    """Iterate over it once, for the pieces of the text. The first is the prompt that is to be `shown`."""

    def __init__(self, tokenizer: Tokenizer, shown: Sequence[int], more: Iterable[int], stops: Stops) -> None:
        super().__init__(tokenizer, shown, stops)
        self._pieces = filter(None, self._decode(tokenizer.decode(shown), iter(more)))

    def __iter__(self) -> Iterator[str]:
        return self._pieces

    def _decode(self, prompt: str, more: Iterator[int]) -> Iterator[str]:
        yield prompt
        while not self.reason:
            token = next(more, None)
            yield self.add([] if token is None else [token], token is None)
