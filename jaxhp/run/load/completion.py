"""Generated text, as it arrives."""

from collections.abc import Collection, Iterator, Sequence
from typing import Literal

from jaxhp.data.tokenizers.tokenizer import Tokenizer


class Completion:
    """Iterate over it once, for the pieces of the text.

    Attributes:
      tokens: how many have been generated, without a stop token.
      reason: None until it ends. Then `stop` if the model ended it, or `length` if the limit on tokens did.
      stop_token: the text of the token with which the model ended it.
    """

    def __init__(self, tokenizer: Tokenizer, shown: Sequence[int], more: Iterator[int], stops: Collection[int]) -> None:
        self.tokens = 0
        self.reason: Literal["stop", "length"] | None = None
        self.stop_token: str | None = None
        self._pieces = self._decode(tokenizer, list(shown), more, stops)

    def __iter__(self) -> Iterator[str]:
        return self._pieces

    def _decode(
        self, tokenizer: Tokenizer, ids: list[int], more: Iterator[int], stops: Collection[int]
    ) -> Iterator[str]:
        """`ids` begins as the prompt that is to be shown."""
        # The last piece is decoded again before the new ids, since a tokenizer may treat the start of a text apart.
        start = done = 0  # in `ids`: where that piece began and ended

        def new_text() -> str:
            return tokenizer.decode(ids[start:])[len(tokenizer.decode(ids[start:done])) :]

        while True:
            if (text := new_text()) and not text.endswith("\ufffd"):  # or the next token may complete a character
                start, done = done, len(ids)
                yield text
            token = next(more, None)
            if token is None or token in stops:
                break
            ids.append(token)
            self.tokens += 1
        self.reason = "length" if token is None else "stop"
        self.stop_token = None if token is None else tokenizer.decode([token])
        if text := new_text():
            yield text
