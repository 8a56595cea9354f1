"""The failures that reach users as a message rather than a traceback."""

import difflib
import errno
import importlib
import re
import unicodedata
from collections.abc import Iterable
from types import ModuleType

from jaxhp.base.urls import redacted

_ALIKE = 0.75  # difflib's ratio for two swapped letters in four
_STORAGE_FAULTS = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.ESHUTDOWN, errno.EHOSTDOWN)


class _Message(Exception):
    """Holds no secret of a URL that it quotes."""

    def __init__(self, message: str) -> None:
        super().__init__(redacted(message))


class InputError(_Message, ValueError):
    """A setting, an argument or a file is wrong, so the same call would fail again.

    The message names the cause and the fix. It is a `ValueError`. The command line prints it and exits with status 2.

    Example:
      >>> try:
      ...     jaxhp.LossScale.create("automatic")
      ... except jaxhp.InputError as error:
      ...     print(error)
      the loss scale's mode is 'automatic', but must be 'dynamic', 'static' or 'off'.
    """


class RunError(_Message, RuntimeError):
    """A run or a check failed on valid input: the loss diverged, a checkpoint is damaged, or the storage failed.

    The message names the cause. It is a `RuntimeError`. The command line prints it and exits with status 1.

    Example:
      >>> try:
      ...     model = jaxhp.load("runs/first/checkpoints/200")
      ... except jaxhp.RunError:  # it is damaged
      ...     model = jaxhp.load("runs/first/checkpoints/100")
    """


class Interrupted(KeyboardInterrupt):
    """Signals came during a run, which has been saved. If it failed too, that is the `__cause__`."""

    def __init__(self, *signals: int, finished: bool = False) -> None:
        super().__init__(*signals)
        self.signals, self.finished = signals, finished

    def __str__(self) -> str:
        return f"stopped by signal {self.signals[0]}"


def file_error(error: OSError, message: str) -> InputError | RunError:
    """A `RunError` if the storage failed, as a scheduler may try that again; otherwise the path is at fault."""
    return RunError(message) if error.errno in _STORAGE_FAULTS else InputError(message)


def nearest(word: str, choices: Iterable[str], count: int = 1) -> str:
    """The `count` choices that look most like `word`, joined for a message."""
    return ", ".join(difflib.get_close_matches(word, list(choices), n=count, cutoff=0))


def did_you_mean(name: str, choices: Iterable[str], otherwise: str) -> str:
    """A sentence that offers the choice of which `name` is a misspelling, or `otherwise` if none is that close.

    Of a dotted name, the last word must be close, and the section before it must be missing, known or close too.
    """

    def split(dotted: str) -> tuple[str, str]:
        section, _, word = dotted.lower().lstrip("-").rpartition(".")
        return section, word

    def likeness(one: str, other: str) -> float:
        return difflib.SequenceMatcher(None, one, other).ratio()

    def letters(text: str) -> str:
        return re.sub(r"[-_.]", "", text.lower())

    parts = {choice: split(choice) for choice in choices}
    section, word = split(name)
    any_section = not section or any(section == theirs for theirs, _ in parts.values())
    scores = {
        choice: (likeness(word, their_word), likeness(section, their_section))
        for choice, (their_section, their_word) in parts.items()
        if likeness(word, their_word) >= _ALIKE and (any_section or likeness(section, their_section) >= _ALIKE)
    }
    respelled = next((choice for choice in parts if letters(choice) == letters(name)), None)
    best = respelled or max(scores, key=scores.__getitem__, default=None)
    return f"Did you mean {best}?" if best else otherwise


def odd_space(text: str) -> str | None:
    """Names the first character that passes for a space or for nothing, as text that is pasted from a page may hold."""
    found = re.search(r"[\xa0\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]", text)
    return f"U+{ord(found[0]):04X} ({unicodedata.name(found[0]).lower()})" if found else None


def first_line(error: BaseException, limit: int = 300) -> str:
    """Returns the first line of a library's error, to quote in a message."""
    return redacted(str(error)).strip().split("\n")[0][:limit] or type(error).__name__


def require_extra(module: str, extra: str) -> ModuleType:
    """Imports a module that only one of jaxhp's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise InputError(f"this needs {package}: run `pip install {package}`, or install the {extra} extra.") from None
