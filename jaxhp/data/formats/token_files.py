"""Other trainers' token files, as flat arrays of ids. Each is checked against the length that it records."""

import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from jaxhp.base.errors import InputError, first_line
from jaxhp.base.files.remote import AnyPath, SomePath
from jaxhp.data.formats.disk import Array, DiskArray, blocks
from jaxhp.data.formats.expansion import refuse_bomb

INDEXES = {".bin": ".idx", "_ids.npy": "_idx.npz", ".ds": ".ds.index"}  # the ending of each, by its token file's
_LLMC = {20240520: (1, "<u2"), 20240801: (7, "<u4")}  # magic: version, dtype
_LLMC_HEADER = 1024
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, document bounds
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_LAZY_HEADER = struct.Struct("<8s6Q")  # magic, version, dtype, its size, sequences, dimensions, document bounds
_AGAIN = "Copy or make it again."


def on_disk(path: Path, dtype: np.dtype, count: int, offset: int = 0, last: bool = True) -> DiskArray:
    """Opens `count` items from byte `offset`. If `last`, the file must end with them."""
    size, end = path.stat().st_size, offset + count * dtype.itemsize
    if count < 0 or size < end or (last and size > end):
        raise InputError(
            f"{path} ends at offset {size:,}, but its {count:,} recorded {dtype.name} values end at {end:,}: "
            f"it is {'truncated' if size < end else 'damaged'}. {_AGAIN}"
        )
    return DiskArray(path, dtype, count, offset)


def ending_of(path: AnyPath, endings: Iterable[str]) -> str:
    """The first that its name has, in either case. Empty if it has none."""
    return next((ending for ending in endings if path.name.lower().endswith(ending)), "")


def beside(path: SomePath, ending: str, others: Iterable[str]) -> SomePath | None:
    """The first file whose name has one of `others`, in either case, in place of that ending."""
    prefix = path.name[: len(path.name) - len(ending)]
    choices = (path.parent / (prefix + spelling) for other in others for spelling in (other, other.upper()))
    return next((choice for choice in choices if choice.is_file()), None)


def index_of(path: SomePath) -> SomePath | None:
    return beside(path, ending, [INDEXES[ending]]) if (ending := ending_of(path, INDEXES)) else None


