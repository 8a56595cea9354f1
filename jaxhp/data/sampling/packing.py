"""Conversations, packed into windows."""

import bisect
import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from jaxhp.base.errors import InputError
from jaxhp.base.terminal import counted
from jaxhp.core.batches import MOST_DOCUMENTS, Tokens
from jaxhp.data.chat.conversations import Index
from jaxhp.data.formats.stream import TokenFile, TokenStream
from jaxhp.data.sampling.unpacked import too_few
from jaxhp.data.sampling.windows import digest


class Conversations:
    """A data set: the conversations of some files in their order, each up to its last turn that fits in a window.

    Args:
      note: is told what is left out.
      cuts: if false, a conversation is left out unless all of it fits, as in version 0.1.0.
    """

    def __init__(
        self, files: Sequence[tuple[TokenFile, Index]], context: int, note: Callable[[str], None], cuts: bool = True
    ) -> None:
        self.stream = TokenStream([file for file, _ in files])
        index = Index.joined([index for _, index in files])
        self.targets, starts = index.targets, index.lengths.cumsum() - index.lengths
        owners = np.searchsorted(starts, index.ends) - 1  # [turn]: its sequence
        needs = index.ends - starts[owners]  # [turn]: the tokens up to its end
        fits = needs <= context + 1
        if not cuts:
            fits = ~np.isin(index.conversations[owners], index.conversations[owners[~fits]])
        lengths = np.zeros_like(index.lengths)
        np.maximum.at(lengths, owners[fits], needs[fits])

        kept = lengths > 0
        self.starts, self.lengths = starts[kept], lengths[kept]
        begins = np.diff(index.conversations[kept], prepend=-1) > 0
        self.firsts = np.append(np.flatnonzero(begins), kept.sum())  # each conversation's first sequence
        self._report(index, needs[~fits], context, note)

    def __len__(self) -> int:
        return len(self.firsts) - 1

    def __str__(self) -> str:
        return str(self.stream)

    def fingerprint(self, vocab: int) -> str:
        tables = hashlib.sha256(b"".join(table.astype("<i8").tobytes() for table in (self.starts, self.targets)))
        return digest(self.stream.fingerprint(vocab), tables.hexdigest())

    def _report(self, index: Index, too_long: np.ndarray, context: int, note: Callable[[str], None]) -> None:
        omissions = index.omissions()
        if len(too_long):
            turns = f"{len(too_long):,} of {counted(len(index.ends), 'turn')}"
            omissions.insert(
                0, f"{turns}, as they end past the context of {context:,} (all fit in {too_long.max() - 1:,})"
            )
        if not len(self):
            raise InputError(f"{self} has no conversation to use: {'; '.join(omissions)}. Raise the context.")
        if omissions:
            note(f"of {self}, these are left out: {'; '.join(omissions)}")


class Packed:
    """A `Source` of the conversations from `start` up to `stop`. The packing depends on their lengths alone."""

    def __init__(self, data: Conversations, start: int, stop: int, context: int, vocab: int, separate: bool) -> None:
        if start == stop:
            raise too_few(data, "conversation")
        self._data, self._span, self._context, self._vocab, self._separate = (
            data,
            (start, stop),
            context,
            vocab,
            separate,
        )
        first, last = data.firsts[start], data.firsts[stop]
        self._windows = [first + np.array(window) for window in pack(data.lengths[first:last], context + 1)]
        self.counts = [len(self._windows)]

    def __len__(self) -> int:
        return len(self._windows)

    def batch(self, numbers: np.ndarray) -> Tokens:
        ids = np.zeros((len(numbers), self._context + 1), np.int32)
        is_target, positions = np.zeros(ids.shape, np.float32), np.zeros_like(ids)
        for row, number in enumerate(numbers.tolist()):
            filled = 0
            for sequence in self._windows[number] if number >= 0 else ():
                start, length = int(self._data.starts[sequence]), int(self._data.lengths[sequence])
                ids[row, filled : filled + length] = self._data.stream.read(start, start + length, self._vocab)
                positions[row, filled : filled + length] = np.arange(length)
                for first, stop in runs_within(self._data.targets, start, start + length) + filled:
                    is_target[row, first:stop] = 1
                filled += length
            positions[row, filled:] = np.arange(self._context + 1 - filled)  # the padding is a document of its own
        return Tokens(ids, is_target[:, 1:], positions[:, :-1] if self._separate else None)

    def fingerprint(self) -> str:
        return digest(self._data.fingerprint(self._vocab), self._span, self._context, self._separate)


def runs_within(targets: np.ndarray, start: int, stop: int) -> np.ndarray:
    """The runs of an `Index` that begin in a part of its stream, counted from that part's start."""
    return targets[slice(*np.searchsorted(targets[:, 0], [start, stop]))] - start


def pack(lengths: np.ndarray, room: int) -> list[list[int]]:
    """The sequences of each window, by best fit: the longest goes first, into the window that it fills the most.

    A resumed run counts on the same windows, so the result for given lengths must never change.
    """
    windows: list[list[int]] = []
    by_space: defaultdict[int, list[list[int]]] = defaultdict(list)  # the windows that can take more
    spaces: list[int] = []  # the same keys in order, without those that have no window left
    for sequence in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[sequence])
        if (place := bisect.bisect_left(spaces, length)) < len(spaces):
            space = spaces[place]
            window = by_space[space].pop()
            if not by_space[space]:
                del spaces[place]
        else:
            space, window = room, []
            windows.append(window)
        window.append(sequence)
        if len(window) < MOST_DOCUMENTS - 1:  # the padding is one more
            if not by_space[space - length]:
                bisect.insort(spaces, space - length)
            by_space[space - length].append(window)
    return windows
