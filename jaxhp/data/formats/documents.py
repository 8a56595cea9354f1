"""The documents in files of text and of records."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator

from jaxhp.base.errors import InputError
from jaxhp.base.terminal import counted, warn
from jaxhp.data.find.kinds import Input
from jaxhp.data.formats.fields import (
    FOR_PAIRS,
    FOR_PROMPTS,
    has_sides,
    is_conversation,
    quoted,
    require_characters,
    shown,
)
from jaxhp.data.formats.reading import Reading
from jaxhp.data.formats.records import parse_object, records
from jaxhp.data.formats.text_files import read_blocks

_TEXT_MARKS = ("train", "loss_weight")  # beside a text, `label` and `weight` often mean something else
_TABLE_HINT = " A table's first row must name its columns. To learn the whole file as text, name it .txt."


def documents(source: Input, reading: Reading, advance: Callable[[int], None]) -> Iterator[Iterable[str]]:
    """Yields each document of a file, as consecutive parts of its text.

    Args:
      source: a text file, which is one document, or a file of records, each of which is one.
      advance: is called with each number of bytes that are read from disk.
    """
    if source.has_fields:
        marks, masked = () if reading.as_released else _TEXT_MARKS, 0
        found = records(source, [reading.field, *marks], advance, decodes_json=not reading.as_released)
        for number, (place, record) in enumerate(found):
            if any(record.get(mark) == 0 for mark in marks):
                masked += 1
                continue
            with place.blamed():
                text = _text_of(record, reading, _TABLE_HINT if source.kind == "table" else "")
            if number == 0 and reading.field == "text" and is_conversation(record, "messages"):
                warn(
                    f"{source.path} has both text and conversations, and only text is read. "
                    "For the conversations, set the field to messages."
                )
            yield (text,)
        if masked:
            warn(f"{counted(masked, 'text')} in {source.path} left out, whose {' or '.join(marks)} is 0 or false.")
        return
    blocks = read_blocks(source, advance)
    first = next(blocks, "")
    if not reading.as_released and _is_record(first.partition("\n")[0], reading):
        raise InputError(f"{source.path} holds JSON Lines, which would be learned as text. Name it .jsonl.")
    if not reading.as_released and _is_table(first, reading):
        raise InputError(f"{source.path} holds a table, which would be learned as text. Name it .tsv.")
    yield itertools.chain([first], blocks)


def _is_table(beginning: str, reading: Reading) -> bool:
    """Excel gives the extension .txt to a table with tabs."""
    header, _, below = beginning.partition("\n")
    names = [name.strip('" \r') for name in header.lower().split("\t")]
    has_cells = len(names) > 1 or below.startswith(('"[{', "[{"))
    return has_cells and (reading.field.lower() in names or reading.is_conversation(dict.fromkeys(names)))


def _is_record(line: str, reading: Reading) -> bool:
    with contextlib.suppress(ValueError):
        record = parse_object(line) if line.startswith("{") else {}
        return reading.is_conversation(record) or bool(_text_of(record, reading))
    return False


def _text_of(record: dict, reading: Reading, hint: str = "") -> str:
    if reading.is_conversation(record):
        raise ValueError("this is a conversation, but the data began as text. Keep each kind in files of its own.")
    if (field := reading.field) not in record:
        if has_sides(record) or "prompt" in record:
            hint = f" {FOR_PAIRS if has_sides(record) else FOR_PROMPTS}"
        raise ValueError(
            f"there is no field {field!r} (it has {quoted(record)}). Name it with --field or --data.field. It may hold "
            f"text or messages; two fields must be named prompt and completion, or instruction and output.{hint}"
        )
    text = record[field]
    if not isinstance(text, str):
        raise ValueError(f"the field {field!r} is {shown(text)}, not a string. Mend or remove it.")
    require_characters(text)
    return text
