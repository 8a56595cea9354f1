"""The trainer's side: starts a worker for each tracker, and again after a failure, and waits for them at the end."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace

from jaxhp.base.config.settings import Config
from jaxhp.base.errors import InputError, RunError, first_line
from jaxhp.base.runtime import cluster
from jaxhp.base.terminal import remark, warn
from jaxhp.run.store.run_directory import RunDirectory
from jaxhp.run.trackers.clients import chosen
from jaxhp.run.trackers.process import WorkerProcess
from jaxhp.run.trackers.receipt import Receipt, ReceiptFile
from jaxhp.run.trackers.tracker import Outcome
from jaxhp.run.trackers.worker import Task

PATIENCE_SECONDS = 60.0  # for all trackers together, when training ends or rolls back
RETRY_SECONDS = 60.0  # after a tracker's first failure; each further one doubles it


class Supervisor:
    """Of one tracker. It raises nothing: the first failure is a warning."""

    def __init__(self, name: str, directory: RunDirectory, patience: float) -> None:
        self._name, self._directory, self._patience = name, directory, patience
        self._file = ReceiptFile(directory.metrics.parent, name)
        self._worker: WorkerProcess | None = None
        self._closed: Receipt | None = None  # the receipt that was found, if its tracked run was closed
        self._failures, self._retry_at = 0, 0.0

    def has_all(self, step: int) -> bool:
        receipt = self._receipt()
        return bool(receipt and receipt.closed and receipt.step == step)

    def reopen(self, step: int) -> None:
        """Marks the receipt as open at once, since a bucket's copy of it lags behind what the worker sends."""
        receipt = self._receipt()
        if receipt and receipt.step > step:
            remark(f"{self._name}: it has steps up to {receipt.step}, and goes on once the run has taken those again")
        if receipt and receipt.closed:
            with self._guarded():
                self._file.write(replace(receipt, closed=False))
                self._closed = receipt

    def check(self) -> None:
        with self._guarded():
            if self._worker and (cause := self._worker.failure()):
                self._fail(cause)
            elif not self._worker and time.monotonic() >= self._retry_at:
                run, title = str(self._file.run), self._directory.path.name
                self._worker = WorkerProcess(Task(self._name, run, title, self._is_as_found(), self._patience))

    def tell(self, outcome: Outcome) -> None:
        if self._worker:
            self._worker.tell(outcome)

    def wait(self, step: int) -> None:
        with self._guarded():
            if self._worker and (cause := self._worker.wait()):
                self._fail(cause)
            elif self._worker and (receipt := self._receipt()) and receipt.step < step:
                self._fail(f"there was time only for the steps up to {receipt.step}")

    def close(self) -> None:
        self._end_worker()
        if self._closed and self._is_as_found():
            with self._guarded():
                self._file.write(self._closed)

    def _receipt(self) -> Receipt | None:
        """One that cannot be read is the worker's to report."""
        with suppress(OSError, InputError):
            return self._file.read()
        return None

    def _is_as_found(self) -> bool:
        """Whether the tracked run was closed, and has been sent nothing since."""
        return self._closed is not None and self._receipt() == replace(self._closed, closed=False)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._fail(first_line(error))

    def _fail(self, cause: str) -> None:
        self._end_worker()
        if not self._failures:
            warn(
                f"the {self._name} tracker failed: {self._directory.spelled_out(cause).rstrip('.')}. The run is not "
                "affected. What the tracker misses is sent once it works, or when this command is run again."
            )
        self._retry_at = time.monotonic() + RETRY_SECONDS * 2**self._failures
        self._failures += 1

    def _end_worker(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None


@dataclass
class Tracking:
    """Set `outcome` before the end, unless the run has failed."""

    supervisors: Sequence[Supervisor]
    step: int  # of the last line in metrics.jsonl
    outcome: Outcome = Outcome.FAILED

    def check(self, step: int) -> None:
        """Call it after each step, once its line is in metrics.jsonl."""
        self.step = step
        for supervisor in self.supervisors:
            supervisor.check()


def tracked(directory: RunDirectory, config: Config, step: int) -> AbstractContextManager[Tracking]:
    """Within it the trackers follow metrics.jsonl, which ends at `step` and must only grow. On the leading process."""
    return _supervised(directory, _supervisors(directory, config), step)


def catch_up(directory: RunDirectory, config: Config) -> None:
    """Sends a finished run to the trackers that lack some of it."""
    if not (supervisors := _supervisors(directory, config)):
        return
    step = max((line["step"] for line in directory.read_metrics()), default=0)
    if step and (behind := [supervisor for supervisor in supervisors if not supervisor.has_all(step)]):
        with _supervised(directory, behind, step) as tracking:
            tracking.outcome = Outcome.FINISHED


def _supervisors(directory: RunDirectory, config: Config) -> list[Supervisor]:
    # Other processes wait meanwhile, and must not take this one for stalled.
    patience = PATIENCE_SECONDS if cluster.size() == 1 else min(PATIENCE_SECONDS, config.distributed.timeout / 2)
    return [Supervisor(name, directory, patience) for name in chosen(config)]


@contextmanager
def _supervised(directory: RunDirectory, supervisors: Sequence[Supervisor], step: int) -> Iterator[Tracking]:
    tracking = Tracking(supervisors, step)
    if not supervisors:
        yield tracking
        return
    with ExitStack() as stack:
        stack.callback(_publish_if_possible, directory)
        for supervisor in supervisors:
            stack.enter_context(closing(supervisor)).reopen(step)
        directory.publish()
        try:
            tracking.check(step)
            yield tracking
        finally:
            for supervisor in supervisors:
                supervisor.tell(tracking.outcome)
            for supervisor in supervisors:
                supervisor.wait(tracking.step)


def _publish_if_possible(directory: RunDirectory) -> None:
    """The receipts and TensorBoard's events are whole only at the end, after the last save."""
    with suppress(RunError):
        directory.publish()
