"""Deals a model's blocks to the pipeline's stages, which all run one program.

That program has a row of slots, which it runs once or repeats in a scan. A slot holds blocks of one kind. Where a stage
has no such block for it, the slot holds layer -1: zeros that are stored and computed, and whose result is dropped. With
kinds A and B in the order AABAB, on two stages:

    slot      A  A  B
    stage 0   0  1  2
    stage 1   3 -1  4
"""

import math
from collections.abc import Sequence
from difflib import SequenceMatcher
from functools import reduce

import numpy as np

from jaxhp.base.config.layout import Layout

LONGEST_PATTERN = 16  # slots, in a scan
MOST_PADDING = 1.15  # times the unrolled slots. A scan that would compute more is unrolled instead

Kinds = tuple[int, ...]  # a number for each block or slot, which is the same for those of one kind


def numbered(kinds: Sequence[object]) -> Kinds:
    """Each as the place of the first that equals it."""
    return tuple(map(kinds.index, kinds))


def place_blocks(shapes: Kinds, kinds: Kinds, layout: Layout, lone_branches: bool) -> np.ndarray:
    """The layer at each `[stage, chunk, repeat, slot]`.

    Blocks have the same `shapes` if their parameters can be stacked, and the same `kinds` if they also compute alike.
    A slot that holds several kinds must branch, and then recomputes everything. So kinds stay apart if that is free.

    Args:
      lone_branches: a slot that branches must be the only one.
    """
    if not shapes:
        return np.empty((layout.mesh.pipe, layout.interleave, 1, 0), np.int32)
    by_shape = _table(shapes, layout, layout.unroll)
    if kinds == shapes:
        return by_shape
    by_kind = _table(kinds, layout, layout.unroll)
    if by_kind.size <= by_shape.size and by_kind.shape[-1] <= max(layout.unroll, by_shape.shape[-1]):
        return by_kind
    if not lone_branches:
        return by_shape
    return by_kind if len(set(shapes)) > 1 else _table(shapes, layout, 1)


def _table(kinds: Kinds, layout: Layout, unroll: int) -> np.ndarray:
    stages, chunks = layout.mesh.pipe, layout.interleave
    runs = np.array_split(np.arange(len(kinds)), stages * chunks)
    wanted = [tuple(kinds[layer] for layer in run) for run in runs]

    def length(pattern: Kinds) -> int:
        """The slots that whole repeats of it must have."""
        needed = max(_places(run, pattern)[-1] + 1 for run in set(wanted) if run)
        return math.ceil(needed / len(pattern)) * len(pattern)

    slots = reduce(_holding_both, dict.fromkeys(wanted))
    slots = tuple(slots[place] for place in sorted({place for run in wanted for place in _places(run, slots)}))
    if len(slots) > unroll:
        windows = {kinds[i : i + n] for n in range(1, LONGEST_PATTERN + 1) for i in range(len(kinds))}
        patterns = sorted(window for window in windows if set(window) == set(kinds))
        best = min(patterns, key=lambda pattern: (length(pattern), len(pattern)), default=slots)
        allowed = MOST_PADDING if length(best) > 2 * len(best) else 1  # two repeats save little compiling
        slots = best if length(best) <= allowed * len(slots) else slots

    table = np.full((len(runs), length(slots)), -1, np.int32)
    for row, run, its_kinds in zip(table, runs, wanted, strict=True):
        row[_places(its_kinds, slots)] = run
    by_stage = table.reshape(chunks, stages, -1, len(slots)).swapaxes(0, 1)
    return by_stage[..., (by_stage >= 0).any((0, 1, 2))]


def _holding_both(one: Kinds, other: Kinds) -> Kinds:
    """A short row of slots that has both in order."""
    steps = SequenceMatcher(None, one, other, autojunk=False).get_opcodes()
    return sum((one[a:b] + (other[c:d] if step != "equal" else ()) for step, a, b, c, d in steps), ())


def _places(run: Kinds, pattern: Kinds) -> list[int]:
    """Each block of the run takes the next slot of its kind, as the pattern repeats."""
    places, place = [], 0
    for kind in run:
        place += (2 * pattern).index(kind, place % len(pattern)) - place % len(pattern) + 1
        places.append(place - 1)
    return places
