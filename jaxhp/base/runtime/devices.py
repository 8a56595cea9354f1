"""Finding devices and arranging them in a mesh."""

import math
from collections.abc import Sequence
from importlib import metadata

import jax
import jaxlib
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from jaxhp.base.config.chips import find_chip
from jaxhp.base.config.layout import AXES, MeshShape
from jaxhp.base.errors import InputError, first_line
from jaxhp.base.private import own_host_devices
from jaxhp.base.runtime import cluster, host
from jaxhp.base.runtime.owner import before_start
from jaxhp.base.terminal import warn

MAX_HOST_DEVICES = 1024  # each is a thread
AXIS_TYPES = (AxisType.Auto,) * len(AXES)

_CUDA_PACKAGES = ("nvidia-cublas", "nvidia-cudnn", "nvidia-cuda-nvcc")
_INSTALL = {
    "gpu": "`pip install 'jax[cuda13]'`, or 'jax[cuda12]' in its place for a V100 or a driver before 580",
    "tpu": "`pip install 'jax[tpu]'`",
}


def find_devices(platform: str, mesh_shape: MeshShape, local: int | None = None) -> list[jax.Device]:
    """Starts JAX and returns the platform's devices: at least as many as `mesh_shape` needs.

    On CPU this process makes `local` host devices, or else its share of the mesh.
    """
    wanted = local or math.ceil(mesh_shape.devices / cluster.size())
    devices = _start(platform, wanted if wanted <= MAX_HOST_DEVICES else 1)  # too many are refused below, unmade
    found = devices[0].platform
    unused = host.expected_platform(platform)
    if found == "cpu" and unused != "cpu" and not jax.config.values["jax_platforms"]:
        warn(f"this machine has a {unused.upper()} that JAX cannot use. Install its support with {_INSTALL[unused]}.")
    if cluster.size() > 1:
        host.compile_alike(found)
        if len(devices) != (needed := mesh_shape.filled(len(devices)).devices):
            raise InputError(
                f"mesh {mesh_shape} has {needed} devices, but the {cluster.size()} processes have {len(devices)} and "
                "must use them all. Change the mesh or --distributed.local-devices."
            )
    if found == "cpu" and len(devices) < mesh_shape.devices <= MAX_HOST_DEVICES:
        devices = own_host_devices(mesh_shape.devices)
    if len(devices) < mesh_shape.devices:
        if found != "cpu":
            fix = "Use a smaller mesh, or rehearse this one with --platform cpu."
        else:
            fix = f"At most {MAX_HOST_DEVICES} can be rehearsed. Shrink the data axis, which does not change the run."
        raise InputError(
            f"mesh {mesh_shape} needs {mesh_shape.devices} devices, but JAX has {len(devices)} ({found}). {fix}"
        )
    return devices


def make_mesh(mesh_shape: MeshShape, devices: Sequence[jax.Device]) -> Mesh:
    """Arranges the first of `devices` so that the axes run from slow links to fast: `tensor` joins neighbours."""
    used = list(devices[: mesh_shape.devices])
    grid = (
        _on_tpu(mesh_shape, used)
        if used[0].platform == "tpu"
        else np.array(used).reshape(tuple(mesh_shape.sizes.values()))
    )
    return Mesh(grid, AXES, AXIS_TYPES)


def device_name(device: jax.Device) -> str:
    """What the bits of an exact run depend on, besides its settings."""
    versions = {"JAX": jax.__version__}
    if jaxlib.__version__ != jax.__version__:
        versions["jaxlib"] = jaxlib.__version__
    if device.platform == "gpu":  # JAX allows many versions of these, and installing PyTorch can change them
        installed = {package.name or "": package for package in metadata.distributions()}
        versions |= {name: installed[name].version for name in sorted(installed) if name.startswith(_CUDA_PACKAGES)}
    return f"{device.device_kind} devices and {', '.join(f'{name} {version}' for name, version in versions.items())}"


def device_memory(device: jax.Device) -> float | None:
    """The bytes that a step may use on this `device`, and on every other process's. None on CPU."""
    if device.platform == "cpu":
        return None
    chip = find_chip(device.device_kind)
    # Where the chip is known, the figure that `plan` uses holds too, so that `train` never chooses a larger microbatch.
    limits = [(device.memory_stats() or {}).get("bytes_limit"), chip.usable_memory if chip else None]
    return min((limit for theirs in cluster.exchange(limits) for limit in theirs if limit), default=None)


def _start(platform: str, host_devices: int) -> list[jax.Device]:
    if set_up_process := before_start.get():
        set_up_process(platform, host_devices)
    elif cluster.size() > 1:
        host.request_devices(host_devices)  # only JAX's own client reaches the other processes
    on_cpu = host.expected_platform(platform) == "cpu" or jax.config.values["jax_platforms"] == "cpu"
    try:
        with host.starting_flags(on_cpu):
            return jax.devices(None if platform == "auto" else platform)
    except RuntimeError as error:
        if platform in _INSTALL:
            fix = f"Install its support with {_INSTALL[platform]}; or use --platform cpu."
        else:
            fix = "Add cpu to JAX_PLATFORMS." if platform == "cpu" else "Try --platform cpu."
        raise InputError(f"platform is {platform}, but JAX cannot start it ({first_line(error)}). {fix}") from None


def _on_tpu(mesh_shape: MeshShape, devices: list[jax.Device]) -> np.ndarray:
    """Fits the axes to each slice's torus. The outermost axes cross the slow network between slices."""
    sizes = tuple(mesh_shape.sizes.values())
    slices = len(set(map(_slice_of, devices)))
    across: list[int] = []
    for size in sizes:
        across.append(math.gcd(size, slices // math.prod(across)))
    within = [size // parts for size, parts in zip(sizes, across, strict=True)]
    if across[AXES.index("tensor")] > 1:
        warn(
            f"the tensor axis of mesh {mesh_shape} spans TPU slices, which is slow. "
            f"Give another axis the {slices} slices."
        )
    try:
        if slices == 1:
            return mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
        return mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)
    except (AssertionError, NotImplementedError, ValueError):
        warn(
            f"mesh {mesh_shape} does not tile the TPU's torus, so its order is a guess and may be slow. "
            "Use whole slices."
        )
        return np.array(sorted(devices, key=_slice_of)).reshape(sizes)


def _slice_of(device: jax.Device) -> int:
    return getattr(device, "slice_index", 0)  # a lone slice may have none
