"""Messages and progress: a bar on a terminal, plain lines in a pipe.

What `say`, `warn` and `progress` write is a log, and is dropped if it cannot be written: a full disk or a reader that
has left must not stop a run from saving. What `answer` writes is a command's result, and its loss is an error.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TextIO, cast

from jaxhp.base.errors import RunError
from jaxhp.base.urls import redacted

_PLAIN_EVERY_SECONDS = 5
_muted = ContextVar("jaxhp.muted", default=False)


@contextmanager
def muted(on: bool) -> Iterator[None]:
    """Drops all output inside the block if `on`, so that only one of several processes prints."""
    token = _muted.set(on)
    try:
        yield
    finally:
        _muted.reset(token)


class Log:
    """Wraps a stream so that writing to it never fails. The stream is None if the process began with it closed."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self.encoding = getattr(stream, "encoding", None) or "utf-8"

    def write(self, text: str) -> None:
        if self._stream is not None:
            with suppress(OSError, ValueError):  # the latter if it is closed
                self._stream.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
                self._stream.flush()

    def flush(self) -> None:
        """Does nothing, as every write is flushed."""

    def isatty(self) -> bool:
        return self._stream is not None and not getattr(self._stream, "closed", False) and self._stream.isatty()


def say(text: str) -> None:
    if not _muted.get():
        Log(sys.stdout).write(f"{shown(text)}\n")


def remark(text: str) -> None:
    """Says something about a command's result, on standard error, so that it does not become part of it."""
    if not _muted.get():
        Log(sys.stderr).write(f"{shown(text)}\n")


def warn(text: str) -> None:
    remark(f"warning: {text}")


def complain(text: str) -> None:
    """Says why the process ends, even if it is muted."""
    Log(sys.stderr).write(f"error: {shown(text)}\n")


def answer(text: str, end: str = "\n") -> None:
    """Prints a command's result. Raises `RunError` if it is lost, unless its reader chose to leave, as `head` does."""
    if _muted.get():
        return
    if sys.stdout is None:
        raise RunError("standard output is closed, so the result is lost. Send it to a file or a pipe.")
    try:
        with suppress(BrokenPipeError):
            print(text, end=end, flush=True)
    except OSError as error:
        raise RunError(f"cannot write the result to standard output ({error.strerror}). Send it elsewhere.") from None
    except UnicodeEncodeError as error:
        raise RunError(
            f"the result holds characters that standard output's encoding ({error.encoding}) lacks. "
            "Set PYTHONIOENCODING=utf-8:surrogateescape."
        ) from None


def answers_in_colour() -> bool:
    return Log(sys.stdout).isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """A part of a command's result, with a blank line after it."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        answer("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    answer("")


def shown(message: str) -> str:
    """Fit for a terminal or a log, whatever names it quotes."""
    return "\n".join(map(printable, redacted(message).split("\n")))


def printable(text: str) -> str:
    """Spells out control characters, invisible ones and a file name's undecodable bytes, as in `\\x1b`."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Writes a count with its noun, as in `1 step` and `2,000 steps`."""
    if count == 1:
        return f"{count} {noun}"
    return f"{count:,} {plural or noun + 's'}"


def byte_size(count: float) -> str:
    """Writes a number of bytes in the largest unit that fits, as in `1.5 GiB`."""
    for unit in "B", "KiB", "MiB", "GiB":
        if abs(count) < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


@contextmanager
def progress(unit: str, done: int, total: int) -> Iterator[Callable[[int, str], None]]:
    """Yields `show(done, details)`. `say` and `warn` print above the bar."""
    log = Log(sys.stdout)
    if _muted.get() or not log.isatty():
        due = 0.0

        def show_line(done: int, details: str) -> None:
            nonlocal due
            if time.monotonic() >= due or done == total:
                due = time.monotonic() + _PLAIN_EVERY_SECONDS
                say(f"{unit} {done}/{total}  {details}")

        yield show_line
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    counter = TextColumn(unit + " {task.completed}/{task.total}")
    columns = (counter, BarColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=Console(file=cast(TextIO, log)), refresh_per_second=4) as bar:
        task = bar.add_task("", completed=done, total=total)
        yield lambda done, details: bar.update(task, completed=done, description=details)
