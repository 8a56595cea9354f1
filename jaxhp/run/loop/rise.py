"""Notices a loss that is far above the one that the run began with. That needs no history, so it holds from step 2."""

import copy
import itertools
import math
import statistics

from jaxhp.run.store.manifest import RiseRecord

LEAST_MARGIN = 0.1  # near zero any ratio is soon reached
OPENING, NOISES = 32, 4  # the margin is also this many times the usual change between two of the first steps
LASTING = 10  # steps. A shorter rise may be a few hard batches, so it must be higher in proportion
_HUGE = 1e38  # stands for a loss that is not finite, which JSON cannot hold


class Rise:
    """Goes on from the `record` of a checkpoint. There is none until a step has had a finite loss."""

    def __init__(self, record: RiseRecord | None) -> None:
        self.record = copy.deepcopy(record)

    def observe(self, step: int, first_sample: int, loss: float) -> None:
        if not (record := self.record):
            if math.isfinite(loss):
                margin = max(abs(loss), LEAST_MARGIN)
                self.record = RiseRecord(opening=[loss], sample=first_sample, margin=margin, sound=step, above=[])
            return
        above = record["above"] = [*record["above"], self.margins(loss)][-LASTING:]
        # Ruined weights get a batch right now and then, so one dip ends only a short rise.
        if above[-1] > 1 or statistics.median_low(above) > (0.5 if len(above) == LASTING else 1):
            return
        record["sound"], record["above"] = step, []
        if len(opening := record["opening"]) < OPENING:
            opening.append(loss)
            noise = statistics.median_low(abs(b - a) for a, b in itertools.pairwise(opening))
            record["margin"] = max(abs(opening[0]), LEAST_MARGIN, NOISES * noise)

    def margins(self, loss: float) -> float:
        """How far that is above the first loss. One margin is as much again, unless the loss is noisy or near 0."""
        assert self.record
        return (loss - self.record["opening"][0]) / self.record["margin"] if math.isfinite(loss) else _HUGE

    @property
    def keep_before(self) -> int | None:
        """During a rise: the last step before it, whose loss vouches for the earlier updates."""
        return self.record["sound"] if self.record and self.record["above"] else None

    def is_far(self, step: int) -> bool:
        """A run of few steps has room for only half as long a rise."""
        return sum(self.record["above"] if self.record else []) >= min(LASTING, max(LASTING, step) / 2)
