"""`jaxhp.replay`: computes a run's steps again, and names the first that differs from its metrics."""

import itertools
import json
import math
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from jaxhp.base.config.flat import RULES, Flat, build, given
from jaxhp.base.config.settings import Config
from jaxhp.base.config.yaml_file import as_config
from jaxhp.base.errors import InputError
from jaxhp.base.runtime import cluster
from jaxhp.base.runtime.host import settings_restored
from jaxhp.base.runtime.launch import start_runtime
from jaxhp.base.terminal import muted, say
from jaxhp.data.sampling.examples import Indexed
from jaxhp.models.custom import CustomGPT
from jaxhp.objectives.token_loss import TokenLoss
from jaxhp.run.setup.own import OwnParts
from jaxhp.run.store.metrics_file import Line
from jaxhp.run.store.run_directory import RunDirectory

if TYPE_CHECKING:  # these load Flax, which a refusal of bad input should not wait for
    import optax

    from jaxhp.core.build import Build
    from jaxhp.engine.per_example.loss import Loss

TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 2e-2}  # of the loss, relative
NORM_TOLERANCE = 25  # times that: rounding grows far faster in the gradient norm


@dataclass(frozen=True)
class Mismatch:
    step: int
    name: str  # a key of the metrics
    recorded: Any
    replayed: Any


@dataclass(frozen=True)
class Replay:
    """What `replay` returns. It is true if no step differed.

    Attributes:
      ok: whether no step differed.
      mismatch: the first difference, with its `step`, the metric's `name`, and the `recorded` and `replayed` values.
      tolerance: the relative tolerance of the loss, or 0 if every bit was compared.
      mesh: the mesh that the steps were computed on.
      lines: the new line of metrics of each step that was asked for, up to the first that differed. In a run that
        generates, each has its step's `completions`, as in completions.jsonl.
    """

    ok: bool
    mismatch: Mismatch | None
    tolerance: float
    mesh: str
    lines: list[Line] = field(repr=False)

    def __bool__(self) -> bool:
        return self.ok


@settings_restored()
def replay(
    run: str | os.PathLike,
    first: int | None = None,
    last: int | None = None,
    *,
    config: Config | str | os.PathLike | None = None,
    tolerance: float | None = None,
    model: "Build | CustomGPT | None" = None,
    loss: "Loss | TokenLoss | None" = None,
    data: Indexed | None = None,
    validation: Indexed | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    rewards: Sequence[Callable[..., Any]] = (),
) -> Replay:
    """Computes steps of a run again from a checkpoint, as `jaxhp replay` does. It changes nothing in the run.

    Args:
      run: the run directory, or its URL.
      first: the first step. By default it is the one after the last checkpoint before `last`.
      last: the last step. By default it is the run's.
      config: the mesh, the platform and other settings of the layout. By default it uses the devices that there are.
      tolerance: of the loss, relative. By default an exact run is compared bit for bit, and another by its dtype.
      model, loss, data, validation, optimizer, rewards: those that the run was trained with, if any.

    Returns:
      The verdict, the first difference and the new metrics.

    Raises:
      InputError: for steps that the run has not logged, and for a setting that would make it another run.

    Example:
      >>> found = jaxhp.replay("runs/mine", 4100, 4120, model=build, loss=loss, data=examples)
      >>> print(found.mismatch)
    """
    settings = given(as_config(config))
    if refused := [key for key in settings if not RULES[key].get("may_differ_in_replay")]:
        raise InputError(f"{refused[0]} is given, but a replay takes that from the run. Leave it out.")
    own = OwnParts.given(model, loss, data, validation, optimizer, rewards)
    return replay_settings(os.fspath(run), first, last, tolerance, settings, own)


