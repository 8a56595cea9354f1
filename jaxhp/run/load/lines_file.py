"""The JSON Lines that a long job writes as it goes, and that the same job can finish after a stop."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxhp.base.errors import InputError, RunError
from jaxhp.base.files.locks import lock
from jaxhp.base.files.paths import absolute
from jaxhp.base.terminal import counted, remark
from jaxhp.data.find.kinds import PARQUET, suffix_of


class LinesFile:
    """A context manager. Until it is left with no exception, `NAME.unfinished` holds a hash of the `job`.

    Attributes:
      lines: how many whole ones it has, with any from an earlier try.
    """

    def __init__(self, out: str | os.PathLike, job: str) -> None:
        if "://" in str(out):
            raise InputError(f"out is the URL {out}, but must be a file. Write to a disk, and copy that there.")
        self.path, self.lines = Path(absolute(out)), 0
        if suffix_of(self.path) in PARQUET or suffix_of(self.path) != self.path.suffix.lower():
            raise InputError(f"out is {out}, but what is written is plain JSON Lines. End the name in .jsonl.")
        self._mark = Path(f"{os.path.realpath(self.path)}.unfinished")
        self._job = hashlib.sha256(ascii(job).encode()).hexdigest().encode()

    def __enter__(self) -> "LinesFile":
        with self._writing():
            self._file = self.path.open("ab", buffering=0)
            try:
                self._go_on()
            except BaseException:
                self._file.close()
                raise
        return self

    def add(self, record: dict) -> None:
        # Parquet has types that JSON lacks. Half a surrogate pair, in a field that is only carried, is escaped.
        line = f"{json.dumps(record, ensure_ascii=False, default=str)}\n".encode(errors="backslashreplace")
        with self._writing():
            if not self.lines and self.path.is_file():  # and not a pipe
                self._mark.write_bytes(self._job)
            while line:
                line = line[self._file.write(line) :]
        self.lines += 1

    def __exit__(self, stopped_by: type[BaseException] | None, *_: object) -> None:
        with self._file:
            if not stopped_by:
                self._mark.unlink(missing_ok=True)
            elif issubclass(stopped_by, KeyboardInterrupt) and self._mark.exists():
                remark(f"{self.path} has {counted(self.lines, 'line')}. The same command goes on from there.")

    def _go_on(self) -> None:
        try:
            lock(self._file)
        except BlockingIOError:
            raise InputError(f"another process is writing {self.path}. Wait for it, or name a new file.") from None
        if not self.path.stat().st_size:
            return
        if not self._mark.exists():
            raise InputError(f"out is {self.path}, which exists. Name a new file, or remove that one.")
        if self._mark.read_bytes() != self._job:
            raise InputError(
                f"{self.path} was begun with another model, other prompts or other options. Give those to finish it, "
                "or name a new file."
            )
        whole, newline, _ = self.path.read_bytes().rpartition(b"\n")
        self.lines = (whole + newline).count(b"\n")
        self._file.truncate(len(whole + newline))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            problem = f"cannot write {self.path} ({error.strerror})"
            if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError | PermissionError):
                raise InputError(f"{problem}. Name a file in a folder that can be written.") from None
            raise RunError(f"{problem}. It holds {counted(self.lines, 'whole line')}.") from None
