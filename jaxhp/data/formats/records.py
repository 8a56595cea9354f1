"""The records of a file: JSON Lines, a JSON array, Parquet, Arrow or a table."""

import io
import itertools
import json
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxhp.base.errors import InputError, first_line
from jaxhp.base.files.paths import reading
from jaxhp.data.find.kinds import Input
from jaxhp.data.formats.expansion import refuse_bomb
from jaxhp.data.formats.places import Place, Records
from jaxhp.data.formats.tables import table_records
from jaxhp.data.formats.text_files import LONGEST_LINE, read_blocks

if TYPE_CHECKING:
    import pyarrow as pa

LONGEST_ARRAY = 2**28  # characters of a JSON array, which is parsed whole
_ROWS, _BUFFER = 256, 2**20  # of Parquet that are decoded at a time, and the bytes that are read at a time
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"  # of Arrow


def records(
    source: Input,
    fields: Collection[str] | None,
    advance: Callable[[int], None],
    decodes_json: bool = True,
    has_marks: bool = True,
) -> Records:
    """Yields each record of a file.

    Args:
      fields: those that are of use, or None for all. Other columns may be left unread, and are then null.
      advance: is called with each number of bytes of the file that are done.
      decodes_json: whether Parquet's JSON type and maps give objects, and not their text and pairs.
      has_marks: whether a table's `label`, `weight` and the like are masks, and not text as any other column is.
    """
    if source.kind in _COLUMNAR:
        yield from _rows(source, fields, advance, decodes_json)
        return
    blocks = read_blocks(source, advance)
    if source.kind == "table":
        yield from table_records(source, _numbered_lines(blocks), fields, has_marks)
        return
    first = next(blocks, "")
    is_array = first.lstrip().startswith("[") and ".json." in f"{source.path.name.lower()}."
    yield from (_items if is_array else _lines)(source, itertools.chain([first], blocks))


def parse_object(line: str) -> dict:
    try:
        return _as_object(_parse(line), "Write one object a line, with no list around them.")
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise ValueError(f"broken JSON ({cause}). Each line must be one whole object.") from None


def _numbered_lines(blocks: Iterator[str]) -> Iterator[tuple[int, str]]:
    # Not `splitlines`, which also breaks at characters that a JSON string or a cell may hold.
    return enumerate((line for block in blocks for line in block.removesuffix("\n").split("\n")), 1)


def _lines(source: Input, blocks: Iterator[str]) -> Records:
    for number, line in _numbered_lines(blocks):
        place = Place(source, "line", number)
        if len(line) > LONGEST_LINE:
            raise place.error(
                f"it is longer than the limit of {LONGEST_LINE:,} characters. "
                "Write one object a line, or save so long a document as a text file."
            )
        if line := line.lstrip("\ufeff \t"):  # files joined with `cat` keep their byte-order marks
            with place.blamed():
                record = parse_object(line)
            yield place, record


def _items(source: Input, blocks: Iterator[str]) -> Records:
    text, length = [], 0
    for block in blocks:
        text.append(block)
        if (length := length + len(block)) > LONGEST_ARRAY:
            raise InputError(
                f"{source.path} is a JSON array of over {LONGEST_ARRAY:,} characters, which is the limit. "
                "Convert it to JSON Lines, as `jq -c '.[]'` does."
            )
    try:
        items = _parse("".join(text))
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise Place(source, "line", error.lineno).error(
            f"broken JSON ({cause}). Write one array of objects, or one object a line."
        ) from None
    except ValueError as error:
        raise InputError(f"{source.path}: {error}") from None
    assert isinstance(items, list)
    for number, item in enumerate(items, 1):
        with (place := Place(source, "item", number)).blamed():
            record = _as_object(item, 'Give each its field, as in {"text": ...} or {"prompt": ...}.')
        yield place, record


def _parse(text: str) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        raise
    except (RecursionError, ValueError):
        raise ValueError("the JSON is nested too deeply or has too long a number. Keep only the text.") from None


def _as_object(value: object, fix: str) -> dict:
    if not isinstance(value, dict):
        raise ValueError(f"this is not a JSON object. {fix}")
    return value


