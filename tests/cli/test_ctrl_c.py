"""Ctrl-C ends a command with 130, wherever it lands."""

import gc
import importlib
import signal
import sys
import time
from contextlib import suppress

import pytest

from jaxhp.base.files.staging import staged
from jaxhp.cli import main, plot


def press():
    signal.raise_signal(signal.SIGINT)


def work(seconds):
    for _ in range(round(100 * seconds)):
        time.sleep(0.01)


@pytest.fixture
def status_of(monkeypatch):
    """Runs a function in place of a command's own, with Python's usual handler, which must be back afterwards."""

    def run(function):
        monkeypatch.setattr(plot, "run", lambda arguments: function())
        status = main(["plot", "run", "--out", "run.png"])
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return status

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield run
    signal.signal(signal.SIGINT, before)


def in_a_garbage_collection():
    gc.callbacks.append(lambda phase, _: phase == "start" and press())
    try:
        gc.collect(0)
    finally:
        gc.callbacks.pop()


def under_a_bare_except():
    with suppress(BaseException):
        press()


def turned_into_another_error():
    try:
        press()
    except KeyboardInterrupt:
        raise ImportError("initialization failed") from None


@pytest.mark.parametrize("mishap", [in_a_garbage_collection, under_a_bare_except, turned_into_another_error])
def test_an_interrupt_that_is_swallowed_still_ends_the_command(status_of, monkeypatch, mishap):
    noticed = []
    monkeypatch.setattr(sys, "unraisablehook", noticed.append)

    def command():
        mishap()
        work(5)
        noticed.append("it went on")

    assert (status_of(command), noticed) == (130, [])


def test_an_import_is_not_left_half_done(status_of, tmp_path, monkeypatch):
    (tmp_path / "interrupted.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\nwhole = True")
    monkeypatch.syspath_prepend(tmp_path)
    assert status_of(lambda: importlib.import_module("interrupted") and None) == 130
    assert sys.modules.pop("interrupted").whole


def test_cleaning_up_is_not_interrupted(status_of, tmp_path):
    cleaned = []

    def command():
        with staged(tmp_path / "out", "last") as draft:
            (draft / "first").touch()
            try:
                press()
            finally:
                work(0.1)
                cleaned.append(True)

    assert (status_of(command), cleaned, list(tmp_path.iterdir())) == (130, [True], [])
