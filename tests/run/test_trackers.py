"""The rules that all trackers share, with one that keeps its runs in memory."""

import threading
from dataclasses import replace
from importlib.machinery import PathFinder

import pytest

from jaxhp.base.errors import InputError
from jaxhp.base.files import runs as run_files
from jaxhp.run.store import metrics_file
from jaxhp.run.trackers.feed import Feed
from jaxhp.run.trackers.mirror import mirror
from jaxhp.run.trackers.receipt import ReceiptFile
from jaxhp.run.trackers.tracker import Outcome, Tracker
from tests import runs


class InMemory(Tracker):
    """Appends whatever it is sent, as the real ones do."""

    def __init__(self, run):
        super().__init__(run)
        self.file, self.metrics = ReceiptFile(run, "memory"), run / "metrics.jsonl"
        self.tracked, self.fails_at, self.can_tell = {}, None, False

    def last_step(self, receipt):
        return len(self.tracked[receipt.id]) if self.can_tell else super().last_step(receipt)

    def open(self, receipt, settings, first_step):
        self.lines, self.settings = self.tracked.setdefault(receipt.name(), []), settings
        return receipt.name()

    def send(self, steps):
        for step, numbers in steps.items():
            if step == self.fails_at:
                self.fails_at = None
                raise ConnectionError
            self.lines.append({"step": step, **numbers})

    def close(self, outcome):
        self.outcome = outcome

    def follow(self, lines, settings=None, is_late=False):
        """Mirrors a run that has ended with these lines."""
        self.metrics.unlink(missing_ok=True)
        for line in lines:
            metrics_file.append(self.metrics, line)
        feed = Feed(self.metrics)
        feed.end(Outcome.STOPPED)
        feed.is_late = is_late
        mirror(self, feed, settings or {}, "first", self.file.read(), self.file)
        return list(self.tracked.values())


@pytest.fixture
def tracker(tmp_path):
    return InMemory(tmp_path)


def lines(last, other_from=None, seconds=1.0):
    losses = {step: -step if other_from and step >= other_from else step for step in range(1, last + 1)}
    return [{"step": step, "loss": loss, "seconds": seconds} for step, loss in losses.items()]


def test_a_resume_goes_on_in_the_same_tracked_run(tracker):
    tracker.follow(lines(450))
    assert tracker.follow(lines(900)) == [lines(900)]


def test_steps_that_come_out_the_same_again_are_not_sent_again(tracker):
    tracker.follow(lines(5))
    assert tracker.follow(lines(8, seconds=2.0)) == [lines(5) + lines(8, seconds=2.0)[5:]]


@pytest.mark.parametrize("now", [lines(8, other_from=5), lines(4)], ids=["other steps", "fewer steps"])
def test_another_history_goes_to_a_branch_which_a_resume_goes_on_in(tracker, now, capsys):
    tracker.follow(lines(5))
    assert tracker.follow(now) == [lines(5), now]
    first, second = tracker.tracked
    assert first.startswith("first-") and second == f"{first}-2"
    assert f"{first} holds steps that the run has left behind, so all steps go to {second}" in capsys.readouterr().out
    assert tracker.follow(lines(9, other_from=5)) == [lines(5), lines(9, other_from=5)]


@pytest.mark.parametrize(("can_tell", "expected"), [(True, [lines(9)]), (False, [lines(3), lines(9)])])
def test_after_a_failure_only_a_tracker_that_tells_what_it_holds_needs_no_branch(tracker, can_tell, expected):
    tracker.fails_at, tracker.can_tell = 4, can_tell
    with pytest.raises(ConnectionError):
        tracker.follow(lines(6))
    assert tracker.follow(lines(9)) == expected


def test_a_receipt_that_lags_behind_the_tracker_vouches_for_nothing(tracker):
    tracker.can_tell = True
    tracker.follow(lines(3))
    in_the_bucket = replace(tracker.file.read(), closed=False)
    tracker.follow(lines(6))
    tracker.file.write(in_the_bucket)
    assert tracker.follow(lines(9, other_from=5)) == [lines(6), lines(9, other_from=5)]


def test_what_there_was_no_time_for_is_sent_later_to_the_same_tracked_run(tracker):
    (sent,) = tracker.follow(lines(900), is_late=True)
    assert 0 < len(sent) < 900
    assert tracker.follow(lines(900)) == [lines(900)]


def test_lines_are_sent_as_they_are_written_and_only_when_they_are_whole(tracker):
    tracker.metrics.write_text('{"step": 1, "loss": 3}\n{"step": 2, "lo')
    batches = (feed := Feed(tracker.metrics)).batches()
    assert next(batches) == [{"step": 1, "loss": 3}]

    def finish():
        with tracker.metrics.open("a") as file:
            file.write('ss": 2}\n{"step": 3')
        feed.end(Outcome.FAILED)

    threading.Timer(0.1, finish).start()
    assert list(batches) == [[{"step": 2, "loss": 2}]]


def test_only_numbers_are_sent_and_a_spike_and_a_rollback_are_marked(tracker):
    line = {"step": 1, "loss": None, "skipped": True, "overflow": ["w"], "checksum": "0a", "tokens": 8}
    line |= {"spike": "loss", "rolled_back_from": [50, 49]}
    assert tracker.follow([line]) == [[{"step": 1, "skipped": 1, "tokens": 8, "spike": 1, "rolled_back_from": 50}]]


def test_a_secret_in_a_setting_is_not_sent(tracker):
    tracker.follow(
        lines(1), {"data.train": ["s3://KEY:SECRET@web/a"], "init": "https://host/m?token=SECRET", "seed": 3}
    )
    assert tracker.settings == {"data.train": ["s3://***@web/a"], "init": "https://host/m?***", "seed": 3}


@pytest.mark.parametrize("content", ["mine", "[]", '{"group": "mine"}'])
def test_a_file_of_the_users_is_not_taken_for_a_receipt(tracker, content):
    tracker.file.path.parent.mkdir()
    tracker.file.path.write_text(content)
    with pytest.raises(InputError, match=r"trackers/memory\.json is not as jaxhp writes it"):
        tracker.follow(lines(1))
    assert tracker.file.path.read_text() == content


def test_receipts_are_a_part_of_the_run_and_so_no_data(tracker):
    for name in "checkpoints", ".lock":
        (tracker.run / name).touch()
    assert run_files.is_run_part(tracker.file.path.parent)


def test_an_unknown_tracker_is_refused(refusal, text, tmp_path):
    assert "mlflow" in refusal(runs.arguments(tmp_path / "run", text, "--trackers neptune"))


@pytest.mark.parametrize(
    ("flags", "module", "extra"),
    [("--trackers wandb", "wandb", "wandb"), ("--tensorboard", "tensorboardX", "tensorboard")],
)
def test_a_missing_client_is_refused_before_training(flags, module, extra, refusal, text, tmp_path, monkeypatch):
    (tmp_path / module).mkdir()  # as W&B leaves one in the working directory
    monkeypatch.setattr(
        "jaxhp.run.trackers.clients.find_spec", lambda name: PathFinder.find_spec(name, [str(tmp_path)])
    )
    assert f"needs {module}: install the {extra} extra" in refusal(runs.arguments(tmp_path / "run", text, flags))
    assert not (tmp_path / "run/metrics.jsonl").exists()
