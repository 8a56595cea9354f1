"""Reading batches before they are needed, and the samples of each side by side."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import jax
import numpy as np

from jaxhp.core.batches import Batch

BATCHES_AHEAD = 3
THREADS = 16  # on network storage a read is mostly waiting
_FEWEST_SAMPLES = 4  # for one thread


@contextmanager
def read_ahead(read: Callable[[np.ndarray], Batch], batches: Iterable[np.ndarray]) -> Iterator[Iterator[Batch]]:
    """Yields what `map(read, batches)` would. `read` is called in other threads, on parts of each batch's samples.

    A read that fails raises only when its batch is asked for.
    """
    pool = ThreadPoolExecutor(THREADS, "jaxhp-read")

    def start(samples: np.ndarray) -> list[Future[Batch]]:
        parts = np.array_split(samples, np.clip(len(samples) // _FEWEST_SAMPLES, 1, THREADS))
        return [pool.submit(read, part) for part in parts]

    def finished() -> Iterator[Batch]:
        while started:
            parts = started.popleft()
            started.extend(itertools.islice(unstarted, 1))
            yield jax.tree.map(lambda *rows: np.concatenate(rows), *(part.result() for part in parts))

    unstarted = map(start, batches)
    started = deque(itertools.islice(unstarted, BATCHES_AHEAD))
    try:
        yield finished()
    finally:
        pool.shutdown(cancel_futures=True)
