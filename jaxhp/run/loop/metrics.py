"""From a step's report to its line in metrics.jsonl, and to words for the terminal."""

import itertools
import math
from collections import deque
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import SupportsFloat

import numpy as np

from jaxhp.base.config.chips import peak_flops
from jaxhp.base.terminal import duration
from jaxhp.core.metrics import Max, Metric
from jaxhp.engine.step.step import Report
from jaxhp.run.settings.recipe import Recipe
from jaxhp.run.store.metrics_file import Line


class Pace:
    """How far a run has come, and its speed over the last few steps. It counts tokens if its examples are text.

    Attributes:
      padding: the tokens of the steps so far that were only that, and count for nothing. None if the run began by
        counting them, which it then goes on doing.
    """

    def __init__(self, recipe: Recipe, device_kind: str, windows: int, padding: int | None = 0) -> None:
        self.unit, self.per_step, self.padding = "examples", recipe.layout.batch, padding
        self._epochs_a_step, self._peak_pace = Fraction(recipe.layout.batch, windows), 0.0
        if recipe.model.text:
            self.unit, self.per_step = "tokens", recipe.layout.batch * recipe.layout.rows * recipe.context
            peak = peak_flops(device_kind, recipe.compute)
            if peak and recipe.is_plain and (costs := recipe.costs):
                self._peak_pace = peak * recipe.layout.mesh.devices / costs.token_flops(bool(recipe.config.lora.rank))
        self._last = self.per_step  # what the last step counted
        self._recent: deque[tuple[int, float]] = deque(maxlen=20)

    def counted(self, step: int, counts: Mapping[str, SupportsFloat] | None) -> Line:
        """Takes in a step, with the `counts` that it measured."""
        measured = {name: round(float(count)) for name, count in (counts or {}).items()}
        self._last = measured.pop("tokens", self.per_step)
        if self.padding is not None:
            self.padding += self.per_step - self._last
        done = step * self.per_step - (self.padding or 0)
        return {"epoch": float(step * self._epochs_a_step), self.unit: done, **measured}

    def after(self, seconds: float, steps_left: int) -> str:
        self._recent.append((self._last, seconds))
        count, seconds = np.mean(self._recent, axis=0)
        used = f"MFU {count / seconds / self._peak_pace:.1%}  " if self._peak_pace else ""
        return f"{count / seconds:,.0f} {self.unit}/s  {used}{duration(seconds * steps_left)} left"


def number(value: SupportsFloat | None) -> float | None:
    """JSON has no NaN or infinity."""
    return float(value) if value is not None and math.isfinite(value) else None


def metrics_line(report: Report, parameters: Sequence[str], step: int, pace: Pace, seconds: float) -> Line:
    loss, metrics, statistics, has_targets, counts = report.measured
    line: Line = {"step": step, "loss": number(loss) if has_targets else None}
    line |= {name: number(getattr(report, name)) for name in ("grad_norm", "lr", "loss_scale")}
    line |= {"skipped": bool(report.skipped), **pace.counted(step, counts), "seconds": seconds}
    line |= {name: number(_over_layers(by_layer)) for name, by_layer in statistics.sums.items()}
    line |= {name: number(value) for name, value in metrics.items()}
    if report.checksum is not None:
        line["checksum"] = f"{int(report.checksum):08x}"
    if report.skipped:
        line["overflow"] = list(itertools.compress(parameters, report.overflow))
    return line


def _over_layers(metric: Metric) -> SupportsFloat:
    """Of those that report it."""
    values, counts = (np.asarray(part)[np.asarray(metric.count) != 0] for part in metric)
    if not len(values):
        return math.nan
    return values.max() if isinstance(metric, Max) else (values / counts).mean()


def signals(report: Report) -> dict[str, float]:
    """What a `SpikeWatch` is told of a step."""
    if not report.measured.has_targets:
        return {}
    return {"loss": float(report.measured.loss)} | ({} if report.skipped else {"grad_norm": float(report.grad_norm)})


def skip_cause(report: Report, overflow: Sequence[str]) -> str:
    loss, statistics = report.measured.loss, report.measured.statistics
    if not math.isfinite(loss):
        if "output" not in statistics.peaks:
            return "the loss is not finite"
        failed = np.flatnonzero(~np.isfinite(statistics.peaks["output"]))
        where = f"the output of blocks.{failed[0]}" if len(failed) else "the output layer"
        return f"the loss is not finite; the forward pass first fails at {where}"
    more = f" and {len(overflow) - 3} more" if len(overflow) > 3 else ""
    # The backward pass meets the last parameters first.
    where = ", ".join(overflow[::-1][:3]) + more if overflow else "their global norm"
    return f"the gradients are not finite at loss scale {report.loss_scale:g}, in {where}"
