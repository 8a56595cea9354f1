"""Dividing each host's GPUs among the processes that run on it.

A GPU's index means nothing to another process: under a scheduler's binding every task calls its own GPU 0. So the
processes compare UUIDs.
"""

import ctypes
import uuid
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from jaxhp.base.errors import InputError


@dataclass(frozen=True)
class View:
    """What one process sees, and asks for."""

    host: str
    gpus: list[str]  # the UUIDs of those that it may take
    wanted: int | None = None  # `distributed.local_devices`
    allocated: int = 0  # the GPUs that a scheduler gave the job on this host, visible or not


def visible_gpus() -> list[str]:
    """The UUIDs of the GPUs that CUDA shows this process, by index. It takes none of their memory."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    # Each call returns 0 for success. Only `_v2` tells apart the MIG instances of one card.
    if not hasattr(driver, "cuDeviceGetUuid_v2") or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found = []
    for index in range(count.value):
        device, identity = ctypes.c_int(), ctypes.create_string_buffer(16)
        if driver.cuDeviceGet(ctypes.byref(device), index) or driver.cuDeviceGetUuid_v2(identity, device):
            return []
        found.append(f"GPU-{uuid.UUID(bytes=identity.raw)}")
    return found


def divide(views: Sequence[View]) -> list[list[str]]:
    """The GPUs of each process. Those that see the same GPUs get equal shares, in order, and none is taken twice."""
    if not any(view.gpus for view in views):
        return [[] for _ in views]
    sharers = Counter(frozenset(view.gpus) for view in views)
    taken: set[str] = set()
    shares = []
    for rank, view in enumerate(views):
        process, seen, sharing = f"process {rank} on {view.host}", len(view.gpus), sharers[frozenset(view.gpus)]
        if not seen:
            raise InputError(
                f"{process} sees no GPU, though others do. Check its driver and CUDA_VISIBLE_DEVICES, "
                "or use --platform cpu."
            )
        if sharing > seen:
            raise InputError(
                f"{sharing} processes on {view.host} see the same {seen} GPU(s), and each needs its own. "
                "Start one process a GPU or one a node, or use --platform cpu."
            )
        if view.wanted and view.wanted > seen // sharing:
            raise InputError(
                f"distributed.local_devices is {view.wanted}, but {sharing} process(es) on {view.host} have "
                f"{seen} GPU(s) to take from. Leave it out."
            )
        count, free = view.wanted or seen // sharing, [gpu for gpu in view.gpus if gpu not in taken]
        if len(free) < count:
            raise InputError(
                f"{process} sees some of another process's GPUs, but not all. "
                "Set CUDA_VISIBLE_DEVICES so that they see the same GPUs, or none in common."
            )
        shares.append(free[:count])
        taken.update(free[:count])
    return shares


def idle(views: Sequence[View], shares: Sequence[list[str]]) -> dict[str, int]:
    """How many GPUs no process takes, for each host that has any such."""
    seen: dict[str, set[str]] = defaultdict(set)
    for view in views:
        seen[view.host].update(view.gpus)
    taken = {gpu for share in shares for gpu in share}
    counts = {
        view.host: max(len(seen[view.host]), view.allocated) - len(seen[view.host] & taken)
        for view in views
        if view.gpus
    }
    return {host: count for host, count in counts.items() if count}