def replay_settings(
    run: str, first: int | None, last: int | None, tolerance: float | None, settings: Flat, own: OwnParts
) -> Replay:
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise InputError(f"the tolerance is {tolerance}, but must be a positive number, such as 0.01.")
    config = build(settings)
    start_runtime(config.distributed, config.platform)
    with cluster.watched(config.distributed.timeout), muted(not cluster.leads()):
        directory = RunDirectory(run)
        checkpoints, asked, recorded = _find_steps(directory, first, last)
        with cluster.no_timeout():
            from jaxhp.tools.replay.recompute import Recomputer

        recomputer, lines, mismatch, loosest = Recomputer(directory, settings, own), [], None, 0.0
        for begin, end in itertools.pairwise([*checkpoints, asked[-1]]):
            stretch = recomputer.stretch(begin, [recorded[step] for step in range(begin + 1, end + 1)])
            allowed = tolerance or (TOLERANCES[stretch.compute] if stretch.why_not_exact else 0.0)
            loosest = max(loosest, allowed)
            why = "" if tolerance else f", as {stretch.why_not_exact}"
            how = f"the loss within {allowed:.2%} and the gradient norm within {NORM_TOLERANCE * allowed:.1%}{why}"
            source = f"checkpoint {begin}" if begin else "the initial weights"
            say(
                f"Steps {begin + 1} to {end}, from {source}, on {stretch.mesh}. Comparing {how if allowed else 'bits'}."
            )
            # With no checksum to compare, only the next step's loss can vouch for the checkpoint at the end.
            beyond = min(end + 1, asked[-1]) if allowed else end
            with closing(stretch.lines([recorded[step] for step in range(begin + 1, beyond + 1)])) as replayed:
                for line in replayed:
                    mismatch = _mismatch(recorded[line["step"]], line, allowed, stretch.compute)
                    if mismatch or asked[0] <= line["step"] <= end:
                        lines.append(line)
                        _say(line, with_completions=len(asked) == 1)
                    if mismatch:
                        break
            if mismatch:
                _report(mismatch)
                if not allowed:
                    say(stretch.likely_cause())
                elif "completions" in line:
                    say("Rounding can change a drawn token, and with it the data. Only an exact run rules that out.")
                return Replay(False, mismatch, allowed, stretch.mesh, lines)
        say(f"OK: steps {checkpoints[0] + 1} to {asked[-1]} are as the run recorded them.")
        return Replay(True, None, loosest, stretch.mesh, lines)


def _find_steps(
    directory: RunDirectory, first: int | None, last: int | None
) -> tuple[list[int], range, dict[int, Line]]:
    """The checkpoints to start from (0 is the initial weights), the steps that are asked for, and the lines needed."""
    logged = max((line["step"] for line in directory.read_metrics()), default=0)
    if not logged:
        raise InputError(f"{directory.path} holds no run's metrics. Name the run's own folder, and not a checkpoint.")
    last = logged if last is None else last
    saved = [step for step in directory.steps() if step < last]
    first = max(saved, default=0) + 1 if first is None else first
    if first > last:
        raise InputError(f"the first step to replay ({first}) comes after the last ({last}).")
    if first < 1 or last > logged:
        raise InputError(f"the run has steps 1 to {logged}, so it cannot be replayed from step {first} to {last}.")
    begin = max((step for step in saved if step < first), default=0)
    recorded = {line["step"]: line for line in directory.read_metrics() if begin < line["step"] <= last}
    if missing := [step for step in range(begin + 1, last + 1) if step not in recorded]:
        raise InputError(f"{directory.metrics.name} has no line for step {missing[0]}. Replay later steps.")
    return [begin, *(step for step in saved if step > begin)], range(first, last + 1), recorded


def _mismatch(recorded: Line, replayed: Line, tolerance: float, compute: str) -> Mismatch | None:
    def differs(name: str, relative: float) -> bool:
        old, new = recorded.get(name), replayed.get(name)
        if relative and old is not None and new is not None:
            return abs(new - old) > relative * abs(old)
        # Near float16's limit, rounding decides which gradients overflow.
        return old != new and not (relative and name == "grad_norm" and compute == "float16")

    if tolerance:  # the loss of GRPO may be nothing but rounding
        is_rewarded = "completions" in replayed and "reward" in replayed
        compared = {"reward" if is_rewarded else "loss": tolerance, "grad_norm": NORM_TOLERANCE * tolerance}
    else:  # causes before their effects
        names = "completions/checksum", "reward", *replayed
        compared = {name: 0 for name in names if name in replayed and name not in ("seconds", "skipped", "completions")}
    name = next((name for name, relative in compared.items() if differs(name, relative)), None)
    return Mismatch(recorded["step"], name, recorded.get(name), replayed.get(name)) if name else None


def _say(line: Line, with_completions: bool) -> None:
    reward = f", reward {_shown(line['reward'])}" if "reward" in line else ""
    say(f"step {line['step']}: loss {_shown(line['loss'])}, gradient norm {_shown(line['grad_norm'])}{reward}")
    for completion in line.get("completions", ()) if with_completions else ():
        say(json.dumps(completion, ensure_ascii=False))


def _report(mismatch: Mismatch) -> None:
    what = "checksum of the weights and the optimizer's state" if mismatch.name == "checksum" else mismatch.name
    replayed, recorded = _shown(mismatch.replayed), _shown(mismatch.recorded)
    say(f"MISMATCH at step {mismatch.step}: the {what} is {replayed}, but the run had {recorded}.")


def _shown(value: object) -> object:
    return "no finite value" if value is None else value
