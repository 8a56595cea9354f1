"""Windows of tokens."""

import bisect
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from jaxhp.base.errors import InputError
from jaxhp.core.batches import Tokens
from jaxhp.data.formats.disk import Range
from jaxhp.data.formats.stream import TokenStream

Span = tuple[TokenStream, int, int]  # `stream[start:stop]`


class Windows:
    """A `Source` of text.

    `context + 1` tokens at stride `context` within each span, numbered through all: each token is a target once.

    A target that follows the token `mask_after` weighs nothing. A new document begins after `separate_after`.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        context: int,
        vocab: int,
        mask_after: int | None = None,
        separate_after: int | None = None,
    ) -> None:
        for stream, start, stop in spans:
            if stop - start <= context:
                split = " in each of training and validation" if stop - start < len(stream) else ""
                raise InputError(
                    f"{stream} has {len(stream):,} tokens, too few for a window of {context + 1}{split}. "
                    "Use more data or a smaller --model.context."
                )
        self.spans, self.context, self.vocab, self.mask_after = spans, context, vocab, mask_after
        self.separate_after = separate_after
        self.counts = [(stop - start - 1) // context for _, start, stop in spans]
        self.firsts = [0, *itertools.accumulate(self.counts)]

    def __len__(self) -> int:
        return self.firsts[-1]

    def batch(self, windows: np.ndarray) -> Tokens:
        """Reads these windows. A negative one is a row of padding, whose targets weigh nothing.

        Several threads may call it at once. Raises InputError, naming the file, if one has changed or holds a bad id.
        """
        wanted: defaultdict[TokenStream, dict[int, Range]] = defaultdict(dict)  # by row
        for row, window in enumerate(windows.tolist()):
            if window >= 0:
                stream, start, stop = self._locate(window)
                wanted[stream][row] = start, stop
        tokens = np.zeros((len(windows), self.context + 1), np.int64)  # wide, so that no bad id wraps into range
        for stream, ranges in wanted.items():
            for row, ids in zip(ranges, stream.unchecked(list(ranges.values())), strict=True):
                tokens[row] = ids
        if tokens.min(initial=0) < 0 or tokens.max(initial=0) >= self.vocab:
            for stream, ranges in wanted.items():
                for start, stop in ranges.values():
                    stream.read(start, stop, self.vocab)  # raises, with the file and the offset
        loss_weights = np.ones((len(windows), self.context), np.float32)
        loss_weights[windows < 0] = 0
        if self.mask_after is not None:
            loss_weights[tokens[:, :-1] == self.mask_after] = 0
        positions = None if self.separate_after is None else _positions(tokens[:, :-1] == self.separate_after)
        return Tokens(tokens.astype(np.int32), loss_weights, positions)

    def fingerprint(self) -> str:
        """Identifies the tokens, spans, context and masking. Losses on windows with equal ones are comparable."""
        spans = [(stream.fingerprint(self.vocab), start, stop) for stream, start, stop in self.spans]
        separation = [] if self.separate_after is None else [self.separate_after]
        return digest(spans, self.context, self.mask_after, *separation)

    def _locate(self, window: int) -> Span:
        number = bisect.bisect_right(self.firsts, window) - 1
        stream, start, _ = self.spans[number]
        start += (window - self.firsts[number]) * self.context
        return stream, start, start + self.context + 1


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _positions(ends: np.ndarray) -> np.ndarray:
    """Each token's position in its document, from whether each token is the last of one: `[example, position]`."""
    places = np.arange(ends.shape[1], dtype=np.int32)
    follows_end = np.pad(ends[:, :-1], [(0, 0), (1, 0)])
    return places - np.maximum.accumulate(np.where(follows_end, places, 0), axis=1)
