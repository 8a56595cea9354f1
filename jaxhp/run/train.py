"""`jaxhp.train`: starts a run or resumes one."""

import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxhp.base.config.flat import flag, given
from jaxhp.base.config.settings import Config
from jaxhp.base.config.yaml_file import as_config
from jaxhp.base.errors import InputError, Interrupted, RunError
from jaxhp.base.runtime import cluster
from jaxhp.base.runtime.host import settings_restored
from jaxhp.base.runtime.launch import start_runtime
from jaxhp.base.runtime.signals import deferred_signals, passed_on
from jaxhp.base.terminal import muted, say, warn
from jaxhp.data.sampling.examples import Indexed
from jaxhp.models.custom import CustomGPT
from jaxhp.objectives.token_loss import TokenLoss
from jaxhp.run.loop.hooks import Hook
from jaxhp.run.settings.recipe import Recipe
from jaxhp.run.setup.agreement import require_same_directory, require_same_job, shared_directory
from jaxhp.run.setup.job import Job, set_up
from jaxhp.run.setup.own import OwnParts
from jaxhp.run.store import metrics_file
from jaxhp.run.store.failure import failure_at, refuse_failed
from jaxhp.run.store.retention import require_room
from jaxhp.run.store.run_directory import RunDirectory
from jaxhp.run.trackers import clients
from jaxhp.run.trackers.tracker import Outcome
from jaxhp.run.trackers.tracking import Tracking, catch_up, tracked

if TYPE_CHECKING:  # these load Flax, which a refusal of bad input should not wait for
    import optax
    from flax import nnx

    from jaxhp.core.build import Build
    from jaxhp.core.weights import Arrays
    from jaxhp.engine.per_example.loss import Loss
    from jaxhp.engine.step.step import State
    from jaxhp.run.setup.program import Program
    from jaxhp.run.setup.start import Start


Callback = Callable[[Mapping[str, Any]], object] | Hook


@dataclass(frozen=True)
class Result:
    """What `train` returns.

    Attributes:
      out: the run directory, or its URL.
      step: the last step that is done.
      finished: whether that is the run's last. Otherwise `stop_after` has stopped it.
      loss: the training loss of that step, or None if it was not finite.
      val_loss: the validation loss, or None unless that step was evaluated.
      model: the trained `nnx.Module`, in float32 and with dropout off. Its arrays stay sharded over the run's mesh.
      optimizer_state: that of your own optimizer, or None.
    """

    out: Path | str
    step: int
    loss: float | None
    val_loss: float | None
    finished: bool

    @cached_property
    def model(self) -> "nnx.Module":
        """`train` fills this in if it was given code. The built-in GPT takes no memory until it is asked for."""
        from jaxhp.run.load.load import load

        return load(str(RunDirectory(self.out).checkpoint(self.step))).module

    @cached_property
    def optimizer_state(self) -> "optax.OptState | None":
        """`train` fills this in if it was given an optimizer."""
        return None


