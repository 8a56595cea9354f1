"""A worker, as the trainer sees it."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path

from jaxhp.base.terminal import remark
from jaxhp.run.trackers import worker
from jaxhp.run.trackers.tracker import Outcome

_COLOURS = re.compile(r"\x1b\[[\d;]*m")


class WorkerProcess:
    """Only `wait` waits for it. It prints to a file, and not to a pipe, so that it can outlast a killed trainer."""

    def __init__(self, task: worker.Task) -> None:
        self._task, self._cause, self._relayed = task, "", 0
        self._deadline = 0.0
        with ExitStack() as stack:
            folder = os.open(task.run, os.O_RDONLY)
            stack.callback(os.close, folder)
            if Path(followed := f"/proc/self/fd/{folder}").is_dir():  # so that the run may be renamed
                task = replace(task, run=followed)
            self._output = stack.enter_context(tempfile.TemporaryFile())
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", worker.__name__, json.dumps(asdict(task))],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                bufsize=0,
                pass_fds=[folder],
                start_new_session=True,  # away from the terminal, with its Ctrl-C and any prompt for a login
            )
            self._resources = stack.pop_all()

    def failure(self) -> str | None:
        """Passes on what it has printed. Returns the cause, if it has failed."""
        status = self._process.poll()
        self._relay()
        if not status:
            return None
        return self._cause or f"its process ended with {f'signal {-status}' if status < 0 else f'status {status}'}"

    def tell(self, outcome: Outcome) -> None:
        assert self._process.stdin
        self._deadline = time.monotonic() + self._task.patience
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(outcome.encode())

    def wait(self) -> str | None:
        """Call it after `tell`. Returns the cause, if it has failed."""
        try:
            self._process.wait(max(self._deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            return self.failure() or f"it did not finish within {self._task.patience:g} s"
        return self.failure()

    def close(self) -> None:
        assert self._process.stdin
        self._process.kill()
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):  # one that is stuck in a filesystem cannot even be killed
            self._process.wait(1)
        self._resources.close()

    def _relay(self) -> None:
        descriptor, prefix = self._output.fileno(), f"{self._task.tracker}: "
        unread = os.pread(descriptor, os.fstat(descriptor).st_size - self._relayed, self._relayed)
        lines, newline, _ = unread.rpartition(b"\n")
        self._relayed += len(lines + newline)
        for line in _COLOURS.sub("", lines.decode(errors="replace")).splitlines():
            if line.startswith(worker.CAUSE):
                self._cause = line.removeprefix(worker.CAUSE)
            elif text := f"{line} ".removeprefix(prefix).strip():
                remark(prefix + text)
