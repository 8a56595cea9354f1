"""Token files joined end to end."""

import bisect
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from jaxhp.base.errors import InputError
from jaxhp.base.files.remote import AnyPath
from jaxhp.data.find.inputs import and_more
from jaxhp.data.formats.disk import Array, DiskArray, Range, read

_WHOLE = 2**26  # tokens; reading more than this before step 1 would be felt
_PIECES, _PIECE = 256, 2**14


@dataclass(frozen=True)
class TokenFile:
    path: AnyPath  # for messages
    tokens: Array


class TokenStream:
    def __init__(self, files: Sequence[TokenFile]) -> None:
        self.files = files
        self._starts = [0, *itertools.accumulate(len(file.tokens) for file in files)]
        self._fingerprints: dict[int, str] = {}  # by the vocabulary that the ids were checked against

    def __len__(self) -> int:
        return self._starts[-1]

    def __str__(self) -> str:
        distinct_paths = dict.fromkeys(file.path for file in self.files)
        return and_more(list(distinct_paths))

    def read(self, start: int, stop: int, vocab: int) -> np.ndarray:
        """Returns the ids in a range. One outside `vocab` is an error, which JAX would silently clamp."""
        pieces = []
        for number, (offset, end) in self._parts(start, stop):
            file = self.files[number]
            [piece] = read(file.tokens, [(offset, end)])
            if piece.min() < 0 or piece.max() >= vocab:
                place = int(np.argmax((piece < 0) | (piece >= vocab)))
                raise InputError(
                    f"{file.path}: the token at offset {offset + place:,} has id {piece[place]}, but ids must lie "
                    f"from 0 to {vocab - 1}. Check --data.tokenizer, --data.dtype and --model.vocab."
                )
            pieces.append(piece)
        return _joined(pieces)

    def unchecked(self, ranges: Sequence[Range]) -> list[np.ndarray]:
        """The ids in each range, for a caller that checks them all at once. Each file is visited once."""
        parts = [list(self._parts(start, stop)) for start, stop in ranges]
        wanted: defaultdict[int, list[Range]] = defaultdict(list)
        for number, within in itertools.chain.from_iterable(parts):
            wanted[number].append(within)
        pieces = {number: iter(read(self.files[number].tokens, within)) for number, within in wanted.items()}
        return [_joined([next(pieces[number]) for number, _ in row]) for row in parts]

    def sampled(self) -> list[Range]:
        """Ranges that cover a stream of up to 67 million tokens, and spread 4 million evenly over a longer one."""
        if len(self) <= _WHOLE:
            starts: Sequence[int] = range(0, len(self), _PIECE)
        else:
            starts = [(len(self) - _PIECE) * n // (_PIECES - 1) for n in range(_PIECES)]
        return [(start, min(start + _PIECE, len(self))) for start in starts]

    def fingerprint(self, vocab: int) -> str:
        """Hashes the length and the `sampled` ids, so that paths, formats and sharding into files do not matter."""
        if vocab not in self._fingerprints:
            for file in self.files:
                if len(self) <= _WHOLE and isinstance(file.tokens, DiskArray):
                    file.tokens.remember_content()
            digest = hashlib.sha256(str(len(self)).encode())
            for start, stop in self.sampled():
                digest.update(self.read(start, stop, vocab).astype("<u4").tobytes())
            self._fingerprints[vocab] = digest.hexdigest()
        return self._fingerprints[vocab]

    def _parts(self, start: int, stop: int) -> Iterator[tuple[int, Range]]:
        """Yields the number of each file that a range covers, and the range within that file."""
        while start < stop:
            number = bisect.bisect_right(self._starts, start) - 1
            first, end = self._starts[number], min(stop, self._starts[number + 1])
            yield number, (start - first, end - first)
            start = end


def _joined(pieces: list[np.ndarray]) -> np.ndarray:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, dtype=np.int64, casting="unsafe")
