"""From raw inputs to blocks of ids, on every core and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from jaxhp.base.errors import InputError
from jaxhp.data.find.kinds import Input
from jaxhp.data.formats.documents import documents
from jaxhp.data.formats.reading import Reading
from jaxhp.data.tokenizers.pieces import pieces
from jaxhp.data.tokenizers.tokenizer import Tokenizer

THREADS = "RAYON_NUM_THREADS"  # the variable that limits the tokenizers library
_SHARE = 2**17  # characters of a batch for each core
_OVERHEAD = 128  # characters that take as much memory as an empty encoding

EDGE = 3  # tokens at a document's end, among which end-of-text may be followed by white space

_Batch = list[tuple[str, int, bool]]  # text; ids to drop from its start; whether it begins a document


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def separator(last: np.ndarray, first: np.ndarray, tokenizer: Tokenizer, reading: Reading) -> list[int]:
    """What goes between documents that end and begin with these ids: end-of-text, unless one of them has it there."""
    if (eot := tokenizer.eot) is None:
        return []
    if reading.as_released:
        return [] if eot in start_ids(tokenizer, reading.start_token) else [eot]
    return [] if eot in first[:1].tolist() or ends_with(last, eot, tokenizer) else [eot]


def ends_with(ids: np.ndarray, token: int, tokenizer: Tokenizer) -> bool:
    """Whether only white space follows `token`, as a line's end does in rendered text."""
    last = ids[: -EDGE - 1 : -1].tolist()
    return token in last and not tokenizer.decode(last[: last.index(token)]).strip()


def token_dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.vocab <= 2**16 else "<u4")


def start_ids(tokenizer: Tokenizer, wanted: bool) -> tuple[int, ...]:
    if wanted and not tokenizer.start:
        raise InputError(f"a start token is asked for, but the tokenizer {tokenizer.name} adds none. Leave that out.")
    return tokenizer.start if wanted else ()


def with_start(ids: np.ndarray, start: tuple[int, ...], reading: Reading) -> np.ndarray:
    """A document's first ids, after the start token unless they begin with it."""
    if start and (reading.as_released or start[0] not in ids[:1].tolist()):
        return np.concatenate([start, ids])
    return ids


class Encoding:
    """Iterates over the ids of `inputs`, with end-of-text between documents. Empty documents are left out.

    A document that has its own start token or end-of-text gets no second one.
    """

    def __init__(
        self,
        inputs: Sequence[Input],
        tokenizer: Tokenizer,
        reading: Reading,
        advance: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._inputs, self._tokenizer, self._reading, self._advance = inputs, tokenizer, reading, advance
        self.dtype = token_dtype(tokenizer)
        self._start = start_ids(tokenizer, reading.start_token)
        self._last: np.ndarray | None = None  # the ids that were given last
        self.documents = 0  # so far

    def __iter__(self) -> Iterator[np.ndarray]:
        # The library spreads a batch over the cores. Two at once keep them busy while this thread reads and writes.
        with ThreadPoolExecutor(2) as pool:
            waiting: deque[tuple[_Batch, Future[list[np.ndarray]]]] = deque()
            for batch in self._batches():
                waiting.append((batch, pool.submit(self._tokenizer.encode_batch, [text for text, _, _ in batch])))
                if len(waiting) > 2:
                    yield self._joined(*waiting.popleft())
            yield from (self._joined(*one) for one in waiting)

    def _batches(self) -> Iterator[_Batch]:
        cores = int(os.environ.get(THREADS) or 0) or usable_cores()
        batch: _Batch = []
        size = 0
        for source in self._inputs:
            for document in documents(source, self._reading, self._advance):
                for number, (text, repeated) in enumerate(pieces(document, self._tokenizer)):
                    batch.append((text, repeated, number == 0))
                    self.documents += number == 0
                    size += len(text) + _OVERHEAD
                    if size >= cores * _SHARE:
                        yield batch
                        batch, size = [], 0
        if batch:
            yield batch

    def _joined(self, batch: _Batch, encoded: Future[list[np.ndarray]]) -> np.ndarray:
        parts = []
        for ids, (_, repeated, begins) in zip(encoded.result(), batch, strict=True):
            if begins:
                ids = with_start(ids, self._start, self._reading)
            if begins and self._last is not None:
                parts.append(np.array(separator(self._last, ids, self._tokenizer, self._reading), self.dtype))
            self._last = ids
            parts.append(ids[repeated:])
        return np.concatenate(parts, dtype=self.dtype, casting="unsafe")  # `dtype` holds every id
