"""The text of a file, unpacked and decoded a block at a time."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO, cast

from jaxhp.base.errors import InputError
from jaxhp.base.files.paths import reading
from jaxhp.base.files.remote import AnyPath
from jaxhp.data.find.kinds import Input
from jaxhp.data.formats.expansion import RATIO, refuse_bomb

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

LONGEST_LINE = 2**26  # characters of JSON Lines; a line is parsed whole
_BLOCK = 2**16  # characters
_READ_AHEAD = 2**17  # bytes that a decompressor may have read and not yet unpacked
_GZIP_MAGIC = b"\x1f\x8b"
_BYTE_ORDER_MARKS = {  # UTF-32's come first, because one begins with UTF-16's
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
    codecs.BOM_UTF8: "UTF-8",
    b"": "UTF-8",
}
_unzstd = partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})  # as `zstd --long=31` needs
_UNPACKERS: dict[str, tuple[str, Callable[..., Any]]] = {  # by suffix: the format, and how to open it
    ".zst": ("zstd", _unzstd),
    ".zstd": ("zstd", _unzstd),
    ".bz2": ("bzip2", bz2.open),
    ".xz": ("xz", lzma.open),
}


def read_blocks(source: Input, advance: Callable[[int], None]) -> Iterator[str]:
    """Yields the file's text in blocks. A block of records ends with a whole line, unless that is too long."""
    with reading(source.path), source.path.open("rb") as disk, _open_text(source, disk) as text:
        packed = 0
        held: list[str] = []  # while it looks like a bomb, since tokenizing is far slower than unpacking
        while block := text.read(_BLOCK):
            if source.has_fields:
                block += text.readline(LONGEST_LINE + 1)
            if "\0" in block:
                raise _first_fault(source.path, text)
            advance(disk.tell() - packed)
            packed, unpacked = disk.tell(), _bytes_read(text)
            refuse_bomb(source.path, packed, unpacked, "unpack it with gunzip, or its like")
            held.append(block)
            if unpacked <= RATIO * (packed - _READ_AHEAD):
                yield from held
                held.clear()
        yield from held


@contextlib.contextmanager
def _open_text(source: Input, disk: io.BufferedReader) -> Iterator[io.TextIOWrapper]:
    """Unpacks and decodes `disk` as its name and first bytes say. A failure of either is an `InputError`."""
    packing, unpack = _UNPACKERS.get(os.path.splitext(source.path.name.lower())[1], ("", lambda file: file))
    if disk.peek(2).startswith(_GZIP_MAGIC):
        packing, unpack = "gzip", gzip.open
    binary = unpack(disk)
    try:
        head = binary.read(4)
        mark = next(mark for mark in _BYTE_ORDER_MARKS if head.startswith(mark))
        binary.seek(len(mark))
        newline = None if source.has_fields else ""  # a text's own line ends are part of its tokens
        text = io.TextIOWrapper(binary, _BYTE_ORDER_MARKS[mark], newline=newline)
        try:
            yield text
        except UnicodeDecodeError:
            raise _first_fault(source.path, text) from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if getattr(error, "errno", None):  # the storage failed; gzip and bz2 raise OSError with none
            raise
        raise InputError(
            f"{source.path}: the {packing} data is truncated or damaged by offset {disk.tell():,} ({error}). "
            "Copy it again."
        ) from None


def _first_fault(path: AnyPath, text: io.TextIOWrapper) -> InputError:
    """Reads the file again by lines, to say where its first NUL or undecodable byte is."""
    text.seek(0)
    line = 1
    try:
        while (part := text.readline(_BLOCK)) and "\0" not in part:
            line += part.count("\n")
    except UnicodeDecodeError as error:
        chunk = error.object  # the bytes that were read last
        if text.encoding == "UTF-8" and b"\0" in chunk:
            return _nul_error(path, line + chunk.count(b"\n", 0, chunk.index(0)))
        line += chunk[: error.start].decode(text.encoding).count("\n")
        offset = _bytes_read(text) - len(chunk) + error.start
        return InputError(
            f"{path}, line {line:,}: the byte at offset {offset:,} is not {text.encoding}. Save the file as UTF-8."
        )
    return _nul_error(path, line)


def _bytes_read(text: io.TextIOWrapper) -> int:
    """How far `text` has read in its file, counted after unpacking."""
    return cast(BinaryIO, text.buffer).tell()


def _nul_error(path: AnyPath, line: int) -> InputError:
    return InputError(
        f"{path}, line {line:,}: it has a NUL byte, so it is probably a token file, or UTF-16 with no byte-order mark. "
        "Give a token file the extension .bin, and save text as UTF-8."
    )
