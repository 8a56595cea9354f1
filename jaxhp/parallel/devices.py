"""Finding devices and arranging them in a mesh."""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from jaxhp.config.chips import find_chip
from jaxhp.config.layout import AXES, MeshShape
from jaxhp.errors import InputError, first_line
from jaxhp.parallel import cluster, host
from jaxhp.terminal import warn

MAX_HOST_DEVICES = 1024  # each is a thread

_GOOGLE = "0x1ae0"  # the PCI vendor of newer TPUs, which have no /dev/accel0
_INSTALL = {"gpu": "pip install 'jax[cuda13]'", "tpu": "pip install 'jax[tpu]'"}


def find_devices(platform: str, shape: MeshShape, local: int | None = None) -> list[jax.Device]:
    """Starts JAX and returns the platform's devices: at least as many as `shape` needs.

    On CPU this process makes `local` host devices, or else its share of the mesh.
    """
    _prepare_host(platform, min(local or -(-shape.devices // cluster.size()), MAX_HOST_DEVICES))
    try:
        devices = jax.devices(None if platform == "auto" else platform)
    except RuntimeError as error:
        fix = f"Install its support with `{_INSTALL[platform]}`, or use" if platform in _INSTALL else "Try"
        cause = first_line(error)
        raise InputError(f"platform is {platform}, but JAX cannot start it ({cause}). {fix} --platform cpu.") from None
    found = devices[0].platform
    if (
        platform == "auto"
        and found == "cpu"
        and not jax.config.values["jax_platforms"]
        and (unused := _accelerator_present())
    ):
        warn(f"this machine has a {unused.upper()} that JAX cannot use. Install its support: {_INSTALL[unused]}")
    if cluster.size() > 1 and found == "cpu":
        # Programs hang in their collectives if their source locations differ, as a cached and a fresh one's can.
        # (Seen with JAX 0.12.1.)
        jax.config.update("jax_traceback_in_locations_limit", 0)
    if cluster.size() > 1 and len(devices) != (needed := shape.filled(len(devices)).devices):
        raise InputError(
            f"mesh {shape} has {needed} devices, but the {cluster.size()} processes have {len(devices)} and must use "
            "them all. Change the mesh or --distributed.local-devices."
        )
    if len(devices) < shape.devices:
        if found != "cpu":
            fix = "Use a smaller mesh, or rehearse this one with --platform cpu."
        elif shape.devices > MAX_HOST_DEVICES:
            fix = "That is the most that can be rehearsed. Shrink the data axis, which does not change the run."
        else:
            fix = f"Call jax.config.update('jax_num_cpu_devices', {shape.devices}) before JAX is first used."
        raise InputError(f"mesh {shape} needs {shape.devices} devices, but JAX has {len(devices)} ({found}). {fix}")
    return devices


def make_mesh(shape: MeshShape, devices: Sequence[jax.Device]) -> Mesh:
    """The axes run from slow links to fast: `tensor` joins neighbours."""
    sizes, used = tuple(shape.sizes.values()), list(devices[: shape.devices])
    if used[0].platform == "tpu":
        # Raised where the mesh does not tile the torus, as with idle chips; device order is then the best guess.
        with contextlib.suppress(AssertionError, NotImplementedError, ValueError):
            return Mesh(mesh_utils.create_device_mesh(sizes, used, allow_split_physical_axes=True), AXES)
    return Mesh(np.array(used).reshape(sizes), AXES)


def device_memory(device: jax.Device) -> float | None:
    """The bytes that a step may use on this `device`, and on every other process's. None on CPU."""
    if device.platform == "cpu":
        return None
    chip = find_chip(device.device_kind)
    # Where the chip is known, the figure that `plan` uses holds too, so that both choose the same microbatch.
    limits = [(device.memory_stats() or {}).get("bytes_limit"), chip.usable_memory if chip else None]
    return min((limit for theirs in cluster.exchange(limits) for limit in theirs if limit), default=None)


def _prepare_host(platform: str, count: int) -> None:
    if platform == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if platform == "cpu" or (platform == "auto" and not _accelerator_present()):
        host.keep_freed_memory(max(count, jax.config.values["jax_num_cpu_devices"]))
    host.add_xla_flags()
    host.make_host_devices(count)
    host.cache_compiled_programs()


def _accelerator_present() -> str | None:
    if shutil.which("nvidia-smi") and Path("/dev/nvidiactl").exists():
        return "gpu"
    vendors = (path.read_text().strip() for path in Path("/sys/class/vfio-dev").glob("*/device/vendor"))
    return "tpu" if Path("/dev/accel0").exists() or _GOOGLE in vendors else None
