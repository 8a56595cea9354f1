"""The training loop: feeds the step, records what it reports, and evaluates and saves on schedule."""

import shlex
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import jax

from jaxhp.errors import InputError, RunError
from jaxhp.parallel import cluster
from jaxhp.terminal import progress, say
from jaxhp.training.agreement import Ballot
from jaxhp.training.checkpoints import Checkpointer
from jaxhp.training.evaluate import evaluate
from jaxhp.training.metrics import Pace, metrics_line, number, skip_cause
from jaxhp.training.profile import Profile
from jaxhp.training.program import Program
from jaxhp.training.retention import best, unwanted
from jaxhp.training.run_directory import RunDirectory
from jaxhp.training.setup import Job
from jaxhp.training.start import Start
from jaxhp.training.step import Report

IN_FLIGHT = 2  # steps that the devices have queued while the host reads an earlier one's report


class Loop:
    """Every process runs one, and all take the same turns: what only one can know goes through the ballot."""

    def __init__(
        self,
        job: Job,
        directory: RunDirectory,
        program: Program,
        checkpointer: Checkpointer,
        start: Start,
        record: Callable[[dict[str, Any]], None],
        signals: list[int],
    ) -> None:
        self.job, self.directory, self.program, self.checkpointer = job, directory, program, checkpointer
        self.config, self.record, self.signals, self.ballot = job.recipe.config, record, signals, Ballot(job.mesh)
        self.state, self.step, self.saved_step, self.samples = start.state, start.step, start.step, start.samples
        self.max_skips = self.config.precision.loss_scale.max_skips
        self.skips = start.skips if start.skips < self.max_skips else 0  # a run that failed gets a new allowance
        logged = directory.read_metrics() if cluster.leads() and self.config.checkpoint.keep_best else ()
        self.val_losses = dict(cluster.exchange([(m["step"], m["val_loss"]) for m in logged if m.get("val_loss")])[0])
        self.pending: deque[tuple[int, Report, Any]] = deque()
        self.stopping = self.save_is_due = False
        self.failure: Exception | None = None
        self.pace = Pace(job.recipe, job.mesh.devices.flat[0].device_kind)
        self.show: Callable[[int, str], None] = lambda done, details: None
        self.clock = self.saved_at = time.perf_counter()

    def run(self) -> None:
        """Trains until the last step, `stop_after` or a signal, and saves. Raises `failure` after saving."""
        last = min(self.config.steps, self.config.stop_after or self.config.steps)
        train_step = cluster.compiled(self.program.step, self.state, *self.program.abstract_batch())
        profile = Profile(self.directory.profile if self.config.profile else None, self.step, last)
        with progress("step", self.step, self.config.steps) as self.show, closing(profile):
            self.clock = self.saved_at = time.perf_counter()
            try:
                while self.step < last and not (
                    self.failure or self.stopping or (self.signals and cluster.size() == 1)
                ):
                    profile.before_step(self.step, partial(self._record_until, 0))
                    self._advance(train_step)
            except InputError as error:  # a bad token deep in a file: keep the work so far
                if cluster.size() > 1:  # the others did not meet it, and are already in the next step
                    raise
                self.failure = error
            self._record_until(0)
            profile.close()
            self._save()
            self.checkpointer.wait()
        if self.failure:
            raise self.failure

    def _advance(self, train_step: Callable[..., Any]) -> None:
        batch = self.program.place_batch(partial(self.job.read_rows, self.samples))
        self.state, report = train_step(self.state, *batch)
        self.step, self.samples = self.step + 1, self.samples + self.job.recipe.layout.batch
        saves, minutes = self.config.checkpoint, (time.perf_counter() - self.saved_at) / 60
        self.pending.append(
            (self.step, report, self.ballot.cast(bool(self.signals), 0 < saves.every_minutes <= minutes))
        )
        self.checkpointer.check()

        def due(every: int) -> bool:
            return every > 0 and self.step % every == 0

        if self.job.corpus.validation and (due(self.config.eval.every) or self.step == self.config.steps):
            while len(self.pending) > 1:  # not `_record_until`, which near the limit of skips would take this step too
                self._record()
            self._record(with_validation=True)
            self.save_is_due |= self.step in best(list(self.val_losses), self.val_losses, saves.keep_best)
        self._record_until(IN_FLIGHT)
        if self.save_is_due or due(saves.every) or due(saves.keep_every):
            self._save()

    def _record_until(self, in_flight: int) -> None:
        # Near the limit of skips nothing more is queued, so that the run stops on exactly that step.
        while len(self.pending) > max(min(in_flight, self.max_skips - self.skips - 1), 0):
            self._record()

    def _record(self, with_validation: bool = False) -> None:
        step, report, (stop, save) = jax.device_get(self.pending[0])
        self.stopping, self.save_is_due = self.stopping or stop, self.save_is_due or save
        cluster.progressed()
        seconds, self.clock = time.perf_counter() - self.clock, time.perf_counter()
        line = metrics_line(report, list(self.program.partition.declared), step, step * self.pace.tokens, seconds)
        if with_validation and self.job.corpus.validation:
            loss, _ = evaluate(self.program, self.state.params, self.job.corpus.validation, self.config.eval.batches)
            line["val_loss"], self.clock = number(loss), time.perf_counter()
            self.val_losses |= {step: loss} if line["val_loss"] else {}
            say(f"step {step}: validation loss {loss:.4f}")
        self.record(line)
        self.pending.popleft()

        self.skips = self.skips + 1 if line["skipped"] else 0
        if line["skipped"]:
            cause = skip_cause(report, line["overflow"])
            say(f"step {step}: skipped: {cause}")
            if self.skips >= self.max_skips or (step == self.config.steps and line["loss"] is None):
                self._fail(step, cause)
        self.show(step, f"loss {report.loss:.4f}  {self.pace.after(seconds, self.config.steps - step)}")

    def _fail(self, step: int, cause: str) -> None:
        self.failure = RunError(
            f"{self.skips} steps in a row were skipped, up to step {step}: {cause}. The run is saved, and older "
            "checkpoints are kept. For the cause and a fix, run: "
            f"jaxhp audit --out {shlex.quote(str(self.directory.path))}"
        )

    def _save(self) -> None:
        self._record_until(0)
        if self.step == self.saved_step:
            return
        if cluster.leads():
            self.directory.sync_metrics()
        # While steps are being skipped the weights may have diverged, and the older ones are the way back.
        prunes = cluster.leads() and not self.skips
        self.checkpointer.save(
            self.directory.checkpoint(self.step),
            self.state,
            partial(self._prune, dict(self.val_losses)) if prunes else lambda: None,
            step=self.step,
            samples=self.samples,
            skips=self.skips,
            data=self.job.corpus.fingerprint,
            windows=len(self.job.corpus.train),
            tokenizer=self.job.tokenizer.identity if self.job.tokenizer else None,
            settings=self.job.recipe.in_force(),
        )
        self.saved_step, self.save_is_due = self.step, False
        self.clock = self.saved_at = time.perf_counter()

    def _prune(self, val_losses: dict[int, float]) -> None:
        for step in unwanted(self.directory.steps(), val_losses, self.config.checkpoint):
            self.directory.remove_checkpoint(step)