class _Batch(NamedTuple):
    rows: "pa.RecordBatch"  # with the columns that are of use
    names: list[str]  # of all columns
    reached: int  # bytes of the file that are done with it


def _parquet_batches(file: io.BufferedReader, size: int, fields: Collection[str] | None) -> Iterator[_Batch]:
    import pyarrow.parquet as pq

    table = pq.ParquetFile(file, buffer_size=_BUFFER, pre_buffer=False, page_checksum_verification=True)
    names, done = table.schema_arrow.names, 0
    columns = [name for name in names if fields is None or name in fields]
    for batch in table.iter_batches(_ROWS, columns=columns, use_threads=False):
        done += len(batch)
        yield _Batch(batch, names, size * done // table.metadata.num_rows)


def _arrow_batches(file: io.BufferedReader, size: int, fields: Collection[str] | None) -> Iterator[_Batch]:
    import pyarrow as pa

    for batch in pa.ipc.open_stream(file):
        names = batch.schema.names
        used = batch.select([number for number, name in enumerate(names) if fields is None or name in fields])
        used.validate(full=True)  # the format has no checksum, and a damaged offset would be followed
        for first in range(0, len(used), _ROWS):
            yield _Batch(used.slice(first, _ROWS), names, file.tell())
    file.seek(max(size - len(_END_OF_STREAM), 0))
    if file.read() != _END_OF_STREAM:  # pyarrow takes a file that is cut between two batches for a whole one
        raise pa.ArrowInvalid("it lacks the end of the stream")


_COLUMNAR = {"parquet": ("Parquet", _parquet_batches), "arrow": ("an Arrow stream", _arrow_batches)}


def _rows(source: Input, fields: Collection[str] | None, advance: Callable[[int], None], decodes_json: bool) -> Records:
    import pyarrow as pa

    form, batches = _COLUMNAR[source.kind]
    done = unpacked = position = 0
    with reading(source.path), source.path.open("rb") as file:
        try:
            for batch, names, reached in batches(file, source.size, fields):
                advance(reached - position)
                position = reached
                kind = pa.struct(batch.schema) if decodes_json else None
                for row in _as_python(batch, Place(source, "row", done + 1)):
                    done += 1
                    unpacked += _size(row)  # a batch's own count has a whole dictionary in it, each time
                    refuse_bomb(source.path, source.size, unpacked, "write it with no compression or dictionary")
                    with (place := Place(source, "row", done)).blamed():
                        record = dict.fromkeys(names) | _as_written(row, kind)
                    yield place, record
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if getattr(error, "errno", None):  # the storage failed
                raise
            raise InputError(
                f"{source.path} is not {form}, or is truncated or damaged after row {done:,} "
                f"({first_line(error, 160)}). Copy it again."
            ) from None


def _as_python(batch: "pa.RecordBatch", first: Place) -> list[dict]:
    try:
        return batch.to_pylist()
    except UnicodeDecodeError:
        raise
    except (ValueError, OverflowError):  # such as a timestamp in nanoseconds
        kinds = ", ".join(f"{column.name} is {column.type}" for column in batch.schema)[:200]
        raise first.error(f"a column holds neither text nor messages ({kinds}). Name another with --field.") from None


def _size(value: object) -> int:
    if isinstance(value, str | bytes):
        return len(value) + 4
    if isinstance(value, dict | list | tuple):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return 4


def _as_written(value: Any, kind: "pa.DataType | None") -> Any:
    """The value that went into a column of this type, which gives all its objects the same fields, null if lacking."""
    if isinstance(value, str):
        try:
            return _parse(value) if getattr(kind, "extension_name", None) == "arrow.json" else value
        except json.JSONDecodeError as error:
            raise ValueError(f"a value of the JSON type is broken ({error}). Write the file again.") from None
    if isinstance(value, dict):
        present = ((key, inner) for key, inner in value.items() if inner is not None)
        return {key: _as_written(inner, None if kind is None else kind.field(key).type) for key, inner in present}
    if not isinstance(value, list):
        return value
    if (items := getattr(kind, "item_type", None)) is not None:  # a map
        return {key: _as_written(inner, items) for key, inner in value}
    inside = getattr(kind, "value_type", None)
    return [_as_written(inner, inside) for inner in value]
