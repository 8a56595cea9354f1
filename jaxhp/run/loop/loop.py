"""The training loop: feeds the step, records what it reports, and evaluates and saves on schedule."""

import copy
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from functools import partial

import jax

from jaxhp.base.errors import InputError, RunError, first_line
from jaxhp.base.runtime import cluster
from jaxhp.base.terminal import progress, say, warn
from jaxhp.core.weights import Arrays
from jaxhp.engine.step.step import Report
from jaxhp.run.feeds.feed import Fed
from jaxhp.run.feeds.rollouts import feed_for
from jaxhp.run.loop.evaluate import Snapshot, evaluate_parts, means_of, measure
from jaxhp.run.loop.hooks import Hook
from jaxhp.run.loop.metrics import Pace, metrics_line, number, signals, skip_cause
from jaxhp.run.loop.profile import Profile
from jaxhp.run.loop.rise import LASTING
from jaxhp.run.loop.rollback import giving_up, past_the_limit, watch_from, what_is_kept
from jaxhp.run.loop.saver import Saver
from jaxhp.run.loop.spikes import LAG, Leap
from jaxhp.run.loop.verdict import Verdict
from jaxhp.run.setup.agreement import StopVote
from jaxhp.run.setup.job import Job
from jaxhp.run.setup.program import Program
from jaxhp.run.setup.start import Start
from jaxhp.run.store import metrics_file
from jaxhp.run.store.failure import way_back
from jaxhp.run.store.manifest import Failure, Rollback
from jaxhp.run.store.metrics_file import Line

Recorder = Callable[[Line], object]

IN_FLIGHT = LAG - 1  # steps that the devices have queued while the host waits for an earlier one; each delays a stop


