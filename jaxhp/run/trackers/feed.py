"""The lines of a run that is training, for a process other than the trainer."""

import json
import threading
from collections.abc import Iterator
from pathlib import Path

from jaxhp.run.store.metrics_file import Line
from jaxhp.run.trackers.tracker import Outcome

_POLL_SECONDS = 1.0
_BATCH_LINES = 200


class Feed:
    """Follows `metrics.jsonl` until another thread calls `end`."""

    def __init__(self, metrics: Path) -> None:
        self._metrics, self._ended = metrics, threading.Event()
        self.outcome = Outcome.FAILED
        self.is_late = False  # set once the trainer will not wait much longer

    def end(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self._ended.set()

    def batches(self) -> Iterator[list[Line]]:
        """Yields the whole lines from the first on, as they are written."""
        with self._metrics.open("rb") as file:
            while True:
                had_ended = self._ended.is_set()
                batch: list[Line] = []
                while len(batch) < _BATCH_LINES:
                    start, raw = file.tell(), file.readline()
                    if not raw.endswith(b"\n"):
                        file.seek(start)
                        break
                    batch.append(json.loads(raw))
                if batch:
                    yield batch
                if len(batch) < _BATCH_LINES:
                    if had_ended:
                        return
                    self._ended.wait(_POLL_SECONDS)
