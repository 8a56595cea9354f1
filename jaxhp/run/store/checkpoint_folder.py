"""A checkpoint's folder seen from outside: telling that it is whole, and that all in it is jaxhp's."""

import re
from collections.abc import Callable
from pathlib import Path

from jaxhp.base.files.paths import listed
from jaxhp.base.files.remote import AnyPath

Guard = Callable[[], None]  # raises if this trainer may no longer write its run

UNFINISHED = "_UNFINISHED"  # in a bucket, marks one that is being written or removed
METADATA, COMMITTED = "_CHECKPOINT_METADATA", "commit_success.txt"  # Orbax's files
# After the weights come AdamW's two, Muon's, and a user's optimizer's.
_ITEMS = {"manifest", "params", "average", "mu", "nu", "momentum", "optimizer"}
INCIDENTAL = {METADATA, COMMITTED, ".DS_Store", "Thumbs.db"}  # the last two are file browsers'
_IN_ITEM = re.compile(r"_.*|d|.*metadatas?|.*ocdbt.*")  # Orbax's names


def is_step(name: str) -> bool:
    return bool(re.fullmatch(r"[1-9][0-9]*", name))


def is_whole(names: set[str]) -> bool:
    """Whether a folder that holds these is a checkpoint that was finished."""
    return bool(names & _ITEMS) and UNFINISHED not in names


def foreign_entry(checkpoint: AnyPath) -> Path | None:
    """The path within the checkpoint of something that removing it would take along, though jaxhp did not write it."""
    if checkpoint.is_symlink():
        return None
    for item in listed(checkpoint).iterdir():
        if item.name in INCIDENTAL:
            continue
        if item.name not in _ITEMS or item.is_symlink():
            return Path(item.name)
        for inner in item.iterdir() if item.is_dir() else ():
            if inner.name not in INCIDENTAL and not _IN_ITEM.fullmatch(inner.name):
                return Path(item.name, inner.name)
    return None
