"""A checkpoint's folder seen from outside: telling that it is jaxhp's, holding it for a reader, and removing it."""

import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from jaxhp.base.files.locks import lock
from jaxhp.base.files.remote import AnyPath, RemotePath
from jaxhp.run.store.manifest import MANIFEST

Guard = Callable[[], None]  # raises if this trainer may no longer write its run

UNFINISHED = "_UNFINISHED"  # in a bucket, marks one that is being written or removed
METADATA = "_CHECKPOINT_METADATA"  # Orbax's file
_ITEMS = {"manifest", "params", "mu", "nu", "momentum", "optimizer"}  # AdamW's two, Muon's, and a user's optimizer's
_INCIDENTAL = {METADATA, "commit_success.txt", ".DS_Store", "Thumbs.db"}  # Orbax's, and file browsers'
_IN_ITEM = re.compile(r"_.*|d|.*metadatas?|.*ocdbt.*")  # Orbax's names
_LEFTOVER = re.compile(r"\d+\.(pruned|orbax-checkpoint-tmp(-\d+)?)")


def is_step(name: str) -> bool:
    return bool(re.fullmatch(r"[1-9][0-9]*", name))


def is_whole(names: set[str]) -> bool:
    """Whether a bucket's folder that holds these is a checkpoint that was finished."""
    return bool(names & _ITEMS) and UNFINISHED not in names


def is_own(inner: Path) -> bool:
    """Whether jaxhp writes something of this path within a checkpoint."""
    item, *below = inner.parts
    if item not in _ITEMS:
        return item in _INCIDENTAL
    return not below or below[0] in _INCIDENTAL or bool(_IN_ITEM.fullmatch(below[0]))


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is named after a step, and is not plainly something else.

    One that is empty or out of reach counts, so that a run never starts afresh because it cannot see its work.
    """
    if not is_step(path.name):
        return False
    try:
        names = set(os.listdir(path))
    except NotADirectoryError:
        return False
    except OSError:
        return True
    return is_whole(names) or names <= _INCIDENTAL


def hold(checkpoint: AnyPath) -> BinaryIO | None:
    """Keeps a checkpoint on a disk from being pruned until the result is closed. A bucket has no locks.

    Raises FileNotFoundError if it is too late.
    """
    if isinstance(checkpoint, RemotePath):
        if not (checkpoint / MANIFEST).exists():
            raise FileNotFoundError(checkpoint)
        return None
    file = (checkpoint / MANIFEST).open("rb")
    lock(file, shared=True, wait=True)
    if not (checkpoint / MANIFEST).exists():
        file.close()
        raise FileNotFoundError(checkpoint)
    return file


def foreign_entry(checkpoint: Path) -> Path | None:
    """The path within the checkpoint of something that removing it would take along, though jaxhp did not write it."""
    links = (path for path in checkpoint.iterdir() if path.is_symlink() and path.name not in _INCIDENTAL)
    entries = [*checkpoint.iterdir(), *(path for item in _ITEMS for path in checkpoint.glob(f"{item}/*"))]
    strangers = [*links, *(path for path in entries if not is_own(path.relative_to(checkpoint)))]
    return strangers[0].relative_to(checkpoint) if strangers else None


def remove(checkpoint: Path) -> None:
    """Removes the checkpoint, unless a reader holds it."""
    doomed = checkpoint.with_name(f"{checkpoint.name}.pruned")
    with suppress(BlockingIOError):
        with (checkpoint / MANIFEST).open("r+b") as file:
            lock(file)
            checkpoint.rename(doomed)  # first, so that a kill cannot leave half of one under its own name
        shutil.rmtree(doomed)


def remove_leftovers(checkpoints: Path) -> None:
    """Removes what a kill left of a save or of a removal."""
    for path in checkpoints.iterdir():
        if _LEFTOVER.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)
