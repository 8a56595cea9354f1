"""Data sets of which each example has a row of a batch to itself."""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

from jaxhp.base.errors import InputError
from jaxhp.core.batches import Batch
from jaxhp.data.sampling.windows import digest

Item = TypeVar("Item")


class Items(ABC, Generic[Item]):
    """Such a data set. A context that holds all of its `lengths` has no part in its examples or its fingerprint."""

    noun: str  # of one example, for messages
    lengths: np.ndarray  # the tokens of each sequence

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fingerprint(self, vocab: int) -> str:
        """Raises InputError for an id outside `vocab`."""

    @abstractmethod
    def read(self, number: int, vocab: int) -> Item: ...

    @abstractmethod
    def collated(self, items: list[Item | None]) -> Batch:
        """None is a row of padding."""


class Unpacked:
    """A `Source` of the examples from `start` up to `stop` of each data set, numbered through all."""

    def __init__(self, spans: Sequence[tuple[Items, int, int]], vocab: int) -> None:
        for data, start, stop in spans:
            if start == stop:
                raise too_few(data, data.noun)
        self._spans, self._vocab = spans, vocab
        self.counts = [stop - start for _, start, stop in spans]
        self._firsts = [0, *itertools.accumulate(self.counts)]

    def __len__(self) -> int:
        return self._firsts[-1]

    def batch(self, numbers: np.ndarray) -> Batch:
        return self._spans[0][0].collated([self._read(number) if number >= 0 else None for number in numbers.tolist()])

    def fingerprint(self) -> str:
        return digest([(data.fingerprint(self._vocab), start, stop) for data, start, stop in self._spans])

    def _read(self, number: int) -> object:
        span = bisect.bisect_right(self._firsts, number) - 1
        data, start, _ = self._spans[span]
        return data.read(start + number - self._firsts[span], self._vocab)


def too_few(data: object, noun: str) -> InputError:
    return InputError(
        f"{data} has one {noun}, too few for each of training and validation. Use more, or "
        "--data.validation-fraction 0."
    )
