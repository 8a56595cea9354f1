"""The attention kernel for each platform.

Arrays are `[batch, position, head, channel]`, as the projections leave them. Keys and values may have fewer heads than
queries, each shared by a group.
"""

from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh

from jaxhp.config.architecture import Architecture
from jaxhp.config.chips import Chip
from jaxhp.data.source import MOST_DOCUMENTS
from jaxhp.errors import first_line
from jaxhp.model import blockwise, fused
from jaxhp.model.mask import Mask
from jaxhp.runtime import cluster
from jaxhp.runtime.flags import user_flags
from jaxhp.spmd.opaque import can_call_kernels


class Kernel(NamedTuple):
    name: str
    why: str = ""  # not a fused one


def expected_kernel(arch: Architecture, compute: str, platform: str, exact: bool = False) -> Kernel:
    """By the kernels' stated limits alone."""
    if platform not in ("gpu", "tpu"):
        return Kernel("blockwise")
    if arch.attention_dropout:
        why = "a fused kernel's dropout masks would depend on the layout; --model.attention-dropout 0 allows one"
        return Kernel("blockwise", why)
    if compute == "float32" or (platform, compute) == ("tpu", "float16"):
        return Kernel("blockwise", f"the fused kernel does not take {compute}")
    if not can_call_kernels():
        return Kernel("blockwise", f"JAX {jax.__version__} lacks a switch that fused kernels need; JAX 0.12.1 has it")
    if platform == "tpu":
        return (
            Kernel("blockwise", "splash needs a context that 128 divides") if arch.context % 128 else Kernel("splash")
        )
    if arch.head_width % 8 or arch.head_width > 256:
        return Kernel("blockwise", "cuDNN needs heads whose width is a multiple of 8, up to 256")
    if exact or _deterministic():
        # XLA then stores a cuDNN graph for only the first of several equal backward calls, and a step with two layers
        # fails to find the second's. The trial makes one call, so it would pass.
        return Kernel("blockwise", "cuDNN fails under XLA's deterministic operations")
    return Kernel("cudnn")


def kernel_on(chip: Chip, arch: Architecture, compute: str, exact: bool = False) -> Kernel:
    """What a run on such a chip is expected to use."""
    if chip.platform == "gpu" and not chip.runs("bfloat16"):
        return Kernel("blockwise", "cuDNN's kernel needs an A100 or later")
    if chip.name.startswith("A100") and arch.separate_documents:
        return Kernel("blockwise", "cuDNN's kernel needs an H100 or later for separate documents")
    return expected_kernel(arch, compute, chip.platform, exact)


def choose_kernel(arch: Architecture, compute: str, platform: str, device: jax.Device, exact: bool = False) -> Kernel:
    """The expected kernel, once cuDNN's has passed a trial on the `device`. All processes choose the same."""
    kernel = expected_kernel(arch, compute, platform, exact)
    if platform != "gpu":
        return kernel
    shape = arch.context, arch.heads // arch.kv_heads, arch.head_width
    for window in sorted(set(arch.windows)):
        if kernel.name == "cudnn" and (problem := _try_cudnn(device, compute, *shape, window, arch.separate_documents)):
            kernel = Kernel("blockwise", f"cuDNN's kernel is unavailable: {problem}")
    choices = [Kernel(*theirs) for theirs in cluster.exchange(kernel)]
    return next((choice for choice in choices if choice.name == "blockwise"), kernel)


def attend(kernel: str, q: Array, k: Array, v: Array, mask: Mask, seeds: Array | None, rate: float) -> Array:
    if mask.window and mask.window >= q.shape[1]:
        mask = replace(mask, window=None)

    def in_blocks(q: Array, k: Array, v: Array) -> Array:
        return blockwise.attend(*heads_first(q, k, v), mask, seeds, rate).swapaxes(1, 2)

    if kernel == "blockwise" or q.dtype == jnp.float32:  # a layer that is kept in float32
        return in_blocks(q, k, v)
    if kernel == "splash":
        return fused.splash(q, k, v, mask)
    if mask.positions is None:
        return fused.cudnn(q, k, v, mask.window)
    # cuDNN takes memory for every document that a sequence might have. Packed conversations never have too many.
    has_room = (mask.positions == 0).sum(-1).max() <= MOST_DOCUMENTS
    return lax.cond(has_room, partial(fused.cudnn_packed, mask=mask), jax.checkpoint(in_blocks), q, k, v)


def heads_first(q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
    """As `blockwise` takes them: `[batch, head, position, channel]`."""
    return q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2)


def _deterministic() -> bool:
    names = ("xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops")
    return any(user_flags().get(name, "false").lower() not in ("false", "0") for name in names)


@cache
def _try_cudnn(
    device: jax.Device, compute: str, length: int, group: int, channels: int, window: int, separate_documents: bool
) -> str | None:
    """Support depends on the GPU, the shape, the mask and the versions of cuDNN and JAX, so it is tried."""
    mesh, spec = Mesh(np.array([device]), ("batch",), (AxisType.Auto,)), jax.P("batch")
    rng = np.random.default_rng(0)
    heads = (2 * group, 2, 2, 2 * group)  # of q, k, v and dy
    inputs = [rng.standard_normal((2, length, count, channels)).astype(jnp.dtype(compute)) for count in heads]
    positions = np.array([np.arange(length) % (length // parts + 1) for parts in (2, 5)], np.int32)

    def results(name: str) -> np.ndarray:
        def both_ways(positions: Array, q: Array, k: Array, v: Array, dy: Array) -> Array:
            mask = Mask(positions if separate_documents else None, window)
            y, pullback = jax.vjp(partial(attend, name, mask=mask, seeds=None, rate=0), q, k, v)
            return jnp.concatenate([y, *pullback(dy)], 2)

        on_device = jax.jit(jax.shard_map(both_ways, mesh=mesh, in_specs=spec, out_specs=spec))
        return np.array(on_device(positions, *inputs), "f4")

    try:
        found = results("cudnn")
    except Exception as error:  # whatever the cause, the blockwise form serves
        return first_line(error, 120)
    expected = results("blockwise")
    return None if np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected) else "its results are wrong"
