"""The records of CSV and TSV, as programs and spreadsheets write them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator

from jaxhp.base.terminal import counted
from jaxhp.data.find.kinds import Input
from jaxhp.data.formats.cells import typed
from jaxhp.data.formats.fields import CONVERSATION_FIELDS, quoted
from jaxhp.data.formats.places import Place, Records

LONGEST_ROW = 2**24  # characters; a quote that is never closed makes one row of the rest of the file
_SEPARATORS = ",;\t"
_BLANK = f'{_SEPARATORS} "'  # all that an empty row may hold, whatever its separator
_NO_SEPARATOR = "\0"  # for a table of one column, since no text has it
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)  # Excel's first line
_QUOTING = 'Put a cell that has a separator, a line break or a " between quotes, and double each " in it.'

Lines = Iterator[tuple[int, str]]  # each with its number, and without its end


def table_records(source: Input, lines: Lines, fields: Collection[str] | None, has_marks: bool) -> Records:
    """Yields a record for each row below the header. Columns of no use are null, unless `fields` is None."""
    used = {"text", *CONVERSATION_FIELDS, *(fields or ())}
    rows = _rows(source, lines)
    if not (first := next(rows, None)):
        return
    top, header = first
    with top.blamed():
        names = _names(header, used)
    columns = {name: number for number, name in enumerate(names) if name and (fields is None or name in used)}
    nulls = dict.fromkeys(filter(None, names))
    for place, cells in rows:
        if len(names) > 1 and [cells[0].lstrip("\ufeff"), *cells[1:]] == header:  # files joined with `cat`
            continue
        if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
            raise place.error(
                f"it has {counted(len(cells), 'cell')}, but the header in line {top.number:,} names "
                f"{counted(len(names), 'column')} ({quoted(names)}). {_QUOTING} Put nothing above the header."
            )
        with place.blamed():
            record = nulls | typed({name: cells[number] for name, number in columns.items()}, has_marks)
        yield place, record


def _names(header: list[str], used: Collection[str]) -> list[str]:
    """Up to the last column that has one. pandas gives its index none."""
    names = [name.strip() for name in header]
    names = [name.lower() if name not in used and name.lower() in used else name for name in names]
    while not names[-1]:
        names.pop()
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ValueError(f"the header has {quoted(twice)} more than once. Give each column a name of its own.")
    return names


def _rows(source: Input, lines: Lines) -> Iterator[tuple[Place, list[str]]]:
    """Those that are not empty, each with the line in which it begins."""
    number, first = next((line for line in lines if line[1].strip(_BLANK)), (1, ""))
    place, length = Place(source, "line", number), 0
    if declared := _DECLARATION.fullmatch(first):
        separator = declared[1]
    else:
        with place.blamed():
            separator = _separator(first)
        lines = itertools.chain([(number, first)], lines)

    def limited() -> Iterator[str]:
        nonlocal place, length
        for number, line in lines:
            place = place if length else Place(source, "line", number)
            if (length := length + len(line) + 1) > LONGEST_ROW:
                raise place.error(
                    f"the row is longer than the limit of {LONGEST_ROW:,} characters. "
                    "Close its quotes, or save so long a document as a text file."
                )
            yield f"{line}\n"

    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))  # the module has one for the whole process
    is_spaced = all(name.startswith(" ") for name in first.split(separator)[1:] or [""])  # as in `prompt, completion`
    try:
        for cells in csv.reader(limited(), delimiter=separator, skipinitialspace=is_spaced, strict=True):
            length = 0
            if separator == "\t" and _may_be_several(cells):
                raise place.error(
                    'a cell that begins with " runs on over lines that look like rows, so the file may not quote its '
                    f"cells. {_QUOTING} If it is one cell, save the table as CSV."
                )
            if any(cell.strip(_BLANK if separator == _NO_SEPARATOR else None) for cell in cells):
                yield place, cells
    except csv.Error as error:
        cause = "a quote is never closed" if "end of data" in str(error) else "a cell goes on after its closing quote"
        raise place.error(f"{cause}. {_QUOTING}") from None


def _may_be_several(cells: list[str]) -> bool:
    """Many programs write TSV with no quoting, in which a " is only a character."""
    lines = "\t".join(cells).split("\n")
    return min(len(lines), len(cells)) > 1 and all(
        line.count("\t") == len(cells) - 1 and line[0] != "\t" for line in lines
    )


def _separator(header: str) -> str:
    """The one that the header has outside its quotes. A tab goes before the others, as no name has one."""
    unquoted = "".join(header.split('"')[::2])
    found = ["\t"] if "\t" in unquoted else [separator for separator in _SEPARATORS if separator in unquoted]
    if len(found) > 1:
        raise ValueError(
            "the header has both commas and semicolons, so either may separate the columns. "
            "Say which in a line above it: sep=, or sep=;"
        )
    return found[0] if found else _NO_SEPARATOR
