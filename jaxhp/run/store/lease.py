"""One trainer at a time in a bucket, which has no locks.

The holder keeps rewriting a numbered file. Another trainer watches that file, and takes over with the next number only
if it stays the same for several beats. No clocks are compared.
"""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from jaxhp.base.errors import RunError
from jaxhp.base.files.remote import RemotePath
from jaxhp.base.terminal import say

BEAT_SECONDS, SILENT_BEATS = 5.0, 3
_RELEASED = b"released"


class Lease:
    """The right to write the run that has this `folder`. Its methods raise OSError if the storage fails."""

    def __init__(self, folder: RemotePath) -> None:
        self._folder, self._number, self._holder = folder, 0, uuid.uuid4().hex

    @contextmanager
    def held(self) -> Iterator[None]:
        """Raises BlockingIOError if another trainer is alive."""
        self._acquire()
        done = threading.Event()
        beating = threading.Thread(target=self._beat, args=(done,), name="jaxhp-lease", daemon=True)
        beating.start()
        try:
            yield
        finally:
            done.set()
            beating.join(BEAT_SECONDS)  # in an outage the lease is left to run out

    def require_held(self) -> None:
        """A trainer that was silent for too long, as a suspended one is, may have been replaced."""
        if max(self._numbers(), default=0) != self._number:
            raise RunError(f"another trainer has taken over {self._folder.parent}, so this one stops.")

    def _acquire(self) -> None:
        earlier = self._numbers()
        if earlier and self._is_alive(self._file(max(earlier))):
            raise BlockingIOError
        self._number = max(earlier, default=0) + 1
        with suppress(FileExistsError):  # another's, or ours from a request whose answer was lost
            self._file(self._number).write_bytes(self._holder.encode(), only_new=True)
        if self._file(self._number).read_bytes() != self._holder.encode() or max(self._numbers()) != self._number:
            raise BlockingIOError
        for number in earlier:
            self._file(number).unlink()

    def _is_alive(self, file: RemotePath) -> bool:
        try:
            if (first := file.read_bytes()) == _RELEASED:
                return False
            say(f"waiting up to {SILENT_BEATS * BEAT_SECONDS:g} s to see whether the run's last trainer is alive")
            for _ in range(5 * SILENT_BEATS):
                time.sleep(BEAT_SECONDS / 5)
                if (now := file.read_bytes()) != first:
                    return now != _RELEASED
        except FileNotFoundError:  # a third has taken over
            return True
        return False

    def _beat(self, done: threading.Event) -> None:
        while not done.wait(BEAT_SECONDS):
            with suppress(OSError):
                self._file(self._number).write_bytes(f"{self._holder} {uuid.uuid4().hex}".encode())
        with suppress(OSError):
            self._file(self._number).write_bytes(_RELEASED)

    def _numbers(self) -> list[int]:
        return [int(file.name) for file in self._folder.files() if file.name.isdecimal()]

    def _file(self, number: int) -> RemotePath:
        return self._folder / str(number)
