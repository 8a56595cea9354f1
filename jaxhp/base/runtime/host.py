"""What a run needs from the process that it runs in, got without changing that process for good.

The settings that only make a run faster or quieter belong to the command: see `cli/process.py`.
"""

import contextlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from jaxhp.base.runtime.flags import user_flags, user_text
from jaxhp.base.terminal import warn

# Host devices take turns on few cores, so they reach a collective further apart than XLA's own limit allows.
# XLA takes these as flags only, not as compiler options.
_CPU_TIMEOUTS = {
    "xla_cpu_collective_call_warn_stuck_timeout_seconds": 600,
    "xla_cpu_collective_call_terminate_timeout_seconds": 7200,
}
_CLUSTER_SETTINGS = ("jax_enable_compilation_cache", "jax_traceback_in_locations_limit")
_GOOGLE = "0x1ae0"  # the PCI vendor of newer TPUs, which have no /dev/accel0


def expected_platform(platform: str) -> str:
    """The `platform` setting, with `auto` resolved by this machine's hardware. It does not start JAX."""
    if platform != "auto":
        return platform
    if Path("/dev/nvidiactl").exists():  # a container may have the device without the driver's tools
        return "gpu"
    vendors = (path.read_text().strip() for path in Path("/sys/class/vfio-dev").glob("*/device/vendor"))
    return "tpu" if Path("/dev/accel0").exists() or _GOOGLE in vendors else "cpu"


@cache
def multiplies_bfloat16() -> bool:
    """Whether this processor has instructions for bfloat16 products. On others XLA's kernel is slower than widening."""
    with contextlib.suppress(OSError):
        return "avx512_bf16" in Path("/proc/cpuinfo").read_text().split()
    return False


@contextmanager
def starting_flags(on_cpu: bool) -> Iterator[None]:
    """Sets `XLA_FLAGS` while JAX starts. XLA reads that once, so a later call has no effect.

    On CPU it adds the timeouts. The user's flags win.
    On every platform it drops blanks, which XLA would take for the name of a file, and end the process.
    """
    before = os.environ.get("XLA_FLAGS")
    timeouts = _CPU_TIMEOUTS if on_cpu else {}
    ours = [f"--{name}={value}" for name, value in timeouts.items() if name not in user_flags()]
    os.environ["XLA_FLAGS"] = " ".join([*ours, user_text()]).strip()
    try:
        yield
    finally:
        if before is None:
            os.environ.pop("XLA_FLAGS", None)
        else:
            os.environ["XLA_FLAGS"] = before


def request_devices(count: int) -> None:
    """Asks JAX to start with at least `count` host devices. That holds for the life of the process."""
    if count > max(jax.config.values["jax_num_cpu_devices"], 1):
        with contextlib.suppress(RuntimeError):  # JAX has started; the caller checks what it has
            jax.config.update("jax_num_cpu_devices", count)


def compile_alike(platform: str) -> None:
    """Makes the settings without which several processes can hang. `settings_restored` undoes them."""
    if platform == "cpu":
        # Programs hang in their collectives if their source locations differ, as a cached and a fresh one's can.
        # (Seen with JAX 0.12.1.)
        jax.config.update("jax_traceback_in_locations_limit", 0)
    # GPU processes share out the autotuning of a program, and wait a day for the share of one that had it in a cache.
    shares_autotuning = user_flags().get("xla_gpu_shard_autotuning", "true").lower() not in ("false", "0")
    if platform == "gpu" and shares_autotuning and jax.config.values["jax_enable_compilation_cache"]:
        if folder := jax.config.values["jax_compilation_cache_dir"]:
            warn(
                f"the compilation cache in {folder} is not used: a GPU process that hits it leaves the others waiting. "
                "To use it, add --xla_gpu_shard_autotuning=false to XLA_FLAGS."
            )
        jax.config.update("jax_enable_compilation_cache", False)
        reset_cache()  # JAX decides at its first compilation whether to use the cache


@contextmanager
def settings_restored() -> Iterator[None]:
    """Decorates a library call, and puts back what `compile_alike` and Orbax's logging change during it."""
    had_handlers = bool(logging.root.handlers)
    before = {name: jax.config.values[name] for name in _CLUSTER_SETTINGS}
    try:
        yield
    finally:
        if not had_handlers:  # Orbax logs through absl, whose `basicConfig` would make the caller's own do nothing
            logging.root.handlers.clear()
        for name, value in before.items():
            if jax.config.values[name] != value:
                jax.config.update(name, value)
                reset_cache()
