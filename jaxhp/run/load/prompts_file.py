"""`sample --prompts`: a file of records in, and the same records out with their completions."""

import os
import time
from dataclasses import replace
from pathlib import Path

from jaxhp.base.errors import InputError
from jaxhp.base.files.paths import as_path, reading
from jaxhp.base.terminal import counted, progress, warn
from jaxhp.data.find.kinds import identify
from jaxhp.data.formats.records import Place, records
from jaxhp.run.load.generation import Options
from jaxhp.run.load.lines_file import LinesFile
from jaxhp.run.load.writer import Current, Writer


def complete_file(
    writer: Writer, weights: Current, prompts: str | os.PathLike, out: str | os.PathLike, options: Options
) -> Path:
    """Every prompt is checked before any weight is read. A job that was stopped goes on after its last line."""
    places, given = zip(*_records(os.fspath(prompts)), strict=True)
    found = writer.read(given, options, lambda number, problem: places[number].error(problem))
    if replaced := sum(record.get("completion") is not None for record in given):
        warn(f"in {counted(replaced, 'line')} of {out}, the model's completion takes the place of the record's own.")
    job = writer.model_name, replace(options, batch=None, mesh=None), given  # what decides the lines
    unanswered = 0
    with LinesFile(out, repr(job)) as file, progress("prompt", first := file.lines, len(found)) as show:
        start = time.perf_counter()

        def show_rate(ended: int, tokens: int) -> None:
            show(ended, f"{tokens / (time.perf_counter() - start):,.0f} tokens/s")

        for number, reply in enumerate(writer.replies(weights, found, options, show_rate, first), first):
            file.add(given[number] | {"completion": reply.text, "finish_reason": reply.reason})
            unanswered += not (reply.tokens or found[number].is_chat) and reply.reason == "stop"
    if unanswered and writer.has_chat_template:
        warn(f"the model added nothing to {counted(unanswered, 'prompt')}. If they are questions for it, add --chat.")
    return file.path


def _records(name: str) -> list[tuple[Place, dict]]:
    with reading(name):
        if (path := as_path(name)).is_dir() or not (source := identify(path)).has_fields:
            raise InputError(
                f'{name} is not JSON, CSV or Parquet. Write lines like {{"prompt": "Once"}} to a .jsonl file.'
            )
    if not (found := list(records(source, None, lambda _: None))):
        raise InputError(f"{name} has no records.")
    return found
