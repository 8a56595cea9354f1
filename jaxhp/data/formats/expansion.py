"""Limits on what a compressed file may unpack to."""

import os

from jaxhp.base.errors import InputError
from jaxhp.base.files.remote import AnyPath

RATIO = 100  # text and tokens shrink 2 to 10 times, and one repeated byte about 1,000 times
_ALLOWANCE = 2**26  # bytes, whatever the ratio


def refuse_bomb(path: AnyPath, packed: int, unpacked: int, remedy: str) -> None:
    """Raises InputError if `packed` bytes of the file gave more than any real data would."""
    if unpacked > RATIO * packed + _ALLOWANCE:
        raise InputError(
            f"{path} unpacks to over {RATIO} times its size, and could fill the memory or the disk. "
            f"If it is real data, {remedy}."
        )


def refuse_past_memory(name: str, unpacked: int) -> None:
    if unpacked > _memory() // 2:
        raise InputError(
            f"{name} would unpack to {unpacked / 1e9:,.1f} GB, which is over half of this machine's memory. "
            "Save the ids uncompressed, with np.savez or np.save."
        )


def _memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