class Loop:
    """Every process runs one, and all must make the same collective calls in the same order.

    So a local event, such as a signal or the save timer, is all-reduced in a `StopVote` before anyone acts on it.

    Args:
      recorders: each is called with every step's line of metrics, until it raises.
      received: the signals so far. The signal handler adds to it.
      failure: the one that the run had at `start`.

    Attributes:
      rollback: set if the loop has ended, with no save, so that the run can go back.
    """

    def __init__(
        self,
        job: Job,
        program: Program,
        saver: Saver,
        start: Start,
        recorders: Sequence[Recorder],
        hooks: Sequence[Hook],
        received: list[int],
        failure: Failure | None,
    ) -> None:
        self.job, self.program, self.saver, self.feed = job, program, saver, feed_for(job, program)
        self.config, self.recorders, self.hooks = job.recipe.config, list(recorders), hooks
        self.signals, self.vote = received, StopVote(job.mesh)
        self.state, self.step, self.samples = start.state, start.step, start.samples
        self.watch = watch_from(start, saver.directory, self.config.spikes)
        self.rollback: Rollback | None = None
        # The first sample of the first step, and of each later one at which a rollback has moved the data on.
        self.jumps = {start.step + 1: start.samples} | {s: n for s, n in self.watch.jumps.items() if s > start.step}
        self.verdict = Verdict(job.recipe, start, self.watch, failure, str(saver.directory.path))
        self.pending: deque[tuple[int, Fed, Future[tuple[Report, float]]]] = deque()
        self.timer = ThreadPoolExecutor(1, "jaxhp-timer")  # notes when each step ends, whatever this thread is doing
        self.stopping = False  # on every process alike
        self.failure: Exception | None = None  # the first, which may be this process's alone
        self.pace = Pace(job.recipe, job.mesh.devices.flat[0].device_kind, job.corpus.epoch, start.padding)
        self.show: Callable[[int, str], None] = lambda done, details: None
        self.clock = time.perf_counter()  # when the devices were free to begin the oldest pending step

    def run(self) -> None:
        """Trains until the last step, `stop_after`, a signal or a failure. Saves, and only then raises the failure."""
        with progress("step", self.step, self.config.steps) as self.show, self.timer:
            for phase in (self._train, self.saver.wait, self._save, self.saver.wait):
                # Of several processes, the others would wait in a collective for one that has left a phase.
                with self._failing_later() if cluster.size() == 1 else nullcontext():
                    phase()
        if self.failure:
            if self.saver.saved_step == self.step > 0:
                say(f"The run is saved at step {self.step}.")
            raise self.failure

    def _train(self) -> None:
        steps = range(self.step, self.job.last_step)
        firsts = (self._samples(step + 1).start for step in steps)
        profile = Profile(self.saver.directory.profile if self.config.profile else None, self.step, steps.stop)
        with self.feed.read(firsts) as batches, closing(profile):
            cluster.compiled(self.program.step, self.state, self.program.abstract_batch())  # before the clock starts
            upcoming = next(batches)
            self._say_first_reward()
            self.clock = self.saver.saved_at = time.perf_counter()
            while upcoming is not None and not self.stopping and not (cluster.size() == 1 and self._wants_to_stop()):
                read, upcoming, fed = upcoming, None, None
                with self._failing_later():  # a step early, so that the others can be told not to begin it
                    upcoming = next(batches, None)
                profile.before_step(self.step, partial(self._record_until, 0))
                with self._failing_later((InputError, RunError)):
                    fed = self.feed.fed(read, Snapshot.of(self.state, self.step))
                if not fed:
                    break
                self._advance(fed)
            self._record_until(0)

    def _say_first_reward(self) -> None:
        """It is what the run's gain is measured against, and no other command gives it."""
        draws = self.job.recipe.draws
        if not self.step and draws and draws.are_rewarded and self.job.corpus.validation:
            say(f"step 0: validation reward {self._evaluate(self.state.params)[0]['reward']:.4f}")

    def _samples(self, step: int) -> range:
        since, size = max(jump for jump in self.jumps if jump <= step), self.job.recipe.layout.batch
        first = self.jumps[since] + (step - since) * size
        return range(first, first + size)

    def _advance(self, fed: Fed) -> None:
        # The vote is queued before the step, so its result is in as soon as the step before has ended.
        votes = self.vote.cast(self._wants_to_stop(), self.saver.is_overdue())
        if self.config.spikes.action == "skip":
            self.state = self.program.with_ceilings(self.state, **self.watch.ceilings(self.step + 1))
        self.state, report = cluster.call(self.program.step, self.state, self.program.place_batch(fed.batch))
        self.step, self.samples = self.step + 1, self._samples(self.step + 1).stop
        self.pending.append((self.step, fed, self.timer.submit(_arrival, report)))
        self.saver.check()

        every = self.config.eval.every
        if self.job.corpus.validation and ((every and self.step % every == 0) or self.step == self.config.steps):
            while len(self.pending) > 1:  # not `_record_until`, which near the limit of skips would take this step too
                self._record()
            self._record(with_validation=True)
        self._call_hooks()
        self._record_until(IN_FLIGHT)
        stop, overdue = jax.device_get(votes)
        self.stopping |= bool(stop)
        # A rollback needs a checkpoint to go back to, and must itself outlast a crash.
        for_rollback = self.config.spikes.action == "rollback" and (self.step == 1 or self.step in self.watch.jumps)
        if overdue or for_rollback or self.saver.wants(self.step):
            self._save()

    def _wants_to_stop(self) -> bool:
        return bool(self.signals or self.failure)

    @contextmanager
    def _failing_later(self, kinds: type[Exception] | tuple[type[Exception], ...] = Exception) -> Iterator[None]:
        """Keeps an exception of these kinds until the run has stopped and saved."""
        try:
            yield
        except kinds as error:
            if self.failure and first_line(error) != first_line(self.failure):
                warn(self.saver.directory.spelled_out(first_line(error)))
            self.failure = self.failure or error

    def _record_until(self, in_flight: int) -> None:
        # Near the limit of skips nothing more is queued, so that the run stops on exactly that step.
        verdict, pending = self.verdict, self.pending
        while pending and (len(pending) > in_flight or verdict.skips + len(pending) >= verdict.max_skips):
            self._record()

    def _record(self, with_validation: bool = False) -> None:
        step, fed, arrival = self.pending.popleft()
        report, ended = arrival.result()
        cluster.progressed()
        seconds, self.clock = ended - self.clock, ended
        line = metrics_line(report, list(self.program.partition.declared), step, self.pace, seconds) | fed.metrics
        began, leap = self.watch.record["began"], self.watch.observe(values := signals(report))
        self.verdict.observe(step, self._samples(step).start, values.get("loss"), bool(report.skipped), bool(leap))
        if began and not self.watch.record["began"]:
            say(f"step {step}: the run has recovered from the spike at step {began}")
        line |= self.watch.line(leap)
        try:
            if with_validation:
                with self._failing_later((InputError, RunError)):  # all processes meet these together
                    line |= self._validate()
        finally:
            self._write_completions(fed.completions)
            self._write(line)

        if leap and not self.rollback:
            self._answer(step, leap)
        if self.verdict.has_lately_risen(step):
            warn(f"since step {step - LASTING + 1} the loss has been far above the first. {self._what_is_kept()}")
        if report.skipped:
            cause = skip_cause(report, line["overflow"])
            say(f"step {step}: skipped: {cause}")
            self._give_up(self.verdict.after_skip(line, cause))
        elif not report.measured.has_targets:
            say(f"step {step}: the batch has no targets, so no weight changes")
        if step == self.config.steps and not self.rollback:
            val_loss = (math.inf if line["val_loss"] is None else line["val_loss"]) if "val_loss" in line else None
            self._give_up(self.verdict.at_the_end(step, val_loss, self._loss_from))
        reward = line.get("reward") if fed.completions else None  # the loss of GRPO tells nothing
        level = f"loss {report.measured.loss:.4f}" if reward is None else f"reward {reward:.4f}"
        self.show(step, f"{level}  {self.pace.after(seconds, self.config.steps - step)}")

    def _answer(self, step: int, leap: Leap) -> None:
        """Does what `spikes.action` says. The devices have already skipped the step, if that is it."""
        watch, settings = self.watch, self.config.spikes
        if limit := past_the_limit(watch):
            self._give_up(self.verdict.fail(giving_up(step, leap, limit), watch.first_suspect))
        elif settings.action == "rollback":
            warn(f"at step {step} {leap}.")
            sample = self._samples(step).stop + settings.pass_over * self.job.recipe.layout.batch
            self.stopping, self.rollback = True, Rollback(leap=step, step=watch.first_suspect, sample=sample)
        elif settings.action == "skip":
            say(f"step {step}: skipped: {leap}")
        elif watch.record["began"] == step:
            warn(f"at step {step} {leap}. {self._what_is_kept()}")

    def _what_is_kept(self) -> str:
        self.saver.wait()  # or it could name a checkpoint that the save in progress is about to prune
        return what_is_kept(self.saver.directory, self.verdict.first_suspect)

    def _write(self, line: Line) -> None:
        """A recorder that fails is dropped, so that a torn line stays at the end, where a resumed run removes it."""
        recorders, self.recorders = self.recorders, []
        for record in recorders:
            with self._failing_later():
                record(copy.deepcopy(line))
                self.recorders.append(record)

    def _write_completions(self, lines: Sequence[Line]) -> None:
        directory, draws = self.saver.directory, self.job.recipe.draws
        if draws and cluster.leads():
            with self._failing_later(), directory.writing(directory.completions):
                for line in lines[: self.config.grpo.shown * draws.completions]:
                    metrics_file.append(directory.completions, line)

    def _validate(self) -> Line:
        corpus, state = self.job.corpus, self.state
        means, targets = self._evaluate(state.params)
        if state.average:
            averaged, _ = self._evaluate(state.average)
            means |= {f"averaged_{name}": value for name, value in averaged.items() if not name.startswith("loss/")}
        loss, by_part = means["loss"], {f"loss/{name}": name for name in corpus.validation_parts}
        pooled = {"loss": loss} | {name: value for name, value in means.items() if name not in by_part}
        found = ", ".join(f"{name} {value:.4f}" for name, value in pooled.items())
        say(f"step {self.step}: " + (f"validation {found}" if targets else "the validation loss counts nothing"))
        for key, name in by_part.items():
            say(f"step {self.step}:   on {name} {means[key]:.4f}")
        if number(loss) is not None:
            self.saver.val_losses[self.step] = loss
        self.clock = time.perf_counter()
        return {f"val_{name}": number(value) for name, value in means.items()}

    def _evaluate(self, params: Arrays) -> tuple[dict[str, float], int]:
        corpus, batches = self.job.corpus, self.config.eval.batches
        sums_of = partial(self.feed.held_out, Snapshot.of(self.state, self.step)._replace(params=params))
        assert corpus.validation
        if corpus.validation_parts:
            return evaluate_parts(sums_of, corpus.validation_parts, batches, self.program.layout.batch)
        return means_of(sums_of(corpus.validation, batches))

    def _loss_from(self, first_sample: int) -> float:
        """Of the training batch that starts there, under the present weights."""
        weights = Snapshot.of(self.state, self.step)
        return float(measure(self.program, weights, self.feed.at(first_sample, weights).batch)["loss"].value)

    def _call_hooks(self) -> None:
        if due := [hook for hook in self.hooks if self.step % hook.every == 0]:
            self._record_until(0)
            with cluster.no_timeout():
                for hook in () if self.rollback else due:
                    frozen = self.program.unstack_frozen(self.state.frozen)
                    model = self.program.module(self.state.params, frozen, self.step)
                    with self._failing_later():
                        hook.function(self.step, model)
            self.clock = time.perf_counter()

    def _give_up(self, failure: Failure | None) -> None:
        if failure:
            self.saver.wait()  # as in `_what_is_kept`
            error = RunError(f"{failure['cause']} {way_back(self.saver.directory, failure)}")
            self.stopping, self.failure = True, self.failure or error

    def _save(self) -> None:
        self._record_until(0)
        if self.rollback:
            return
        with self._failing_later():
            self.saver.sync_metrics()
        self.saver.save(self.state, self.step, self.samples, self.pace.padding, self.verdict)
        self.clock = time.perf_counter()


def _arrival(report: Report) -> tuple[Report, float]:
    """Waits for a step's report, and returns it with the time."""
    return jax.device_get(report), time.perf_counter()
