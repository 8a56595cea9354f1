"""Choosing the attention kernel."""

import math
from typing import NamedTuple

import jax

from jaxhp.base.config.chips import Chip
from jaxhp.base.config.layout import Layout, MeshShape
from jaxhp.base.errors import RunError
from jaxhp.base.runtime import cluster
from jaxhp.base.runtime.flags import is_deterministic
from jaxhp.base.terminal import byte_size
from jaxhp.layers.attention import trial, workspace
from jaxhp.models.architecture import Architecture


class Kernel(NamedTuple):
    name: str
    why: str = ""  # not a fused one


def key_heads(arch: Architecture, mesh: MeshShape) -> int:
    """Those that the attention kernels of all devices see, with the copies that the context axis needs."""
    return math.lcm(arch.kv_heads, mesh.tensor * mesh.context)


def cudnn_call(arch: Architecture, layout: Layout) -> workspace.Call:
    """Each of those that a device makes for a microbatch."""
    keys, packed = key_heads(arch, layout.mesh), arch.separate_documents
    held, group = keys // (layout.mesh.tensor * layout.mesh.context), arch.heads // keys
    deterministic = is_deterministic(layout.exact)
    return workspace.Call(layout.micro, arch.context, held, group, arch.head_width, packed, deterministic).part()


def expected_kernel(arch: Architecture, layout: Layout, compute: str, platform: str) -> Kernel:
    """By the kernels' stated limits alone."""
    if platform not in ("gpu", "tpu"):
        return Kernel("blockwise")
    if layout.attention == "blockwise":
        return Kernel("blockwise", "as parallel.attention says")
    if arch.attention_dropout:
        why = "a fused kernel's dropout masks would depend on the layout; --model.attention-dropout 0 allows one"
        return Kernel("blockwise", why)
    if compute == "float32" or (platform, compute) == ("tpu", "float16"):
        return Kernel("blockwise", f"the fused kernel does not take {compute}")
    if platform == "tpu":
        return (
            Kernel("blockwise", "splash needs a context that 128 divides") if arch.context % 128 else Kernel("splash")
        )
    if arch.head_width % 8 or arch.head_width > 256:
        return Kernel("blockwise", "cuDNN needs heads whose width is a multiple of 8, up to 256")
    call = cudnn_call(arch, layout)
    if call.deterministic and call.workspace > workspace.MOST_BYTES:
        return Kernel("blockwise", f"cuDNN's deterministic kernel would need {byte_size(call.workspace)} of workspace")
    return Kernel("cudnn")


def kernel_on(chip: Chip, arch: Architecture, layout: Layout, compute: str) -> Kernel:
    """What a run on such a chip is expected to use."""
    kernel = expected_kernel(arch, layout, compute, chip.platform)
    if kernel.name != "cudnn":
        return kernel
    if not chip.runs("bfloat16"):
        return Kernel("blockwise", "cuDNN's kernel needs an A100 or later")
    if chip.name.startswith("A100") and arch.separate_documents:
        return Kernel("blockwise", "cuDNN's kernel needs an H100 or later for separate documents")
    if arch.head_width > 128 and chip.name not in ("H100", "H200"):
        return Kernel("blockwise", "cuDNN's kernel trains heads wider than 128 only on an H100 or H200")
    return kernel


def choose_kernel(arch: Architecture, layout: Layout, compute: str, platform: str, device: jax.Device) -> Kernel:
    """The expected kernel, once cuDNN's has passed a trial on the `device`. All processes choose the same."""
    kernel = expected_kernel(arch, layout, compute, platform)
    if kernel.name != "cudnn":
        return kernel
    problem = next(filter(None, cluster.exchange(_problem(arch, layout, compute, device))), None)
    if problem and layout.attention == "cudnn":
        fix = "go on to within rounding with --no-exact" if layout.exact else "use --parallel.attention blockwise"
        raise RunError(
            f"the run has cuDNN's attention (parallel.attention), but that is unavailable here: {problem}. "
            f"Use the GPUs and libraries that it had, or {fix}."
        )
    return Kernel("blockwise", f"cuDNN's kernel is unavailable: {problem}") if problem else kernel


def _problem(arch: Architecture, layout: Layout, compute: str, device: jax.Device) -> str | None:
    if (arch.separate_documents or arch.head_width > 128) and jax.default_backend() != device.platform:
        return "JAX asks its default backend what the GPU can do. Put cuda first in JAX_PLATFORMS"
    shape = arch.context, arch.heads // arch.kv_heads, arch.head_width
    masks = tuple(sorted(set(arch.windows))), arch.separate_documents
    return trial.problem_with(trial.Trial(compute, *shape, *masks, is_deterministic(layout.exact)), device)
