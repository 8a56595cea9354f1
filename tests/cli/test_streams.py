"""A result that cannot be written is an error. A log that cannot be written is not."""

import io
import os
import subprocess
import sys

import pytest

from jaxhp.base import terminal
from jaxhp.cli import main
from tests import runs

needs_dev_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


def in_shell(words, redirection):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *runs.command(words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


@needs_dev_full
@pytest.mark.parametrize(("redirection", "cause"), [(">/dev/full", "No space left"), (">&-", "is closed")])
def test_a_lost_result_exits_1_with_one_line(redirection, cause):
    done = in_shell(["sample", "--help"], redirection)
    assert done.returncode == 1 and cause in done.stderr and done.stderr.count("\n") == 1


@needs_dev_full
def test_a_lost_plan_is_an_error(monkeypatch, refusal):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert "No space left" in refusal(["plan", "--model.layers", "1", "--json"], 1)


def test_a_reader_that_leaves_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(runs.command(["--help"]), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


@needs_dev_full
@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-"])
def test_an_error_that_cannot_be_told_keeps_its_status_and_stays_out_of_the_result(redirection):
    done = in_shell(["trian"], redirection)
    assert (done.returncode, done.stdout) == (2, "")


class HungUp(io.StringIO):
    def isatty(self):
        return True

    def write(self, text):
        raise OSError(5, "Input/output error")


@pytest.mark.parametrize(
    "stream", [None, HungUp(), io.TextIOWrapper(io.BytesIO(), "ascii")], ids=["closed", "hung up", "ASCII"]
)
def test_the_log_never_stops_the_work(monkeypatch, stream):
    monkeypatch.setattr(sys, "stdout", stream)
    monkeypatch.setattr(sys, "stderr", stream)
    with terminal.progress("step", 0, 2) as show:
        for step in (1, 2):
            show(step, "loss 1.0")
            terminal.say("日本 caf\udce9")
            terminal.warn("日本")
    if isinstance(stream, io.TextIOWrapper):
        assert stream.buffer.getvalue().count(rb"\u65e5\u672c caf\udce9") == 2


@pytest.mark.slow
@needs_dev_full
@pytest.mark.parametrize("redirection", [">/dev/full 2>&1", ">&- 2>&-"])
def test_a_run_trains_and_saves_with_no_log(tmp_path, text, redirection):
    assert in_shell(runs.arguments(tmp_path, text, "--stop-after 2"), redirection).returncode == 0
    assert (tmp_path / "checkpoints/2").is_dir() and runs.column(runs.metrics(tmp_path), "step") == [1, 2]


def test_one_of_a_thing_is_singular(capsys):
    assert main(["plan", "--model.layers", "1", "--steps", "1"]) == 0
    printed = capsys.readouterr().out
    assert " 1 microbatch of 32" in printed and "for 1 step\n" in printed