@passed_on()
@settings_restored()
def train(
    config: Config | str | os.PathLike | None = None,
    *,
    model: "Build | CustomGPT | None" = None,
    loss: "Loss | TokenLoss | None" = None,
    data: Indexed | None = None,
    validation: Indexed | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    rewards: Sequence[Callable[..., Any]] = (),
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Trains the built-in GPT as `jaxhp train` does, or a model of your own. The same call and `out` resume a run.

    Args:
      config: a `Config`, or the path of a YAML file. Only what it sets overrides the settings stored in its `out`.
      model: `build(rngs)`, which returns an `nnx.Module`, or a `CustomGPT`. With no `loss` the module is a
        `jaxhp.Model`, which learns to predict the next token.
      loss: `loss(model, example)` for one example. It returns a scalar or `(summed loss, count)`, and then optionally
        a dict of metrics, which are logged. An argument `step` is given the step's number. Or a `TokenLoss`, for
        a language model.
      data: anything with `len` and integer indexing that gives pytrees of arrays, all of the same shapes. With no
        `loss` an example is `model.context + 1` token ids. Without `data`, the `data.` settings give the examples.
      validation: the same, held out.
      optimizer: any optax transformation. It owns its rate and decay; `optimizer.clip_norm` applies before it.
      rewards: for GRPO. Each is called as in TRL, with `prompts`, `completions` and the data's other columns by
        keyword, and returns a number or None for each completion.
      callbacks: functions that process 0 calls with each step's line of metrics, in order, and `Hook`s.

    Returns:
      The run directory, the last step with its losses, and the trained model.

    Raises:
      InputError: for a bad setting, file or example, for a model that this layout would train differently, and for a
        change to a run that is finished.
      RunError: if the run fails, or ended in failure before. With several processes that ends the process instead.
      KeyboardInterrupt: after saving on a signal, also if the run has finished meanwhile.

    Example:
      >>> def loss(model, example):
      ...     return optax.l2_loss(model(example["x"]), example["y"]).mean()
      >>> config = jaxhp.Config(mesh="data=2,fsdp=2", steps=100, out="runs/linear")
      >>> result = jaxhp.train(config, model=lambda rngs: nnx.Linear(8, 4, rngs=rngs), loss=loss, data=examples)
    """
    config, own = as_config(config), OwnParts.given(model, loss, data, validation, optimizer, rewards)
    if not isinstance(callbacks, Sequence) or not all(callable(one) or isinstance(one, Hook) for one in callbacks):
        raise InputError(f"callbacks is {callbacks!r:.60}, but must be a list of functions and Hooks.")
    start_runtime(config.distributed, config.platform)
    with cluster.watched(config.distributed.timeout), muted(not cluster.leads()):
        with cluster.no_timeout():  # it may tokenize
            job = set_up(given(config), own)
            if cluster.leads():
                clients.require_clients(clients.chosen(job.recipe.config))
        with cluster.no_timeout():
            require_same_job(job.recipe, job.corpus, job.tokenizer)
            from jaxhp.run.setup.program import Program

            program = Program(job.recipe, job.mesh, own)
        directory = shared_directory(job.directory)
        directory.probe()
        with directory.claimed() if cluster.leads() else nullcontext():
            require_same_directory(directory)
            step, state = _train_in(directory, job, program, callbacks)
            line = next((line for line in directory.read_metrics() if line["step"] == step), {})
        out = directory.path if isinstance(directory.path, Path) else str(directory.path)
        result = Result(out, step, line.get("loss"), line.get("val_loss"), step >= job.recipe.config.steps)
        if own.names - {"token loss"}:
            vars(result)["model"] = program.module(state.params, _frozen_as_given(directory, step, program), step)
        if optimizer is not None:
            vars(result)["optimizer_state"] = state.optimizer
    return result


def _frozen_as_given(directory: RunDirectory, step: int, program: "Program") -> "Arrays":
    from jaxhp.engine.layout.reshard import Resharder
    from jaxhp.run.store.saved_weights import SavedWeights

    if not program.frozen.declared:
        return {}
    saved = SavedWeights(directory.checkpoint(step), directory.manifest(step), {})
    return saved.read(Resharder(program.frozen, program.mesh).logical)


def _train_in(
    directory: RunDirectory, job: Job, program: "Program", callbacks: Sequence[Callback]
) -> tuple[int, "State"]:
    """Returns the step that the run has reached, and its state."""
    with cluster.no_timeout():
        from jaxhp.run.load.starting import first_weights, rounds_at_random
        from jaxhp.run.loop.loop import Loop, Recorder
        from jaxhp.run.loop.rollback import rolled_back, what_is_kept
        from jaxhp.run.loop.saver import Saver
        from jaxhp.run.setup.code import code_of
        from jaxhp.run.setup.finished import refuse_what_is_not_done
        from jaxhp.run.setup.signature import checked_start
        from jaxhp.run.setup.start import agreed_manifest, reference_weights
        from jaxhp.run.setup.summary import announce
        from jaxhp.run.store.checkpoints import Checkpointer

        config, checkpointer = job.recipe.config, Checkpointer(program)
        job, start = checked_start(job, program, checkpointer)
        job = replace(job, corpus=start.corpus, code=code_of(job.own, program))
        if start.step < job.last_step:  # a user's code may refuse this layout, which must not be stored with the run
            program.step.trace(start.state, program.abstract_batch())
    manifest = agreed_manifest(directory, start.step) if start.step else None
    if manifest and start.step >= job.last_step:
        refuse_failed(directory, manifest)
        refuse_what_is_not_done(job, manifest)
    if start.step >= config.steps:
        if cluster.leads():
            catch_up(directory, config)
        advice = _to_go_on(directory, job.recipe, start.step)
        say(f"The run in {directory.path} is finished, at step {start.step}. {advice}")
        return start.step, start.state
    if start.step >= job.last_step:
        say(f"The run in {directory.path} is at step {start.step}, so --stop-after leaves nothing to do.")
        return start.step, start.state

    if cluster.leads():
        directory.remove_leftovers()
        steps, once = range(start.step + 1, job.last_step + 1), 0 if start.step else checkpointer.frozen_size
        require_room(directory, checkpointer.size, steps, config.checkpoint, once)
    announce(job, program)
    say(f"{'run':<8}{directory.path}" + (f", resumed after step {start.step}" if start.step else ""))
    if program.frozen.declared and not start.frozen:  # now, as the model that they come from need not last
        with cluster.no_timeout():
            read, at_random = first_weights(job.source, program), rounds_at_random(job.source, program)
            start = replace(start, frozen=checkpointer.save_frozen(directory, read, at_random))
    if program.model.has_reference and not start.reference:
        with cluster.no_timeout():
            saved = checkpointer.save_frozen(directory, reference_weights(job, program), is_reference=True)
            start = replace(start, reference=saved)
    if job.source:
        job.source.release()
    failure = cluster.exchange(failure_at(directory, manifest) if manifest else None)[0]
    if failure:
        warn(f"the run has failed, unless its next steps work: {failure['cause']}")
    functions = [one for one in callbacks if callable(one)]
    hooks = [one for one in callbacks if isinstance(one, Hook)]
    with deferred_signals() as received, directory.followed():
        while True:
            with _opened(directory, job, start) if cluster.leads() else nullcontext() as tracking:
                cluster.exchange()
                recorders: list[Recorder] = [partial(_record, directory, tracking), *functions] if tracking else []
                saver = Saver(job, directory, checkpointer, start)
                loop = Loop(job, program, saver, start, recorders, hooks, received, failure)
                loop.run()
                if tracking:
                    is_finished = loop.step >= config.steps and not loop.rollback
                    tracking.outcome = Outcome.FINISHED if is_finished else Outcome.STOPPED
            if not loop.rollback:
                break
            rollbacks = [*loop.watch.record["rollbacks"], loop.rollback]
            del loop  # the devices may have no room for two states
            with cluster.no_timeout():
                start, failure = rolled_back(job, directory, program, checkpointer, rollbacks), None

    if began := loop.watch.record["began"]:
        kept = what_is_kept(directory, loop.verdict.first_suspect)
        warn(f"the run has yet to recover from the spike at step {began}. {kept}")
    if loop.step >= config.steps:
        say(f"Finished and saved at step {loop.step}. {_to_go_on(directory, job.recipe, loop.step)}")
    elif loop.step == 0:
        say(f"Stopped before step 1. To start: {_command(directory, job.recipe)}")
    else:
        say(f"Stopped and saved at step {loop.step} of {config.steps}. To resume: {_command(directory, job.recipe)}")
    if signals := [number for numbers in cluster.exchange(received) for number in numbers]:
        raise Interrupted(*signals, finished=loop.step >= config.steps)
    return loop.step, loop.state


def _command(directory: RunDirectory, recipe: Recipe) -> str:
    if _needs_python(recipe):
        return f"call jaxhp.train again with out={str(directory.path)!r}"
    rewards = [flag("grpo.rewards"), *named] if (named := recipe.config.grpo.rewards) else []
    return shlex.join(["jaxhp", "train", "--out", str(directory.path), *rewards])


def _needs_python(recipe: Recipe) -> bool:
    return bool(recipe.own) or (recipe.config.objective == "grpo" and not recipe.config.grpo.rewards)


def _to_go_on(directory: RunDirectory, recipe: Recipe, step: int) -> str:
    """The schedule is stretched too, or the added steps would train at its final rate."""
    steps, schedule = 2 * step, recipe.schedule
    keys = ["steps"]
    if "optimizer" not in recipe.own and schedule.kind != "constant" and schedule.decay < steps:
        keys.append("optimizer.decay_steps")
    if not _needs_python(recipe):
        return f"To go on: {_command(directory, recipe)} " + " ".join(f"{flag(key)} {steps}" for key in keys)
    asks = [f"{key}={steps}" for key in keys] + ["a schedule that lasts as long"] * ("optimizer" in recipe.own)
    return f"To go on: {_command(directory, recipe)}, {' and '.join(asks)}."


def _record(directory: RunDirectory, tracking: Tracking, line: metrics_file.Line) -> None:
    with directory.writing(directory.metrics):
        metrics_file.append(directory.metrics, line)
    tracking.check(line["step"])


@contextmanager
def _opened(directory: RunDirectory, job: Job, start: "Start") -> Iterator[Tracking]:
    """Brings the directory to the step that the run goes on from, and has the trackers follow it."""
    for step, why in sorted(start.set_aside.items(), reverse=True):
        directory.make_way(directory.checkpoint(step), why)
    directory.write_settings(job.recipe.in_force())
    directory.write_parent(job.provenance.get("parent"))
    if job.tokenizer:
        directory.write_tokenizer(job.tokenizer.save)
    if (logged_before := directory.has_work()) and not start.step:
        warn(f"the run has no checkpoint, so it starts again. Its metrics move to {directory.unsaved_metrics.name}.")
    with directory.writing(directory.metrics):
        logged = metrics_file.rewind(directory.metrics, start.step, directory.unsaved_metrics)
        if job.recipe.draws:
            if not logged_before and directory.completions.exists() and directory.completions.stat().st_size:
                directory.make_way(directory.completions, "old")  # it is the user's own
            metrics_file.rewind(directory.completions, start.step, directory.completions.with_suffix(".unsaved.jsonl"))
    directory.publish()
    if logged < start.step:
        warn(f"{directory.metrics.name} has no lines for steps {logged + 1} to {start.step}; they cannot be recovered.")
    with tracked(directory, job.recipe.config, logged) as tracking:
        yield tracking
    with suppress(RunError):  # a profile may have been written since the last save
        directory.publish()
