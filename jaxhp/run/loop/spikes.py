"""Notices when the loss or the gradient norm leaps, and says which steps are then in doubt.

All of it follows from the steps' reports, which are the same on every process, and is saved with each checkpoint.
"""

import copy
import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxhp.base.config.settings import SpikeSettings
from jaxhp.run.store.manifest import Rollback, SpikeRecord, Usual
from jaxhp.run.store.metrics_file import Line

LAG = 2  # a step is queued before the one before it has reported, so it is judged by the steps up to this many before
LEAST_HISTORY = 16  # steps, before any is judged
CALM = 20  # steps in a row with no leap, which end a spike if the loss is then as low as it was


class Leap(NamedTuple):
    signal: str  # loss or grad_norm
    value: float
    ceiling: float

    def __str__(self) -> str:
        name = self.signal.replace("grad_", "gradient ")
        return f"the {name} leaps to {self.value:.4g}, where at most {self.ceiling:.4g} was expected"


class SpikeWatch:
    """Judges each step by the healthy steps before it. It goes on from the `record` of a checkpoint at `step`."""

    def __init__(self, settings: SpikeSettings, record: SpikeRecord | None, step: int) -> None:
        self.settings, self._step = settings, step
        self.record = copy.deepcopy(record) or SpikeRecord(
            history={}, first={}, lowest=None, usual=[{}] * LAG, sound=step, began=None, loss_before=None, calm=0,
            skips=0, rollbacks=[],
        )  # fmt: skip

    @classmethod
    def after_lines(cls, settings: SpikeSettings, lines: Sequence[Line], step: int) -> "SpikeWatch":
        """For a checkpoint with no record. `lines` are the metrics of the steps that lead up to it."""
        watch = cls(settings.model_copy(update={"action": "warn"}), None, step - len(lines))
        for line in lines:
            watch.observe({signal: line[signal] for signal in ("loss", "grad_norm") if line.get(signal) is not None})
        return cls(settings, watch.record, step)

    @property
    def first_suspect(self) -> int:
        """The first step whose update may have caused a leap. A rollback never goes back past an earlier one."""
        return max([self.record["sound"], *(step for step in self.jumps if step <= self._step)])

    @property
    def keep_before(self) -> int:
        """The newest checkpoint before this step must not be pruned."""
        if self.settings.action == "off":
            return 0
        in_doubt = self.record["began"] or self.settings.action == "rollback"
        return self.first_suspect if in_doubt else self.record["sound"] + 1

    @property
    def jumps(self) -> dict[int, int]:
        """The first sample of each step that does not follow on from the step before."""
        jumps: dict[int, int] = {}
        for rollback in self.record["rollbacks"]:
            jumps = {step: sample for step, sample in jumps.items() if step < rollback["step"]}
            jumps[rollback["step"]] = rollback["sample"]
        return jumps

    def ceilings(self, step: int) -> dict[str, float]:
        """For one of the next `LAG` steps. They are float32, so that the devices compare as `observe` does."""
        ceilings = {"loss": math.inf, "grad_norm": math.inf}
        if self.settings.action != "off":
            for signal, usual in self.record["usual"][step - self._step - 1].items():
                ceilings[signal] = float(np.float32(usual["level"] + self._margin(signal, usual)))
        return ceilings

    def observe(self, values: dict[str, float]) -> Leap | None:
        """Takes in the next step's `loss`, unless it had no targets, and its `grad_norm`, unless that overflowed."""
        record, step = self.record, self._step + 1
        ceilings, usual = self.ceilings(step), record["usual"][0].get("loss")
        leaps = [
            Leap(signal, value, ceilings[signal])
            for signal, value in values.items()
            if ceilings[signal] < math.inf and not value <= ceilings[signal]
        ]
        skipped = bool(leaps) and self.settings.action == "skip"
        record["skips"] = record["skips"] + 1 if skipped else 0
        record["calm"] = 0 if leaps else record["calm"] + 1
        if leaps and not record["began"]:
            record["began"], record["loss_before"] = step, self._recent_loss() + record["usual"][0]["loss"]["deviation"]
        elif (
            record["calm"] >= CALM
            and record["loss_before"] is not None
            and self._recent_loss() <= record["loss_before"]
        ):
            record["began"] = record["loss_before"] = None

        # By half the margin, so that a slow rise is dated to well before it crosses the ceiling.
        is_rising = usual and values.get("loss", -math.inf) > usual["level"] + self._margin("loss", usual) / 2
        if not (record["began"] or is_rising):
            record["sound"] = step
        if (
            values.keys() == ceilings.keys() and not skipped
        ):  # capped, so that one leap does not make the next look usual
            self._remember({signal: min(value, ceilings[signal]) for signal, value in values.items()})
        self._step, record["usual"] = step, [*record["usual"][1:], self._usual()]
        return leaps[0] if leaps else None

    def line(self, leap: Leap | None) -> Line:
        """What the line of metrics says of the step that was just observed."""
        line: Line = {"spike": leap.signal} if leap else {}
        if leap and self.settings.action == "skip":
            line["skipped"] = True
        if rollbacks := [one["leap"] for one in self.record["rollbacks"] if one["step"] == self._step]:
            line["rolled_back_from"] = rollbacks
        if self._step in self.jumps:
            line["first_sample"] = self.jumps[self._step]
        return line

    def after_rollbacks(self, rollbacks: Sequence[Rollback]) -> None:
        """Tells the watch of an earlier checkpoint of all that have been decided since."""
        self.record["rollbacks"] = list(rollbacks)

    def _recent_loss(self) -> float:
        return statistics.median(self.record["history"]["loss"][-CALM:])

    def _margin(self, signal: str, usual: Usual) -> float:
        ratio = self.settings.loss_ratio if signal == "loss" else self.settings.norm_ratio
        size = max(abs(usual["level"]), abs(self.record["first"][signal]) / 10)  # near zero any ratio is soon reached
        return max(self.settings.sigmas * usual["deviation"], (ratio - 1) * size)

    def _remember(self, values: dict[str, float]) -> None:
        record, window = self.record, self.settings.window
        record["first"] = record["first"] or values
        for signal, value in values.items():
            record["history"][signal] = [*record["history"].get(signal, []), value][-window:]
        if len(losses := record["history"]["loss"]) == window:
            median = statistics.median(losses)
            record["lowest"] = median if record["lowest"] is None else min(record["lowest"], median)

    def _usual(self) -> dict[str, Usual]:
        usual = {}
        for signal, values in self.record["history"].items():
            if len(values) >= LEAST_HISTORY:
                # From the differences between steps, so that a falling loss does not count as noise.
                variance = statistics.fmean((b - a) ** 2 for a, b in itertools.pairwise(values)) / 2
                usual[signal] = Usual(level=statistics.median(values), deviation=math.sqrt(variance))
        if "loss" in usual and self.record["lowest"] is not None:  # or the level would follow a slow rise
            usual["loss"]["level"] = self.record["lowest"]
        return usual
