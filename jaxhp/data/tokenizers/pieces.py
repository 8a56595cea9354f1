"""Cuts a long document into pieces that, encoded apart, give the ids of the whole.

No rule holds for every tokenizer, so each cut is tried out on the text around it. A piece begins with the last few
characters of the one before, whose ids are then dropped: that absorbs whatever a tokenizer does at the start of a
text, such as adding a space.
"""

import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from jaxhp.data.tokenizers.tokenizer import Tokenizer

PIECE = 2**14  # characters; tokenizers before 1.0 are slower on longer texts
LONGEST_PIECE = 2**20
_BATCH = 2**16  # characters that `encode_all` gives the tokenizer at once
_AROUND, _LEAD_IN, _TRIES = 96, 16, 8
_PLACES = [re.compile(r"(?<=\S)\s"), re.compile(r"(?<=[^\W\d_])\W")]  # a word's end, then the same without spaces

Piece = tuple[str, int]  # text; how many of its first ids belong to the piece before


def pieces(parts: Iterable[str], tokenizer: Tokenizer) -> Iterator[Piece]:
    """Yields the pieces of the document that `parts` add up to. Where they fall depends on its text alone."""
    text, start, repeated, reach = "", 0, 0, PIECE
    for part in parts:
        text, start = text[start:] + part, 0
        while len(text) - start >= reach + PIECE // 4 + _AROUND:
            found = _safe_cut(text, start + reach, tokenizer)
            if not found and reach < LONGEST_PIECE:
                reach += PIECE // 4
                continue
            cut, overlap = found or (start + reach, 0)
            yield text[start:cut], repeated
            start, repeated, reach = cut - (_LEAD_IN if overlap else 0), overlap, PIECE
    if text:
        yield text[start:], repeated


def encode_all(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """Yields the ids of each text. The library takes some hundred bytes a token, so it gets a few pieces at a time."""

    def encoded() -> Iterator[tuple[int, np.ndarray]]:
        waiting = (
            (n, *piece) for n, text in enumerate(texts) for piece in list(pieces([text], tokenizer)) or [("", 0)]
        )
        while batch := list(_up_to(_BATCH, waiting)):
            for (number, _, repeated), ids in zip(
                batch, tokenizer.encode_batch([one[1] for one in batch]), strict=True
            ):
                yield number, ids[repeated:]

    for _, parts in itertools.groupby(encoded(), lambda part: part[0]):
        yield np.concatenate([ids for _, ids in parts])


def _up_to(size: int, waiting: Iterator[tuple[int, str, int]]) -> Iterator[tuple[int, str, int]]:
    while size > 0 and (item := next(waiting, None)):
        size -= len(item[1]) + 1
        yield item


def _safe_cut(text: str, earliest: int, tokenizer: Tokenizer) -> tuple[int, int] | None:
    """Finds a cut from `earliest` on that changes no id. Returns its place and the number of ids in its lead-in."""
    if tokenizer.identity == "bytes":
        return earliest, 0
    for pattern in _PLACES:
        for match in itertools.islice(pattern.finditer(text, earliest, earliest + PIECE // 4), _TRIES):
            cut = match.start()
            left, right = text[cut - _AROUND : cut], text[cut : cut + _AROUND]
            trials = [left + right, left, left[-_LEAD_IN:], left[-_LEAD_IN:] + right]
            whole, before, lead_in, after = (tokenizer.encode(trial).tolist() for trial in trials)
            if lead_in and whole == before + after[len(lead_in) :]:
                return cut, len(lead_in)
    return None