def read_bare(path: Path, dtype_name: str) -> DiskArray:
    """Opens a file of nothing but ids, as nanoGPT and Dolma write it."""
    size, dtype = path.stat().st_size, np.dtype(dtype_name).newbyteorder("<")
    if not size or size % dtype.itemsize:
        raise InputError(
            f"{path} has {size:,} bytes, which is no whole number of {dtype.name} tokens. "
            "It is truncated, or --data.dtype is wrong."
        )
    return on_disk(path, dtype, size // dtype.itemsize)


def read_datatrove(path: Path) -> DiskArray:
    """Its index holds where each document ends, so the last entry tells how wide a token is."""
    index = index_of(path)
    assert index
    size, listed = path.stat().st_size, index.stat().st_size
    count = int.from_bytes(_head(index, 8, max(listed - 8, 0)), "little")
    if listed % 8 or not count or size not in (2 * count, 4 * count):
        raise InputError(
            f"{path} ends at offset {size:,}, but {index}, which ends at offset {listed:,}, lists {count:,} tokens: "
            f"one is truncated. {_AGAIN}"
        )
    return on_disk(path, np.dtype(f"<u{size // count}"), count)


def has_numpy_header(path: AnyPath) -> bool:
    """True also where it is cut short or damaged, so that such a file is refused and not read as bare ids."""
    head, magic = _head(path, 64), np.lib.format.MAGIC_PREFIX
    return magic.startswith(head[: len(magic)]) or b"'descr'" in head


def is_parquet(path: AnyPath, size: int) -> bool:
    return size >= 12 and _head(path, 4) == b"PAR1" == _head(path, 4, size - 4)


def is_lfs_pointer(path: AnyPath, size: int) -> bool:
    return size < 1024 and _head(path, 64).startswith(b"version https://git-lfs.github.com/spec/")


def has_llmc_header(path: AnyPath) -> bool:
    return int.from_bytes(_head(path, 4), "little") in _LLMC


def read_llmc(path: Path) -> DiskArray:
    magic, version, count = struct.unpack_from("<iiI", _header(path, _LLMC_HEADER))
    known, dtype = _LLMC[magic]
    if version != known:
        raise InputError(f"{path}: llm.c's version at offset 4 is {version}, but only {known} is read. {_AGAIN}")
    return on_disk(path, np.dtype(dtype), count, _LLMC_HEADER)


def read_megatron(path: Path) -> DiskArray:
    index = index_of(path)
    assert index
    if _head(index, 8) == b"TNTIDX\0\0":
        return _read_lazy(path, index)
    magic, version, code, sequences, bounds = _MEGATRON_HEADER.unpack(_header(index, _MEGATRON_HEADER.size))
    if magic != b"MMIDIDX\0\0" or version != 1:
        raise InputError(f"{index} does not begin as version 1 of Megatron's mmap index does (offset 0). {_AGAIN}")
    if code not in _MEGATRON_DTYPES:
        raise InputError(f"{index}: the dtype code at offset 17 is {code}, which is no known integer type. {_AGAIN}")
    dtype, start = np.dtype(_MEGATRON_DTYPES[code]), _MEGATRON_HEADER.size
    lengths = on_disk(index, np.dtype("<i4"), sequences, start, last=False)
    offsets = on_disk(index, np.dtype("<i8"), sequences + bounds, start + 4 * sequences, last=False)
    count = _total(lengths)
    if sequences:
        ends = [(0, 1), (sequences - 1, sequences)]
        first_offset, last_offset = (int(items[0]) for items in offsets.read(ends))
        last_length = int(lengths.read(ends)[1][0])
        if first_offset or last_offset != (count - last_length) * dtype.itemsize:
            raise InputError(f"{index}: the sequences listed from offset {start} do not lie end to end. {_AGAIN}")
    return on_disk(path, dtype, count)


def _read_lazy(path: Path, index: Path) -> DiskArray:
    """The older index, which PaddleNLP calls `lazy`. Its second table has each sequence's offset, and the end."""
    _, version, code, _, sequences, dimensions, bounds = _LAZY_HEADER.unpack(_header(index, _LAZY_HEADER.size))
    if version != 1 or code not in _MEGATRON_DTYPES:
        raise InputError(f"{index} has version {version} and dtype code {code}, which are not read. {_AGAIN}")
    offsets = 2 * (sequences + 1)  # in the first two tables; the last two take at least the rest of this length
    tables = on_disk(index, np.dtype("<i4"), 2 * offsets + dimensions + 2 * bounds, _LAZY_HEADER.size, last=False)
    [count] = tables.read([(2 * offsets - 2, 2 * offsets)])[0].view("<i8")
    return on_disk(path, np.dtype(_MEGATRON_DTYPES[code]), int(count))


def read_numpy(path: Path) -> Array:
    """Opens either of PaddleNLP's two forms, or any flat `.npy` of integers."""
    if path.suffix.lower() == ".npz":
        tokens, index = _member(path, "ids"), path
    else:
        with _parsing(path), path.open("rb") as file:
            tokens = on_disk(path, *_array_header(path, file), file.tell())
        if not (found := index_of(path)):
            return tokens
        index = found
    count = _total(_member(index, "lens"))
    if count != len(tokens):
        raise InputError(f"{path} has {len(tokens):,} tokens, but the lens in {index} add up to {count:,}. {_AGAIN}")
    return tokens


def unpacked_size(path: Path) -> int:
    """The bytes of memory that `read_numpy` keeps for this file: those of its ids, if they are compressed."""
    if path.suffix.lower() != ".npz":
        return 0
    with _parsing(path), zipfile.ZipFile(path) as archive:
        entry = _entry(path, archive, "ids")
    return 0 if entry.compress_type == zipfile.ZIP_STORED else entry.file_size


def _total(lengths: Array) -> int:
    return sum(int(block.sum(dtype=np.int64)) for block in blocks(lengths))


def _entry(path: Path, archive: zipfile.ZipFile, name: str) -> zipfile.ZipInfo:
    if f"{name}.npy" not in archive.namelist():
        raise InputError(f"{path} has no array named {name}, so it is not PaddleNLP's. Save the ids as one .npy.")
    entry = archive.getinfo(f"{name}.npy")
    refuse_bomb(path, path.stat().st_size, entry.file_size, "save it uncompressed, with np.savez")
    return entry


def _member(path: Path, name: str) -> Array:
    """An array of an `.npz`, left on disk unless it is compressed."""
    with _parsing(path), zipfile.ZipFile(path) as archive:
        entry = _entry(path, archive, name)
        with archive.open(entry) as file:
            dtype, count = _array_header(path, file)
            if file.tell() + count * dtype.itemsize != entry.file_size:
                raise ValueError(f"{name} is not of its recorded length")
            if entry.compress_type != zipfile.ZIP_STORED:
                file.seek(0)
                return np.lib.format.read_array(file)  # in blocks, so with no second copy
            # A zip entry begins with 30 bytes, whose last four give the lengths of two fields that follow.
            fields = struct.unpack("<HH", _head(path, 4, entry.header_offset + 26))
            return on_disk(path, dtype, count, entry.header_offset + 30 + sum(fields) + file.tell(), last=False)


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
    except MemoryError:
        raise InputError(f"{path} does not fit in memory once unpacked. Save it uncompressed, with np.savez.") from None
    except (ValueError, EOFError, RuntimeError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error) as e:
        cause, size = first_line(e, 120), path.stat().st_size
        raise InputError(
            f"{path}, which ends at offset {size:,}, is truncated or not NumPy's ({cause}). {_AGAIN}"
        ) from None


def _head(path: AnyPath, size: int, offset: int = 0) -> bytes:
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        return file.read(size)


def _header(path: Path, size: int) -> bytes:
    if len(header := _head(path, size)) < size:
        raise InputError(f"{path} is truncated at offset {len(header)}, within its header of {size} bytes. {_AGAIN}")
    return header
