"""`metrics.jsonl`: one line of JSON for each step. `completions.jsonl` has the same form, with several."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxhp.base.errors import InputError
from jaxhp.base.files.atomic import replacing

Line = dict[str, Any]  # one step's metrics by name, as JSON gives them


def read(path: Path) -> Iterator[Line]:
    """Yields each whole line. One that a crash cut short ends them."""
    return (line for line, _ in _lines_and_ends(path))


def append(path: Path, line: Line) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(json.dumps(line, allow_nan=False, ensure_ascii=False) + "\n")


def sync(path: Path) -> None:
    with path.open("a") as file:
        os.fsync(file.fileno())


def rewind(path: Path, step: int, aside: Path) -> int:
    """Moves the lines after `step` to the end of `aside`. Returns the last step that keeps a line."""
    last = 0
    kept = 0  # the bytes of the lines that stay
    whole = 0  # the bytes of all whole lines
    for line, end in _lines_and_ends(path):
        if line["step"] <= step and kept == whole:
            last, kept = line["step"], end
        whole = end
    path.touch()
    if path.stat().st_nlink > 1:  # a backup made with `cp -al` shares the file, and must not change with it
        with replacing(path) as draft:
            shutil.copy(path, draft)
    with path.open("r+b") as file:
        if whole > kept:
            file.truncate(whole)
            file.seek(kept)
            with aside.open("ab") as unsaved:
                shutil.copyfileobj(file, unsaved)
        file.truncate(kept)
    return last


def _lines_and_ends(path: Path) -> Iterator[tuple[Line, int]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, raw in enumerate(file, 1):
            if not raw.endswith(b"\n"):
                return
            try:
                line = json.loads(raw)
                line["step"] = int(line["step"])
            except (ValueError, KeyError, TypeError):
                raise InputError(f"{path}: line {number} is not a step's {path.stem}. Remove it.") from None
            yield line, file.tell()
