"""Fits a recipe to the devices that are to run it, before anything compiles."""

import re
import resource
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import jax

from jaxhp.base.config.chips import Chip, find_chip
from jaxhp.base.config.layout import MeshShape
from jaxhp.base.errors import InputError
from jaxhp.base.runtime import cluster
from jaxhp.base.runtime.devices import device_memory
from jaxhp.base.terminal import byte_size, warn
from jaxhp.core.outline import Placed
from jaxhp.run.settings.merge import MergedSettings
from jaxhp.run.settings.recipe import Recipe, resolve
from jaxhp.run.settings.teacher import with_teacher
from jaxhp.run.setup.own import BUILT_IN, OwnParts

# Of the estimated bytes, the share that counts as certain. The estimate is within 15% of the GPU compiler, and rougher
# elsewhere. The masters and moments are exact, and count in full.
CERTAIN = 0.5

_MEMINFO, _CONTAINER_LIMIT = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")


def recipe_for(
    merged: MergedSettings,
    own: OwnParts,
    mesh: MeshShape,
    device: jax.Device | Chip,
    vocab: int | None,
    saved: Mapping[str, Collection[str]] | None = None,
) -> Recipe:
    """For a mesh of devices like this process's own `device`, or of chips that are only planned for."""

    def resolved(merged: MergedSettings) -> Recipe:
        recipe = resolve(merged.config, mesh, device.platform, vocab, merged.inherited, merged.own)
        recipe = replace(recipe, saved=saved or {})
        if own.token_loss and (example := own.example(recipe)):
            recipe = replace(recipe, layout=replace(recipe.layout, rows=example.examples["ids"][..., 0].size))
        return with_teacher(recipe, merged.teacher) if merged.teacher else recipe

    recipe = resolved(merged)
    capacity = device.usable_memory if isinstance(device, Chip) else device_memory(device)
    if capacity is None:
        return recipe
    # These load Flax, which a refusal of bad input should not wait for.
    from jaxhp.layers.attention.kernels import choose_kernel, expected_kernel, kernel_on
    from jaxhp.run.setup.fitting import fit_microbatch
    from jaxhp.run.setup.model import BuiltModel

    model, where = BuiltModel(recipe, own), (recipe.layout, recipe.compute)
    if isinstance(device, Chip):
        kernels = model.kernels(lambda shape: kernel_on(device, shape, *where))
    else:
        kernels = model.kernels(lambda shape: choose_kernel(shape, *where, recipe.platform, device))
    if not recipe.layout.exact:
        return fit_microbatch(recipe, own, model, kernels, capacity, merged.inherited)
    tried = [
        kernel for shape, kernel in kernels.items() if expected_kernel(shape, *where, device.platform).name == "cudnn"
    ]
    if isinstance(device, Chip) or not tried:
        return recipe
    # Another start's trial could end otherwise, so its outcome becomes a setting of the run.
    if why := next((kernel.why for kernel in tried if kernel.why), None):
        warn(f"{why}. The run keeps blockwise attention for as long as it is exact.")
    return resolved(merged.with_defaults({"parallel.attention": "blockwise" if why else "cudnn"}))


def check_hardware(recipe: Recipe, device: jax.Device, own: OwnParts = BUILT_IN) -> None:
    """Refuses a step that cannot fit on devices like `device`, and warns of a dtype that they are slow in."""
    require_memory(recipe, device, own)
    chip = find_chip(device.device_kind)
    slow = not chip.runs(recipe.compute) if chip else (device.platform, recipe.compute) == ("tpu", "float16")
    if slow and recipe.compute != "float32":
        other = "bfloat16" if recipe.compute == "float16" else "float16"
        warn(
            f"precision.compute is {recipe.compute}, for which a {device.device_kind} has no fast products. "
            f"A run keeps the dtype that it began with, unless you add --precision.compute {other}."
        )


def require_memory(recipe: Recipe, device: jax.Device, own: OwnParts = BUILT_IN) -> None:
    """Refuses a step that certainly needs more than `device` has or, on CPU, than the host has for all its devices."""
    on_cpu = device.platform == "cpu"
    capacity = host_memory() if on_cpu else (device.memory_stats() or {}).get("bytes_limit")
    if not capacity or not (costs := recipe.model.costs):
        return
    sharing = max(recipe.layout.mesh.devices // cluster.size(), 1) if on_cpu else 1
    needs = costs.memory(_placed(recipe, own, device))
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


def _placed(recipe: Recipe, own: OwnParts, device: jax.Device) -> Placed:
    """As `jaxhp plan` has it."""
    from jaxhp.layers.attention.kernels import Kernel, kernel_on
    from jaxhp.run.setup.fitting import placed_model
    from jaxhp.run.setup.model import BuiltModel

    chip, model = find_chip(device.device_kind), BuiltModel(recipe, own)
    # Trying a kernel would compile it, so an unknown accelerator is taken to have the leaner one.
    lean = Kernel({"cpu": "blockwise", "gpu": "cudnn", "tpu": "splash"}[device.platform])
    kernels = model.kernels(lambda shape: kernel_on(chip, shape, recipe.layout, recipe.compute) if chip else lean)
    return placed_model(recipe, model, kernels)
