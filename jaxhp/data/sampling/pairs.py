"""Pairs of a chosen and a rejected sequence, one pair a row."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from jaxhp.base.errors import InputError
from jaxhp.base.terminal import counted
from jaxhp.core.batches import Tokens
from jaxhp.data.chat.conversations import Index
from jaxhp.data.formats.stream import TokenFile, TokenStream
from jaxhp.data.sampling.packing import runs_within
from jaxhp.data.sampling.unpacked import Items
from jaxhp.data.sampling.windows import digest

Side = tuple[np.ndarray, np.ndarray]  # its ids, and the start and stop in them of each run of targets


class Pairs(Items[list[Side]]):
    """A data set: the pairs of some files in their order, each side cut to `context + 1` tokens.

    Args:
      note: is told what is cut or left out.
    """

    noun = "pair"

    def __init__(self, files: Sequence[tuple[TokenFile, Index]], context: int, note: Callable[[str], None]) -> None:
        self._stream, self._context = TokenStream([file for file, _ in files]), context
        index = Index.joined([index for _, index in files])
        whole = index.lengths.reshape(-1, 2)  # [pair, side], as are the others
        starts = index.lengths.cumsum().reshape(-1, 2) - whole
        prompts = index.targets[np.searchsorted(index.targets[:, 0], starts), 0] - starts
        lengths = np.minimum(whole, context + 1)
        fits, differs = (prompts < lengths).all(1), index.shared < lengths.max(1)
        kept = fits & differs
        self._targets, self._starts, self.lengths = index.targets, starts[kept], lengths[kept]

        is_same = index.shared == whole.max(1)
        dropped = {
            "whose two sides are the same": is_same,
            f"whose prompt fills the context of {context:,}": ~is_same & ~fits,
            f"whose two sides differ only past the context of {context:,}": ~is_same & fits & ~differs,
        }
        omissions = [f"{counted(int(found.sum()), 'pair')} {why}" for why, found in dropped.items() if found.any()]
        is_long = ~is_same & (whole > lengths).any(1)
        room = f" (all fit in {whole[is_long].max() - 1:,})" if is_long.any() else ""
        self._report([*omissions, *index.omissions("pairs")], int((kept & is_long).sum()), room, note)

    def __len__(self) -> int:
        return len(self.lengths)

    def __str__(self) -> str:
        return str(self._stream)

    def fingerprint(self, vocab: int) -> str:
        tables = (table.astype("<i8").tobytes() for table in (self._starts, self.lengths, self._targets))
        return digest("pairs", self._stream.fingerprint(vocab), hashlib.sha256(b"".join(tables)).hexdigest())

    def read(self, number: int, vocab: int) -> list[Side]:
        spans = zip(self._starts[number].tolist(), (self._starts[number] + self.lengths[number]).tolist(), strict=True)
        return [(self._stream.read(*span, vocab), runs_within(self._targets, *span)) for span in spans]

    def collated(self, items: list[list[Side] | None]) -> Tokens:
        """Each array is `[example, side, position]`, with the chosen side first."""
        ids = np.zeros((len(items), 2, self._context + 1), np.int32)
        is_target = np.zeros(ids.shape, np.float32)
        for row, pair in enumerate(items):
            for side, (tokens, runs) in enumerate(pair or ()):
                ids[row, side, : len(tokens)] = tokens
                for first, stop in runs:
                    is_target[row, side, first:stop] = 1
        return Tokens(ids, is_target[..., 1:])

    def _report(self, omissions: list[str], cut: int, room: str, note: Callable[[str], None]) -> None:
        """`room` tells the context that would cut nothing, if this one cuts anything."""
        if not len(self):
            remedy = "Raise --model.context" if room else "Give pairs whose sides differ"
            raise InputError(f"{self} has no pair to use: {'; '.join(omissions)}{room}. {remedy}.")
        facts = [f"these are left out: {'; '.join(omissions)}"] if omissions else []
        if cut:
            facts.insert(0, f"the context of {self._context:,} cuts the end off {counted(cut, 'pair')}")
        if facts:
            note(f"of {self}, {', and '.join(facts)}{room}")
