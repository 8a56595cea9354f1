"""Other trainers' token files, as flat arrays of ids. Each is checked against the length that it records."""

import errno
import resource
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from jaxhp.errors import InputError, first_line

_LLMC = {20240520: (1, "<u2"), 20240801: (7, "<u4")}  # magic: version, dtype
_LLMC_HEADER = 1024
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, document bounds
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_AGAIN = "Copy or make it again."


def mapped(path: Path, dtype: np.dtype, count: int, offset: int = 0, last: bool = True) -> np.ndarray:
    """`count` items from byte `offset`, which end the file if `last`."""
    size, end = path.stat().st_size, offset + count * dtype.itemsize
    if count < 0 or size < end or (last and size > end):
        raise InputError(
            f"{path} ends at offset {size:,}, but its {count:,} recorded {dtype.name} values end at {end:,}: "
            f"it is {'truncated' if size < end else 'damaged'}. {_AGAIN}"
        )
    if not count:
        return np.empty(0, dtype)
    try:
        return np.memmap(path, dtype, "r", offset, (count,)).view(np.ndarray)
    except OSError as error:
        # Each mapping keeps a file open, and a data set may have more shards than the usual limit of 1,024.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if error.errno != errno.EMFILE or soft == hard:
            raise
        resource.setrlimit(resource.RLIMIT_NOFILE, (2 * soft if hard < 0 else min(2 * soft, hard), hard))
        return mapped(path, dtype, count, offset, last)


def index_of(path: Path, ending: str, index_ending: str) -> Path | None:
    if not path.name.lower().endswith(ending):
        return None
    choices = (path.with_name(path.name[: -len(ending)] + end) for end in (index_ending, index_ending.upper()))
    return next((choice for choice in choices if choice.is_file()), None)


def read_bare(path: Path, dtype_name: str) -> np.ndarray:
    """nanoGPT's: nothing but ids."""
    size, dtype = path.stat().st_size, np.dtype(dtype_name).newbyteorder("<")
    if not size or size % dtype.itemsize:
        raise InputError(
            f"{path} has {size:,} bytes, which is no whole number of {dtype.name} tokens. "
            "It is truncated, or --data.dtype is wrong."
        )
    return mapped(path, dtype, size // dtype.itemsize)


def has_llmc_header(path: Path) -> bool:
    return int.from_bytes(_head(path, 4), "little") in _LLMC


def read_llmc(path: Path) -> np.ndarray:
    magic, version, count = struct.unpack_from("<iiI", _header(path, _LLMC_HEADER))
    known, dtype = _LLMC[magic]
    if version != known:
        raise InputError(f"{path}: llm.c's version at offset 4 is {version}, but only {known} is read. {_AGAIN}")
    return mapped(path, np.dtype(dtype), count, _LLMC_HEADER)


def read_megatron(path: Path) -> np.ndarray:
    index = index_of(path, ".bin", ".idx")
    assert index
    magic, version, code, sequences, bounds = _MEGATRON_HEADER.unpack(_header(index, _MEGATRON_HEADER.size))
    if magic != b"MMIDIDX\0\0" or version != 1:
        raise InputError(f"{index} does not begin as version 1 of Megatron's mmap index does (offset 0). {_AGAIN}")
    if code not in _MEGATRON_DTYPES:
        raise InputError(f"{index}: the dtype code at offset 17 is {code}, which is no known integer type. {_AGAIN}")
    dtype, start = np.dtype(_MEGATRON_DTYPES[code]), _MEGATRON_HEADER.size
    lengths = mapped(index, np.dtype("<i4"), sequences, start, last=False)
    offsets = mapped(index, np.dtype("<i8"), sequences + bounds, start + lengths.nbytes, last=False)[:sequences]
    count = int(lengths.sum(dtype=np.int64))
    if sequences and (offsets[0] or offsets[-1] != (count - int(lengths[-1])) * dtype.itemsize):
        raise InputError(f"{index}: the sequences listed from offset {start} do not lie end to end. {_AGAIN}")
    return mapped(path, dtype, count)


def read_numpy(path: Path) -> np.ndarray:
    """PaddleNLP's two forms, and any flat `.npy` of integers."""
    if path.suffix.lower() == ".npz":
        tokens, index = _member(path, "ids"), path
    else:
        with _parsing(path), path.open("rb") as file:
            tokens = mapped(path, *_array_header(path, file), file.tell())
        if not (found := index_of(path, "_ids.npy", "_idx.npz")):
            return tokens
        index = found
    count = int(_member(index, "lens").sum(dtype=np.int64))
    if count != len(tokens):
        raise InputError(f"{path} has {len(tokens):,} tokens, but the lens in {index} add up to {count:,}. {_AGAIN}")
    return tokens


def _member(path: Path, name: str) -> np.ndarray:
    """An array of an `.npz`, which `np.load` would never memory-map."""
    with _parsing(path), zipfile.ZipFile(path) as archive:
        if f"{name}.npy" not in archive.namelist():
            raise InputError(f"{path} has no array named {name}, so it is not PaddleNLP's. Save the ids as one .npy.")
        entry = archive.getinfo(f"{name}.npy")
        with archive.open(entry) as file:
            dtype, count = _array_header(path, file)
            if file.tell() + count * dtype.itemsize != entry.file_size:
                raise ValueError(f"{name} is not of its recorded length")
            if entry.compress_type != zipfile.ZIP_STORED:
                return np.frombuffer(file.read(), dtype)
            # A zip entry begins with 30 bytes, whose last four give the lengths of two fields that follow.
            fields = struct.unpack("<HH", _head(path, 4, entry.header_offset + 26))
            return mapped(path, dtype, count, entry.header_offset + 30 + sum(fields) + file.tell(), last=False)


def _array_header(path: Path, file: IO[bytes]) -> tuple[np.dtype, int]:
    first = np.lib.format.read_magic(file) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise InputError(f"{path} holds a pickle, which could run code and is never loaded. Save it as integers.")
    if dtype.kind not in "iu" or len(shape) != 1:
        raise InputError(f"{path} holds {dtype} of shape {shape}. Save the ids as a flat array of integers.")
    return dtype, shape[0]


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, EOFError, RuntimeError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error) as e:
        cause, size = first_line(e, 120), path.stat().st_size
        raise InputError(
            f"{path}, which ends at offset {size:,}, is truncated or not NumPy's ({cause}). {_AGAIN}"
        ) from None


def _head(path: Path, size: int, offset: int = 0) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def _header(path: Path, size: int) -> bytes:
    if len(header := _head(path, size)) < size:
        raise InputError(f"{path} is truncated at offset {len(header)}, within its header of {size} bytes. {_AGAIN}")
    return header
