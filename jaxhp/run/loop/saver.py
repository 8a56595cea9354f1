"""A run's saves: when one is due, what its manifest says, and what is pruned after it."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from jaxhp.base.runtime import cluster
from jaxhp.base.runtime.devices import device_name
from jaxhp.engine.step.step import State
from jaxhp.run.feeds.rewards import names_of
from jaxhp.run.loop.evaluate import evaluated_on
from jaxhp.run.loop.verdict import Verdict
from jaxhp.run.setup.job import Job
from jaxhp.run.setup.start import Start
from jaxhp.run.store import retention
from jaxhp.run.store.checkpoints import Checkpointer
from jaxhp.run.store.run_directory import RunDirectory


class Saver:
    """Every process makes the same calls. The leading one also tends the run directory."""

    def __init__(self, job: Job, directory: RunDirectory, checkpointer: Checkpointer, start: Start) -> None:
        self.directory = directory
        self.saved_step = start.step  # of the newest whole checkpoint
        self._begun_step, self._frozen, self._reference = start.step, start.frozen, start.reference
        self._teacher = job.teacher.fingerprint() if job.teacher else None
        self._changed_after = start.changed_after
        self.saved_at = time.perf_counter()
        self._job, self._checkpointer, self._rules = job, checkpointer, job.recipe.config.checkpoint
        self._validation = evaluated_on(job.corpus.validation, job.recipe.config.eval.batches, job.recipe.layout.batch)
        earlier = {}
        if cluster.leads() and self._rules.keep_best:
            earlier = retention.saved_val_losses(directory, self._validation, job.recipe.in_force())
        self.val_losses: dict[int, float] = dict(cluster.exchange(list(earlier.items()))[0])
        self._writing: Future[None] | None = None

    def wants(self, step: int) -> bool:
        """Whether the settings ask for a checkpoint of this step."""
        on_schedule = any(every and step % every == 0 for every in (self._rules.every, self._rules.keep_every))
        if on_schedule or step not in self.val_losses:
            return on_schedule
        return step in retention.best(list(self.val_losses), self.val_losses, self._rules.keep_best)

    def is_overdue(self) -> bool:
        """Whether this process's clock asks for a checkpoint."""
        return 0 < self._rules.every_minutes <= (time.perf_counter() - self.saved_at) / 60

    def sync_metrics(self) -> None:
        """Call before a save, so that no checkpoint outlives the lines that lead up to it."""
        if cluster.leads():
            self.directory.publish()

    def save(self, state: State, step: int, samples: int, padding: int | None, verdict: Verdict) -> None:
        """Starts to save that step, and returns. No step is tried twice, as a failed save may still be writing."""
        if step == self._begun_step:
            return
        self.wait()
        self._begun_step = step
        path, val_losses, guard = self.directory.checkpoint(step), dict(self.val_losses), self.directory.require_claim
        if cluster.leads():
            self.directory.make_way(path, "other")
        facts = self._facts(step, samples, verdict) | {"padding": padding}
        finish = self._checkpointer.start_saving(path, state, guard, **facts)
        suspects, skips = verdict.keep_before, verdict.skips

        def finish_and_prune() -> None:
            finish()
            self.saved_step = step
            # While steps are being skipped the weights may have diverged, and the older ones are the way back.
            if cluster.leads() and not skips:
                retention.prune(self.directory, step, val_losses, self._rules, suspects)

        background = ThreadPoolExecutor(1, "jaxhp-save")
        self._writing = background.submit(copy_context().run, finish_and_prune)
        background.shutdown(wait=False)
        self.saved_at = time.perf_counter()

    def check(self) -> None:
        """Raises if the save in the background has failed."""
        if self._writing and self._writing.done() and self._writing.exception():
            self.wait()

    def wait(self) -> None:
        """Waits until every process has finished the save. A failure is raised once, so a later step can be saved."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
            cluster.exchange()

    def _facts(self, step: int, samples: int, verdict: Verdict) -> dict[str, Any]:
        job = self._job
        return {
            "step": step,
            "samples": samples,
            "skips": verdict.skips,
            "cursors": job.corpus.cursors(samples),
            "data": job.corpus.fingerprint,
            "windows": len(job.corpus.train),
            "validation": self._validation,
            "val_loss": self.val_losses.get(step),
            "tokenizer": job.tokenizer.identity if job.tokenizer else None,
            "frozen": self._frozen,
            "reference": self._reference,
            "teacher": self._teacher,
            "rewards": names_of(job.own.rewards),
            "provenance": job.provenance,
            "spikes": verdict.watch.record | {"rise": verdict.rise.record},
            "failure": verdict.failure,
            "code": job.code,
            "changed_after": self._changed_after,
            "device": device_name(job.mesh.devices.flat[0]),
            "signature": job.signature,
            "settings": job.recipe.in_force(),
        }
