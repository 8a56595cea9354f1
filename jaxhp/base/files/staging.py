"""Filling a new or empty folder wholly or not at all.

Each attempt writes a draft of its own inside a hidden `.NAME.partial` folder, and the first to finish wins. So no
result depends on the lock there, which may reach only one host or none. It turns a second writer away early, and shows
which drafts are dead.
"""

import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxhp.base.errors import InputError
from jaxhp.base.files.atomic import flush_to_disk
from jaxhp.base.files.locks import lock

_LOCK = ".lock"
_UNFINISHED = ".unfinished"
_WORK = "jaxhp-work-"
_DRAFT = re.compile(r"jaxhp-(?P<host>[0-9a-f]{8})-[0-9a-f]{32}")
_DEAD_AFTER_SECONDS = 24 * 3600


class OccupiedError(InputError):
    """The folder to fill holds something."""

    def __init__(self, out: Path) -> None:
        super().__init__(f"{out} exists and is not an empty folder. Choose another --out, or delete it.")


def refuse_occupied(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(path.name != _partial(out) for path in out.iterdir())):
        raise OccupiedError(out)


@contextmanager
def staged(out: Path, last: str) -> Iterator[Path]:
    """Yields a hidden folder whose files become `out`, ending with the file `last`.

    Raises:
      InputError: `out` holds something, before or after the work, or another process is known to be writing it.
      OSError: it cannot be written.
    """
    refuse_occupied(out)
    inside = out.is_dir()  # it may be a mount point or the working directory, which a rename cannot replace
    drafts = (out if inside else out.parent) / _partial(out)
    with _claimed(drafts, out) as locked:
        _remove_dead_drafts(drafts, locked)
        draft = drafts / f"jaxhp-{_host()}-{uuid.uuid4().hex}"
        try:
            draft.mkdir(parents=True)
            (draft / _UNFINISHED).touch()
            yield draft
            (draft / _UNFINISHED).unlink()  # fails if the draft was deleted meanwhile, and so lacks its first files
            _publish(draft, out, last, inside)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def kept_work(out: Path, job: str) -> Iterator[Path]:
    """Yields a hidden place for work towards `out`, which stays for this `job`'s next attempt if the block fails."""
    drafts = (out if out.is_dir() else out.parent) / _partial(out)
    yield drafts / f"{_WORK}{job}"
    for work in drafts.glob(f"{_WORK}*"):
        shutil.rmtree(work, ignore_errors=True)
    with suppress(OSError):
        drafts.rmdir()


def remove_other_work(work: Path) -> None:
    """Removes what attempts at other jobs have left beside `work`. Call it within `staged`."""
    for other in work.parent.glob(f"{_WORK}*"):
        if other != work:
            shutil.rmtree(other, ignore_errors=True)


def _publish(draft: Path, out: Path, last: str, inside: bool) -> None:
    files = sorted(draft.iterdir(), key=lambda path: (path.name == last, path.name))
    for path in files:
        flush_to_disk(path)
    refuse_occupied(out)
    try:
        if inside:
            for path in files:
                (out / path.name).touch(exist_ok=False)  # of writers that finish together, only one gets the name
                path.replace(out / path.name)
        else:
            draft.rename(out)
    except OSError:
        refuse_occupied(out)
        raise


@contextmanager
def _claimed(drafts: Path, out: Path) -> Iterator[bool]:
    """Makes and locks the folder of drafts, and removes it after the last one. Yields whether it has locks."""
    drafts.mkdir(parents=True, exist_ok=True)
    try:
        with (drafts / _LOCK).open("ab") as file:
            try:
                locked = lock(file)
                if locked and not os.path.samestat(os.fstat(file.fileno()), os.stat(file.name)):
                    raise BlockingIOError  # the last holder removed this file, and the next has made another
            except (BlockingIOError, FileNotFoundError):
                raise InputError(f"another process is writing {out}. Wait for it, or choose another --out.") from None
            try:
                yield locked
            finally:
                with suppress(OSError):
                    if not any(map(_DRAFT.fullmatch, os.listdir(drafts))):
                        os.unlink(file.name)
    finally:
        with suppress(OSError):
            drafts.rmdir()


def _remove_dead_drafts(drafts: Path, locked: bool) -> None:
    """Removes what kills left. The lock speaks only for this host; any other draft must have lain idle for a day."""
    for draft in drafts.iterdir():
        if name := _DRAFT.fullmatch(draft.name):
            with suppress(OSError):
                idle = time.time() - max(path.stat().st_mtime for path in (draft, *draft.iterdir()))
                if (locked and name["host"] == _host()) or idle > _DEAD_AFTER_SECONDS:
                    shutil.rmtree(draft)


def _partial(out: Path) -> str:
    return f".{out.name}.partial"


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"
