"""Checks a recipe against the devices that are to run it, before anything compiles."""

import re
import resource
from pathlib import Path

import jax

from jaxhp.base.config.chips import find_chip
from jaxhp.base.errors import InputError
from jaxhp.base.runtime import cluster
from jaxhp.base.terminal import byte_size, warn
from jaxhp.run.settings.recipe import Recipe

# Of the estimated bytes, the share that counts as certain. The estimate is within 15% of the GPU compiler, and rougher
# elsewhere. The masters and moments are exact, and count in full.
CERTAIN = 0.5

_MEMINFO, _CONTAINER_LIMIT = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")


def check_hardware(recipe: Recipe, device: jax.Device) -> None:
    """Refuses a step that cannot fit on devices like `device`, and warns of a dtype that they are slow in."""
    if recipe.gpt:
        require_memory(recipe, device)
    chip = find_chip(device.device_kind)
    slow = not chip.runs(recipe.compute) if chip else (device.platform, recipe.compute) == ("tpu", "float16")
    if slow and recipe.compute != "float32":
        other = "bfloat16" if recipe.compute == "float16" else "float16"
        warn(
            f"precision.compute is {recipe.compute}, for which a {device.device_kind} has no fast products. "
            f"A run keeps the dtype that it began with, unless you add --precision.compute {other}."
        )


def require_memory(recipe: Recipe, device: jax.Device) -> None:
    """Refuses a step that certainly needs more than `device` has or, on CPU, than the host has for all its devices."""
    on_cpu = device.platform == "cpu"
    capacity = host_memory() if on_cpu else (device.memory_stats() or {}).get("bytes_limit")
    if not capacity:
        return
    sharing = max(recipe.layout.mesh.devices // cluster.size(), 1) if on_cpu else 1
    needs = _estimate(recipe, device)
    state = needs["masters"] + needs["moments"] + needs.get("frozen", 0)
    if sharing * (state + CERTAIN * (needs["total"] - state)) <= capacity:
        return
    parts = ", ".join(f"{kind} {byte_size(size)}" for kind, size in needs.items() if size and kind != "total")
    each = f"each of {sharing} host devices" if sharing > 1 else "a device"
    if recipe.layout.micro > 1 and sharing * (needs["total"] - needs["activations"]) < capacity:
        fix = "Lower --batch.micro"
    elif on_cpu:
        fix = "Use a smaller model or fewer replicas, or check this layout on a narrowed model with `jaxhp verify`"
    else:
        fix = "Find a layout that fits with `jaxhp plan --devices N`"
    raise InputError(
        f"the model cannot fit: a step needs about {byte_size(needs['total'])} on {each} ({parts}), but "
        f"{'the host' if on_cpu else f'a {device.device_kind}'} offers {byte_size(capacity)}. {fix}."
    )


def host_memory() -> int | None:
    """The most bytes that this process could ever hold, swap included. None except on Linux."""
    try:
        sizes = {name: 1024 * int(kib) for name, kib in re.findall(r"(\w+): +(\d+) kB", _MEMINFO.read_text())}
        container = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    except OSError:
        return None
    physical = min(sizes["MemTotal"], int(container)) if container.isdecimal() else sizes["MemTotal"]
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    return min([physical + sizes.get("SwapTotal", 0), *(limit for limit in limits if limit > 0)])


def _estimate(recipe: Recipe, device: jax.Device) -> dict[str, int]:
    """The figures that `jaxhp plan` gives."""
    # These load Flax, which a refusal of bad input should not wait for.
    from jaxhp.engine.layout.partition import Partition
    from jaxhp.layers.attention.kernels import kernel_on
    from jaxhp.layers.lora import declare
    from jaxhp.models.memory import DeviceSizes, estimate_memory

    arch, layout = recipe.architecture, recipe.layout
    if chip := find_chip(device.device_kind):
        kernel = kernel_on(chip, arch, layout, recipe.compute).name
    else:  # trying a kernel would compile it, so an unknown accelerator is taken to have the leaner one
        kernel = {"cpu": "blockwise", "gpu": "cudnn", "tpu": "splash"}[device.platform]
    held = DeviceSizes.of(Partition(declare(recipe), layout))
    return estimate_memory(arch, layout, held, recipe.compute, device.platform, kernel)
