"""A text's tokens, and which of them are targets."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxhp.data.chat.messages import Span
from jaxhp.data.tokenizers.pieces import encode_all
from jaxhp.data.tokenizers.tokenizer import Tokenizer

_AROUND = 96  # characters on each side of a place, on which its tokens may depend
_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)
_MOST_MERGED = 4  # tokens at the end of a text that may change once more follows


class Rendering(NamedTuple):
    """A sequence to train on."""

    ids: np.ndarray
    targets: list[Span]  # each run of `ids` that the loss is on
    ends: list[int]  # where each trained turn stops, and so where the sequence may be cut


def tokenized(text: str, turns: Sequence[Sequence[Span]], tokenizer: Tokenizer) -> Rendering:
    """`turns` has each turn's targets, as characters. A token across a bound belongs to what follows the bound."""
    bounds = sorted({0, *(bound for spans in turns for span in spans for bound in span)} - {len(text)})
    ids, counts = _token_counts(text, bounds, tokenizer)
    before = dict(zip(bounds, counts, strict=True)) | {len(text): len(ids)}
    targets, ends = [], []
    for spans in turns:
        runs = [(max(before[start], 1), before[stop]) for start, stop in spans]  # nothing predicts the first token
        if runs := [(start, stop) for start, stop in runs if start < stop]:
            targets += runs
            ends.append(runs[-1][1])
    return Rendering(ids[: max(ends, default=0)], targets, ends)


def _token_counts(text: str, bounds: list[int], tokenizer: Tokenizer) -> tuple[np.ndarray, list[int]]:
    """The ids, and `common_ids(encode(text[:bound]), ids)` for each bound, from the text since the bound before."""
    steps = list(itertools.pairwise(bounds))
    starts = [_lead_in(text, last) for last, _ in steps]
    parts = (
        text[start:stop]
        for start, (last, bound) in zip(starts, steps, strict=True)
        for stop in (last, last + _AROUND, bound)
    )
    encoded = encode_all(itertools.chain([text], parts), tokenizer)
    ids, counts = next(encoded), [0]
    for (_, bound), up_to_last, past_last, up_to_bound in zip(steps, encoded, encoded, encoded, strict=False):
        added = up_to_bound[common_ids(up_to_last, past_last) :]
        count = common_ids(added, ids[counts[-1] :])
        if count >= max(len(added) - _MOST_MERGED, 1):
            counts.append(counts[-1] + count)
        else:
            counts.append(common_ids(next(encode_all([text[:bound]], tokenizer)), ids))
    return ids, counts[: len(bounds)]


def _lead_in(text: str, place: int) -> int:
    """Where to begin a text, so that its tokens at `place` are those of the whole: some way before a word's end."""
    word = _WORD_END.match(text, max(place - 8 * _AROUND, 0), place + 1)
    return max((word.end() if word else place) - _AROUND, 0)


def common_ids(one: np.ndarray, other: np.ndarray) -> int:
    """How many they begin with alike."""
    shorter = min(len(one), len(other))
    different = np.flatnonzero(one[:shorter] != other[:shorter])
    return int(different[0]) if len(different) else shorter
