"""The order of samples: a pure function of the seed and the sample's number."""

import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

_ROUNDS = 6


def _mix(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer, on uint64."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


@functools.lru_cache(maxsize=512)
def _round_functions(key: int, epoch: int, half: int) -> list[memoryview]:
    """Returns the Feistel network's round functions as tables, each of about sqrt(windows) entries.

    For one batch, look-ups cost far less than NumPy's calls.
    """
    keys = _mix(_mix(np.array([key], np.uint64)) + np.uint64(epoch))
    rights, mask = np.arange(1 << half, dtype=np.uint64), np.uint64((1 << half) - 1)
    tables = _mix(_mix(keys + np.arange(_ROUNDS, dtype=np.uint64))[:, None] ^ rights) & mask
    return [table.data for table in tables.astype(np.uint32)]


def window_of(sample: int, windows: int, key: int) -> int:
    """Returns a sample's window. Every epoch of `windows` samples visits each once, in an order of its own.

    A Feistel network permutes the next power of four; a result past the end goes round again, which keeps it
    one-to-one (Black and Rogaway, 2002, "Ciphers with Arbitrary Finite Domains").
    """
    epoch, place = divmod(sample, windows)
    half = max(((windows - 1).bit_length() + 1) // 2, 2)
    tables = _round_functions(key, epoch, half)
    while True:
        left, right = divmod(place, 1 << half)
        for table in tables:
            left, right = right, left ^ table[right]
        place = (left << half) | right
        if place < windows:
            return place


class Mix:
    """Deals samples out to data sets in proportion to their weights.

    The data sets are halved again and again. Of the first n samples to reach a fork, round(n x its first half's share)
    go to that half, so every count stays within half a sample for each fork above it, however long the run.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]  # as written, so that 0.7 to 0.3 is 7 to 3
        total = sum(exact)
        shares = [weight / total for weight in exact]
        scale = math.lcm(*(share.denominator for share in shares))
        self.parts = [int(share * scale) for share in shares]
        self._sums = [0, *itertools.accumulate(self.parts)]

    def deal(self, sample: int) -> tuple[int, int]:
        """The sample's data set, and how many earlier samples went to that one."""
        low, high = 0, len(self.parts)
        while high - low > 1:
            middle = (low + high) // 2
            earlier = self._to_first_half(sample, low, high)
            if self._to_first_half(sample + 1, low, high) > earlier:
                high, sample = middle, earlier
            else:
                low, sample = middle, sample - earlier
        return low, sample

    def dealt(self, samples: int) -> list[int]:
        """How many of the first `samples` go to each data set."""

        def counts(samples: int, low: int, high: int) -> list[int]:
            if high - low == 1:
                return [samples]
            middle, first = (low + high) // 2, self._to_first_half(samples, low, high)
            return counts(first, low, middle) + counts(samples - first, middle, high)

        return counts(samples, 0, len(self.parts))

    def _to_first_half(self, samples: int, low: int, high: int) -> int:
        """Counts how many of the `samples` for the data sets from `low` up to `high` go to the first half of them."""
        part, whole = self._sums[(low + high) // 2] - self._sums[low], self._sums[high] - self._sums[low]
        return (samples * part + whole // 2) // whole
