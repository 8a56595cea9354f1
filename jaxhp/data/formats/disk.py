"""An array in a file, read a range at a time and only while the file is as it was.

Reads use `pread` and not a mapping, in which a cut file is SIGBUS and a slow disk holds Python's interpreter lock.
"""

import functools
import os
import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxhp.base.errors import InputError, file_error
from jaxhp.base.files.locks import lock

Range = tuple[int, int]  # start and stop

_OPEN_SHARE = 0.25  # of the process's limit on open files, beyond which a file is opened anew for each read
_BLOCK = 2**20  # items


class _Stamp(NamedTuple):
    """What the system says of a file."""

    content: tuple[int, ...]  # inode, size and modification time
    attributes: tuple[int, ...]  # mode, owner, group and links
    changed: int  # moves with either of them, and with a write that puts the modification time back

    @classmethod
    def of(cls, descriptor: int) -> "_Stamp":
        status = os.fstat(descriptor)
        attributes = (status.st_mode, status.st_uid, status.st_gid, status.st_nlink)
        return cls((status.st_ino, status.st_size, status.st_mtime_ns), attributes, status.st_ctime_ns)


class DiskArray:
    """`count` items from byte `offset` of a file. Any number of threads may read it at once."""

    def __init__(self, path: Path, dtype: np.dtype, count: int, offset: int = 0) -> None:
        self.path, self.dtype, self._count, self._offset = path.absolute(), dtype, count, offset
        self._checksum: int | None = None
        self._checking = threading.Lock()
        self._descriptor: int | None = None
        with self._opened() as descriptor:
            self._stamp = _Stamp.of(descriptor)
            spare = os.dup(descriptor)
        # The system hands out the lowest free number, so it tells how many files are open.
        if spare < _OPEN_SHARE * os.sysconf("SC_OPEN_MAX"):
            self._descriptor = spare
            with suppress(OSError):
                lock(spare, shared=True)  # the data cache removes no file that is being read
            weakref.finalize(self, os.close, spare).atexit = False  # threads may still be reading then
        else:
            os.close(spare)

    def __len__(self) -> int:
        return self._count

    @property
    def kept_open(self) -> bool:
        """Whether it outlives the deletion of its file."""
        return self._descriptor is not None

    def read(self, ranges: Sequence[Range]) -> list[np.ndarray]:
        """Returns the items in each range. Raises InputError if the file has changed since it was opened."""
        with self._opened() as descriptor:
            while True:
                # A write moves the stamp before the data, so a stamp that still holds after reading vouches for it.
                stamp = self._stamp
                pieces = [self._pread(descriptor, start, stop) for start, stop in ranges]
                if _Stamp.of(descriptor) == stamp:
                    return [np.frombuffer(piece, self.dtype) for piece in pieces]
                self._renew_stamp(descriptor)

    def remember_content(self) -> None:
        """Reads it whole, so that a later `touch` can be told from a change."""
        self._checksum = _checksum(block.data for block in blocks(self))

    def _renew_stamp(self, descriptor: int) -> None:
        """Accepts the file's new stamp if its content is surely the same, and raises InputError otherwise."""
        with self._checking:
            old, new = self._stamp, _Stamp.of(descriptor)
            if new == old:  # another thread has done it
                return
            if self._checksum is None:
                same = new.content == old.content and new.attributes != old.attributes
            else:
                same = self._checksum == _checksum(self._pread(descriptor, *block) for block in _blocks(self))
            if not same:
                raise self._changed()
            self._stamp = new

    def _pread(self, descriptor: int, start: int, stop: int) -> bytes:
        data, size, offset = b"", (stop - start) * self.dtype.itemsize, self._offset + start * self.dtype.itemsize
        while len(data) < size:
            if not (more := os.pread(descriptor, size - len(data), offset + len(data))):
                raise self._changed()
            data += more
        return data

    def _changed(self) -> InputError:
        return InputError(f"{self.path} has changed since jaxhp opened it. Put the same tokens back, then run again.")

    @contextmanager
    def _opened(self) -> Iterator[int]:
        try:
            if self._descriptor is not None:
                yield self._descriptor
            else:
                with self.path.open("rb", buffering=0) as file:
                    yield file.fileno()
        except OSError as error:
            message = f"cannot read {self.path} ({error.strerror}). Check the file, then run again."
            raise file_error(error, message) from None


Array = np.ndarray | DiskArray


def read(array: Array, ranges: Sequence[Range]) -> list[np.ndarray]:
    """The items in each range of an array, in memory or on disk."""
    return array.read(ranges) if isinstance(array, DiskArray) else [array[start:stop] for start, stop in ranges]


def blocks(array: Array) -> Iterator[np.ndarray]:
    """Yields all its items, in bounded memory."""
    return (read(array, [block])[0] for block in _blocks(array))


def edges(array: Array, count: int) -> list[np.ndarray]:
    """Its first and its last `count` items."""
    return read(array, [(0, min(count, len(array))), (max(len(array) - count, 0), len(array))])


def _blocks(array: Array) -> list[Range]:
    return [(start, min(start + _BLOCK, len(array))) for start in range(0, len(array), _BLOCK)]


def _checksum(parts: Iterable[bytes | memoryview]) -> int:
    return functools.reduce(lambda checksum, part: zlib.crc32(part, checksum), parts, 0)
