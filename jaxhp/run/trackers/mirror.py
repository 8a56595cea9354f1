"""The one rule for all trackers: the newest tracked run holds the lines of `metrics.jsonl`, each once.

A tracked run goes on while all that it holds is still the run's history. Once it is not, or may not be, the run goes to
a new one, a branch, which is sent every line from the first.
"""

import itertools
import uuid
from dataclasses import replace

from jaxhp.base.config.rules import Value
from jaxhp.base.terminal import say
from jaxhp.base.urls import redacted
from jaxhp.run.store.metrics_file import Line
from jaxhp.run.trackers.feed import Feed
from jaxhp.run.trackers.receipt import History, Receipt, ReceiptFile
from jaxhp.run.trackers.tracker import Settings, Tracker


def mirror(
    tracker: Tracker, feed: Feed, settings: Settings, title: str, earlier: Receipt | None, file: ReceiptFile
) -> None:
    """Sends what the tracker lacks, until the feed ends or is late."""
    receipt, held = _go_on(tracker, feed, earlier) if earlier else (Receipt(f"{title}-{uuid.uuid4().hex[:6]}"), 0)
    public = {key: _public(value) for key, value in settings.items()}
    receipt = replace(receipt, id=tracker.open(receipt, public, held + 1), closed=False)
    file.write(receipt)
    history = History()
    for batch in feed.batches():
        for line in batch:
            history.add(line)
        if steps := {line["step"]: _numbers(line) for line in batch if line["step"] > held}:
            file.write(receipt := replace(receipt, step=max(steps), history=history.digest))
            tracker.send(steps)
            if feed.is_late:
                break
    tracker.close(feed.outcome)
    file.write(replace(receipt, closed=True))


def _go_on(tracker: Tracker, feed: Feed, earlier: Receipt) -> tuple[Receipt, int]:
    """Returns the tracked run to go on in, and the last step that it holds."""
    held = tracker.last_step(earlier)
    if held is None or held > earlier.step:
        why = "it is not known which steps {} holds"
    elif _history_up_to(earlier.step, feed) != earlier.history:
        why = "{} holds steps that the run has left behind"
    else:
        return earlier, held
    branch = Receipt(earlier.group, earlier.branch + 1)
    say(f"{why.format(earlier.name())}, so all steps go to {branch.name()}")
    return branch, 0


def _history_up_to(step: int, feed: Feed) -> str:
    """If the run has gone back, this waits until it has taken that step again."""
    history = History()
    for line in itertools.chain.from_iterable(feed.batches()) if step else ():
        history.add(line)
        if line["step"] >= step:
            break
    return history.digest


def _public(value: Value) -> Value:
    if isinstance(value, list):
        return [_public(one) for one in value]  # type: ignore[return-value]
    return redacted(value) if isinstance(value, str) else value


def _numbers(line: Line) -> dict[str, float]:
    """What a chart can show of a line."""
    numbers = {name: float(value) for name, value in line.items() if name != "step" and isinstance(value, int | float)}
    if "spike" in line:
        numbers["spike"] = 1.0
    if "rolled_back_from" in line:
        numbers["rolled_back_from"] = float(line["rolled_back_from"][0])
    return numbers
