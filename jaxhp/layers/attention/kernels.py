"""Choosing the attention kernel."""

import math
from typing import NamedTuple

import jax

from jaxhp.base.arithmetic import round_up
from jaxhp.base.config.chips import Chip
from jaxhp.base.config.layout import Layout, MeshShape
from jaxhp.base.errors import RunError
from jaxhp.base.runtime import cluster
from jaxhp.base.runtime.flags import is_deterministic
from jaxhp.base.terminal import byte_size
from jaxhp.core.batches import MOST_DOCUMENTS
from jaxhp.layers.attention import trial, workspace
from jaxhp.layers.attention.blockwise import STRIP


class Kernel(NamedTuple):
    name: str
    why: str = ""  # not a fused one


class AttentionShape(NamedTuple):
    """What an `Attention` asks of its kernel, which decides the choice of one and its memory."""

    heads: int
    kv_heads: int
    head_width: int
    context: int
    windows: tuple[int, ...]  # the most keys that a query attends to, in each layer of this shape
    dropout: float
    separate_documents: bool
    sinks: bool = False

    def key_heads(self, mesh: MeshShape) -> int:
        """Those that the kernels of all devices see, with the copies that the context axis needs."""
        return math.lcm(self.kv_heads, mesh.tensor * mesh.context)

    def kept_bytes(self, mesh: MeshShape, kernel: str, size: int, platform: str) -> float:
        """For one token's backward pass: its query, key, value and result, and what the blockwise form adds."""
        channels, keys = round_up(self.head_width, 128) if platform == "tpu" else self.head_width, self.key_heads(mesh)
        if kernel == "cudnn" and self.separate_documents:  # a statistic for every document
            keys = keys if workspace.PACKS_GROUPED_KEYS else self.heads
            return size * channels * 2 * (self.heads + keys) + 4 * MOST_DOCUMENTS * self.heads
        if kernel != "blockwise" or self.context > STRIP:
            return size * channels * 2 * (self.heads + keys)
        scores = (4 + size) * self.heads * self.context  # which a short sequence keeps
        return size * channels * 4 * self.heads + scores

    def workspace_bytes(self, layout: Layout, kernel: str, size: int) -> int:
        """What it needs for a moment, in one layer's backward pass."""
        if kernel == "cudnn":
            return cudnn_call(self, layout).workspace
        if kernel == "splash" or self.context <= STRIP:
            return 0
        heads = self.heads // (layout.mesh.tensor * layout.mesh.context)
        keys = min(max(self.windows) + STRIP, self.context)
        return (
            layout.micro_rows * heads * STRIP * keys * (4 + 2 * size)
        )  # a strip's scores, probabilities and their gradient


Kernels = dict[AttentionShape, Kernel]


def cudnn_call(shape: AttentionShape, layout: Layout) -> workspace.Call:
    """Each of those that a device makes for a microbatch."""
    keys, packed = shape.key_heads(layout.mesh), shape.separate_documents
    held, group = keys // (layout.mesh.tensor * layout.mesh.context), max(shape.heads // keys, 1)
    deterministic = is_deterministic(layout.exact)
    return workspace.Call(layout.micro_rows, shape.context, held, group, shape.head_width, packed, deterministic).part()


def workspace_of(kernels: Kernels, layout: Layout) -> int:
    """cuDNN's largest, which neither a trace nor a compiler without a GPU shows."""
    return max((cudnn_call(shape, layout).workspace for shape in kernels if kernels[shape].name == "cudnn"), default=0)


def expected_kernel(shape: AttentionShape, layout: Layout, compute: str, platform: str) -> Kernel:
    """By the kernels' stated limits alone."""
    if platform not in ("gpu", "tpu"):
        return Kernel("blockwise")
    if layout.attention == "blockwise":
        return Kernel("blockwise", "as parallel.attention says")
    if shape.dropout:
        why = "a fused kernel's dropout masks would depend on the layout; --model.attention-dropout 0 allows one"
        return Kernel("blockwise", why)
    if shape.sinks:
        return Kernel("blockwise", "only it has attention sinks")
    if compute == "float32" or (platform, compute) == ("tpu", "float16"):
        return Kernel("blockwise", f"the fused kernel does not take {compute}")
    if platform == "tpu":
        return (
            Kernel("blockwise", "splash needs a context that 128 divides") if shape.context % 128 else Kernel("splash")
        )
    if shape.head_width % 8 or shape.head_width > 256:
        return Kernel("blockwise", "cuDNN needs heads whose width is a multiple of 8, up to 256")
    call = cudnn_call(shape, layout)
    if call.deterministic and call.workspace > workspace.MOST_BYTES:
        return Kernel("blockwise", f"cuDNN's deterministic kernel would need {byte_size(call.workspace)} of workspace")
    return Kernel("cudnn")


def kernel_on(chip: Chip, shape: AttentionShape, layout: Layout, compute: str) -> Kernel:
    """What a run on such a chip is expected to use."""
    kernel = expected_kernel(shape, layout, compute, chip.platform)
    if kernel.name != "cudnn":
        return kernel
    if not chip.runs("bfloat16"):
        return Kernel("blockwise", "cuDNN's kernel needs an A100 or later")
    if chip.name.startswith("A100") and shape.separate_documents:
        return Kernel("blockwise", "cuDNN's kernel needs an H100 or later for separate documents")
    if shape.head_width > 128 and chip.name not in ("H100", "H200"):
        return Kernel("blockwise", "cuDNN's kernel trains heads wider than 128 only on an H100 or H200")
    return kernel


def choose_kernel(shape: AttentionShape, layout: Layout, compute: str, platform: str, device: jax.Device) -> Kernel:
    """The expected kernel, once cuDNN's has passed a trial on the `device`. All processes choose the same."""
    kernel = expected_kernel(shape, layout, compute, platform)
    if kernel.name != "cudnn":
        return kernel
    problem = next(filter(None, cluster.exchange(_problem(shape, layout, compute, device))), None)
    if problem and layout.attention == "cudnn":
        fix = "go on to within rounding with --no-exact" if layout.exact else "use --parallel.attention blockwise"
        raise RunError(
            f"the run has cuDNN's attention (parallel.attention), but that is unavailable here: {problem}. "
            f"Use the GPUs and libraries that it had, or {fix}."
        )
    return Kernel("blockwise", f"cuDNN's kernel is unavailable: {problem}") if problem else kernel


def _problem(shape: AttentionShape, layout: Layout, compute: str, device: jax.Device) -> str | None:
    if (shape.separate_documents or shape.head_width > 128) and jax.default_backend() != device.platform:
        return "JAX asks its default backend what the GPU can do. Put cuda first in JAX_PLATFORMS"
    sizes = shape.context, shape.heads // shape.kv_heads, shape.head_width
    masks = shape.windows, shape.separate_documents
    return trial.problem_with(trial.Trial(compute, *sizes, *masks, is_deterministic(layout.exact)), device)
