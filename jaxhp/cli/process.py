"""The settings of the whole process that the commands make. Library calls make none of them.

JAX is imported late, so that the refusal of a bad flag does not wait for it.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from platform import libc_ver

from jaxhp.base.config.chips import USABLE
from jaxhp.base.files.caches import cache_root
from jaxhp.base.runtime.owner import before_start
from jaxhp.run.store.orbax_noise import silence_abandoned_work

COMPILED_BYTES = 2**32

_READ_ONLY = ("eval", "sample", "export")  # the commands that hold no gradients, and may share a GPU
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_MAX, _ARENA_MAX = -1, -2, -4, -8  # from glibc's malloc.h
_HEAP_BYTES = 2**26  # of each heap of a thread's arena


@contextmanager
def owned_by(command: str) -> Iterator[None]:
    """Sets the process up for `command`, as soon as that asks for devices."""
    token = before_start.set(partial(set_up_process, preallocate=command not in _READ_ONLY))
    try:
        yield
    finally:
        before_start.reset(token)


def set_up_process(platform: str, host_devices: int, preallocate: bool = True) -> None:
    """Makes every setting that the user has not made. It must come before JAX's first use."""
    import jax

    from jaxhp.base.runtime import cluster, host

    expected = host.expected_platform(platform)
    if platform == "cpu":
        jax.config.update("jax_platforms", "cpu")  # a rehearsal takes no accelerator from a run
    if expected == "cpu":
        keep_freed_memory(max(host_devices, jax.config.values["jax_num_cpu_devices"]))
    host.request_devices(host_devices)
    _claim_gpu_memory(preallocate)
    if expected != "gpu" or cluster.size() == 1:  # see `host.compile_alike`
        _cache_compiled_programs()
    silence_abandoned_work()


def keep_freed_memory(devices: int) -> None:
    """Stops glibc from handing freed memory back to the system.

    On CPU each step allocates its working memory anew, and all of it would have to fault in again.
    """
    if libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_TRIM_THRESHOLD, -1)
    mallopt(_TOP_PAD, _HEAP_BYTES)  # or a heap is unmapped as soon as it is empty
    mallopt(_MMAP_MAX, 0)
    if devices == 1:  # only the main arena keeps large blocks, but several devices would queue for its lock
        mallopt(_ARENA_MAX, 1)


def _claim_gpu_memory(preallocate: bool) -> None:
    """Raises JAX's share of a GPU from 0.75 to what `plan` counts on. NCCL allocates from the rest."""
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # the deprecated name; JAX refuses to have both
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(USABLE))
    if not preallocate:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _cache_compiled_programs() -> None:
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = cache_root() / "compiled"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        limits = {"jax_persistent_cache_min_compile_time_secs": 0.1, "jax_compilation_cache_max_size": COMPILED_BYTES}
        for name, value in limits.items():
            if name.upper() not in os.environ:
                jax.config.update(name, value)
