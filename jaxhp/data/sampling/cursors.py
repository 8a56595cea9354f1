"""Where each source of a mix stands in its order of samples, so that a resumed or forked run goes on from there."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import TypedDict


class Cursor(TypedDict):
    """One source's position, as a checkpoint stores it."""

    data: str  # the fingerprint of its tokens
    windows: int  # how many make one epoch
    key: int  # with the seed, chooses its permutations
    samples: int  # how many it has given


def match(own: Sequence[Cursor], stored: Sequence[Cursor]) -> tuple[list[Cursor | None], list[Cursor]]:
    """Finds the stored cursor, if any, of each of `own`, and those left over. Equal sources pair up in order."""
    waiting: defaultdict[tuple[str, int], deque[Cursor]] = defaultdict(deque)
    for cursor in stored:
        waiting[cursor["data"], cursor["windows"]].append(cursor)
    queues = (waiting[cursor["data"], cursor["windows"]] for cursor in own)
    found = [queue.popleft() if queue else None for queue in queues]
    return found, [cursor for queue in waiting.values() for cursor in queue]


def inherit(own: Sequence[Cursor], stored: Sequence[Cursor]) -> list[Cursor]:
    """Returns a cursor for each of `own`, the stored one or a new one, and then the stored ones left over."""
    found, left_over = match(own, stored)
    taken = {(cursor["data"], cursor["key"]) for cursor in stored}
    cursors = []
    for mine, cursor in zip(own, found, strict=True):
        if cursor is None:
            key = mine["key"]
            while (mine["data"], key) in taken:  # a second copy of a source must not repeat the first one's order
                key += len(own)
            taken.add((mine["data"], key))
            cursor = Cursor(data=mine["data"], windows=mine["windows"], key=key, samples=0)
        cursors.append(cursor)
    return cursors + left_over
