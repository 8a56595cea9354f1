"""The program that runs one tracker's client. `WorkerProcess` starts it.

Its one argument is its `Task`. The run's `Outcome` comes on standard input, which just ends if the trainer is killed.
"""

import json
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

from jaxhp.base.config.yaml_file import read_settings
from jaxhp.base.errors import first_line
from jaxhp.base.files import runs
from jaxhp.base.terminal import say
from jaxhp.run.trackers.clients import TRACKERS
from jaxhp.run.trackers.feed import Feed
from jaxhp.run.trackers.mirror import mirror
from jaxhp.run.trackers.receipt import ReceiptFile
from jaxhp.run.trackers.tracker import Outcome

CAUSE = "cause of failure: "  # begins the last line that it prints, if it fails


@dataclass(frozen=True)
class Task:
    tracker: str
    run: str  # the folder with the run's small files
    title: str  # what the run is called
    is_closed: bool  # whether the tracked run is, which the receipt does not say while a trainer is at work
    patience: float  # the seconds that it has to finish in, once the run has ended


def main(task: Task) -> None:
    # A scheduler sends these to all of a job's processes. The trainer then saves, and says when that is done.
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(number, signal.SIG_IGN)
    run = Path(task.run)
    feed, file = Feed(run / runs.METRICS), ReceiptFile(run, task.tracker)
    threading.Thread(target=_end_with_the_trainer, args=(feed, task.patience), daemon=True).start()
    try:
        earlier = file.read()
        earlier = replace(earlier, closed=task.is_closed) if earlier else None
        mirror(TRACKERS[task.tracker](run), feed, read_settings(run / runs.CONFIG), task.title, earlier, file)
    except Exception as error:
        say(f"\n{CAUSE}{first_line(error)}")
        os._exit(1)  # in an orderly exit a client would try its server again, and report the run as finished


def _end_with_the_trainer(feed: Feed, patience: float) -> None:
    """Half of the time is for sending and half for closing. A trainer that was killed cannot end this process."""
    feed.end(Outcome(os.read(sys.stdin.fileno(), 100).decode() or Outcome.FAILED))
    time.sleep(patience / 2)
    feed.is_late = True
    time.sleep(patience)
    os._exit(1)


if __name__ == "__main__":
    main(Task(**json.loads(sys.argv[1])))
