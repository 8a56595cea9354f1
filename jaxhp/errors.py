"""The failures that reach users as a message rather than a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any


class InputError(ValueError):
    """A setting or a file is wrong. The command line exits with status 2."""


class RunError(RuntimeError):
    """A run or a check failed. The command line exits with status 1."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, which has been saved. The command line exits with 128 plus its number."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


def nearest(word: str, choices: Iterable[str], count: int = 1) -> str:
    """The `count` choices that look most like `word`, joined for a message."""
    return ", ".join(difflib.get_close_matches(word, list(choices), n=count, cutoff=0))


def first_line(error: BaseException, limit: int = 300) -> str:
    """Of a library's error, to quote in a message."""
    return str(error).strip().split("\n")[0][:limit] or type(error).__name__


def require_extra(module: str, extra: str) -> Any:
    """Imports a module that only one of jaxhp's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise InputError(f"this needs {package}: run `pip install {package}`, or install the {extra} extra.") from None
