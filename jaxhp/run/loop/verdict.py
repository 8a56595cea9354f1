"""Whether a run has failed. It follows from the steps' reports, so every process decides alike."""

import math
import shlex
from collections.abc import Callable

from jaxhp.run.loop.rise import LASTING, Rise
from jaxhp.run.loop.spikes import SpikeWatch
from jaxhp.run.settings.recipe import Recipe
from jaxhp.run.setup.start import Start
from jaxhp.run.store.manifest import Failure
from jaxhp.run.store.metrics_file import Line

FINDING_THE_SCALE = 8  # steps that a dynamic loss scale may well take to come down, in a run that has no more


class Verdict:
    """Keeps count of what has gone wrong.

    Args:
      failure: the one that the run had at `start`. It gets a new allowance of skips, and has failed until a step works.
      out: the run directory, for advice.
    """

    def __init__(self, recipe: Recipe, start: Start, watch: SpikeWatch, failure: Failure | None, out: str) -> None:
        self.recipe, self.watch, self.failure, self._out = recipe, watch, failure, out
        self.rise = Rise(start.spikes.get("rise") if start.spikes else None)
        self.max_skips = recipe.config.precision.loss_scale.max_skips
        self.skips = 0 if failure else start.skips  # in a row, for gradients that are not finite
        self._is_watched, self._has_failed_now = recipe.config.spikes.action != "off", False

    def observe(self, step: int, first_sample: int, loss: float | None, overflowed: bool, leapt: bool) -> None:
        """`loss` is None if the batch had no targets."""
        self.skips = self.skips + 1 if overflowed else 0
        if loss is None:
            return
        self.rise.observe(step, first_sample, loss)
        if not (self._has_failed_now or overflowed or leapt or (self._is_watched and self.rise.keep_before)):
            self.failure = None

    @property
    def keep_before(self) -> list[int]:
        """For each of these steps, the newest checkpoint before it must not be pruned."""
        risen = self.rise.keep_before if self._is_watched else None
        return [step for step in (self.watch.keep_before, risen, self.failure and self.failure["before"]) if step]

    @property
    def first_suspect(self) -> int:
        """Of a spike. One in the first steps is older than the watch can tell."""
        return min(self.watch.first_suspect, self.rise.keep_before or self.watch.first_suspect)

    def has_lately_risen(self, step: int) -> bool:
        """Whether the loss has now been above the margin for long enough to warn, and no spike has been warned of."""
        return self._is_watched and self.rise.keep_before == step - LASTING and not self.watch.record["began"]

    def fail(self, cause: str, before: int) -> Failure:
        """`before` is the first step whose update may be at fault, unless an earlier one is in doubt already."""
        doubts = [before, self.rise.keep_before, self.failure and self.failure["before"]]
        if self.watch.record["began"]:
            doubts.append(self.watch.first_suspect)
        self.failure, self._has_failed_now = Failure(cause=cause, before=min(filter(None, doubts), default=0)), True
        return self.failure

    def after_skip(self, line: Line, why: str) -> Failure | None:
        step, is_last = line["step"], line["step"] == self.recipe.config.steps
        never_worked = self.skips == step and (self.recipe.scale_mode != "dynamic" or step > FINDING_THE_SCALE)
        if self.skips < self.max_skips and not (is_last and (line["loss"] is None or never_worked or self.failure)):
            return None
        if not self.recipe.own:
            advice = f"For the cause and a fix, run `jaxhp audit --out {shlex.quote(self._out)}`."
        elif self.skips == step:
            advice = "No step has worked. Check the data and its labels, or try precision.compute float32."
        else:
            advice = "Lower the learning rate, or try precision.compute bfloat16 or precision.keep_fp32."
        return self.fail(
            f"{self.skips} steps in a row were skipped, up to step {step}: {why}. {advice}", step - self.skips
        )

    def at_the_end(self, step: int, val_loss: float | None, loss_from: Callable[[int], float]) -> Failure | None:
        """Fails a run that ends far above where it began.

        Other batches may just be harder, so the last word has the first batch: `loss_from(first_sample)` is a batch's
        loss under the final weights. No step has shown what the last update did, so `val_loss` can raise doubt too.
        """
        if self._has_failed_now:
            return None
        if self._is_watched and (began := self.rise.record):
            if self.rise.is_far(step) or (val_loss is not None and self.rise.margins(val_loss) > LASTING):
                loss = loss_from(began["sample"])
                if self.rise.margins(loss) > 1:
                    now = f"{loss:.4g}" if math.isfinite(loss) else "not finite"
                    cause = (
                        f"the loss ends far above where it began: on the first batch it was {began['opening'][0]:.4g}, "
                        f"and is {now} after step {step}. Lower the learning rate, in a new run. If the loss is meant "
                        "to rise, set spikes.action off there."
                    )
                    return self.fail(cause, step)
            began["above"] = []
        if self.failure and not self.watch.record["skips"]:
            self.failure = None
        return self.failure
