"""`sample --prompts`: a file of records in, and the same records out with their completions."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxhp.base.errors import InputError, RunError
from jaxhp.base.files.paths import absolute, as_path, reading
from jaxhp.base.terminal import counted, progress, warn
from jaxhp.data.find.kinds import PARQUET, identify, suffix_of
from jaxhp.data.formats.records import Place, records
from jaxhp.run.load.generation import Options
from jaxhp.run.load.writer import Current, Writer


def complete_file(
    writer: Writer, weights: Current, prompts: str | os.PathLike, out: str | os.PathLike, options: Options
) -> Path:
    """Every prompt is checked before any weight is read."""
    path = _new_file(out)
    places, given = zip(*_records(os.fspath(prompts)), strict=True)
    found = writer.read(given, options, lambda number, problem: places[number].error(problem))
    if replaced := sum(record.get("completion") is not None for record in given):
        warn(f"in {counted(replaced, 'line')} of {out}, the model's completion takes the place of the record's own.")
    with _writing(path, 0):
        file = path.open("ab", buffering=0)
    with file, progress("prompt", 0, len(found)) as show:
        start = time.perf_counter()

        def show_rate(ended: int, tokens: int) -> None:
            show(ended, f"{tokens / (time.perf_counter() - start):,.0f} tokens/s")

        for done, reply in enumerate(writer.replies(weights, found, options, show_rate)):
            record = given[done] | {"completion": reply.text, "finish_reason": reply.reason}
            # Parquet has types that JSON lacks. Half a surrogate pair, in a field that is only carried, is escaped.
            line = f"{json.dumps(record, ensure_ascii=False, default=str)}\n".encode(errors="backslashreplace")
            with _writing(path, done):
                while line:
                    line = line[file.write(line) :]
    return path


def _records(name: str) -> list[tuple[Place, dict]]:
    with reading(name):
        if (path := as_path(name)).is_dir() or not (source := identify(path)).has_fields:
            raise InputError(
                f'{name} is not JSON Lines or Parquet. Write lines like {{"prompt": "Once"}} to a .jsonl file.'
            )
    if not (found := list(records(source, None, lambda _: None))):
        raise InputError(f"{name} has no records.")
    return found


def _new_file(out: str | os.PathLike) -> Path:
    if "://" in str(out):
        raise InputError(f"out is the URL {out}, but must be a file. Write to a disk, and copy that there.")
    path = Path(absolute(out))
    if suffix_of(path) in PARQUET or suffix_of(path) != path.suffix.lower():
        raise InputError(f"out is {out}, but what is written is plain JSON Lines. End the name in .jsonl.")
    if os.path.isdir(path) or (os.path.exists(path) and os.path.getsize(path)):
        raise InputError(f"out is {out}, which exists. Name a new file, or remove that one.")
    return path


@contextmanager
def _writing(path: Path, done: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"cannot write {path} ({error.strerror})"
        if isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError):
            raise InputError(f"{problem}. Name a file in a folder that can be written.") from None
        raise RunError(f"{problem}. It holds {counted(done, 'whole line')}.") from None
