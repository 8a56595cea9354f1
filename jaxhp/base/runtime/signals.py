"""Turning signals into a request to save and stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from jaxhp.base.errors import Interrupted
from jaxhp.base.runtime import cluster


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the signals received so far. A second SIGINT ends the process at once.

    A failure in the block does not hide them from a program that would catch it and go on.
    """
    received: list[int] = []

    def note(number: int, _: FrameType | None) -> None:
        received.append(number)
        if number == signal.SIGINT:
            # The system's own action works even while Python waits for a device.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            with suppress(OSError):
                os.write(2, b"\nFinishing the step and saving. Press Ctrl-C again to stop at once.\n")

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` ignores it
        numbers.append(signal.SIGHUP)
    # Schedulers warn with these. A program that calls `train` may have its own use for them.
    numbers += [number for number in (signal.SIGUSR1, signal.SIGUSR2) if not callable(signal.getsignal(number))]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    except Exception as error:
        if received and cluster.size() == 1:  # of several, a failure ends every process
            raise Interrupted(*received) from error
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def passed_on() -> Iterator[None]:
    """Decorates a library call, and calls the program's own handlers for the signals that interrupted it."""
    try:
        yield
    except Interrupted as stop:
        for number in dict.fromkeys(stop.signals):
            if number != signal.SIGINT and callable(handler := signal.getsignal(number)):
                handler(number, None)
        raise
