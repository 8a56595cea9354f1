"""The attention kernel for each platform.

Arrays are `[batch, position, head, channel]`, as the projections leave them. Keys and values may have fewer heads than
queries, each shared by a group.
"""

import math
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhp.config.architecture import Architecture
from jaxhp.config.chips import Chip
from jaxhp.errors import first_line
from jaxhp.model import blockwise
from jaxhp.parallel import cluster
from jaxhp.parallel.flags import user_flags
from jaxhp.parallel.opaque import locally


class Kernel(NamedTuple):
    name: str
    why: str = ""  # not a fused one


def expected_kernel(shape: Architecture, compute: str, platform: str) -> Kernel:
    """By the kernels' stated limits alone."""
    if platform not in ("gpu", "tpu"):
        return Kernel("blockwise")
    if shape.attention_dropout:
        why = "a fused kernel's dropout masks would depend on the layout; --model.attention-dropout 0 allows one"
        return Kernel("blockwise", why)
    if compute == "float32" or (platform, compute) == ("tpu", "float16"):
        return Kernel("blockwise", f"the fused kernel does not take {compute}")
    if platform == "tpu":
        return (
            Kernel("blockwise", "splash needs a context that 128 divides") if shape.context % 128 else Kernel("splash")
        )
    if shape.head_width % 8 or shape.head_width > 256:
        return Kernel("blockwise", "cuDNN needs heads whose width is a multiple of 8, up to 256")
    if _deterministic():
        # XLA then stores a cuDNN graph for only the first of several equal backward calls, and a step with two layers
        # fails to find the second's. The trial makes one call, so it would pass.
        return Kernel("blockwise", "cuDNN fails under XLA's deterministic operations")
    return Kernel("cudnn")


def kernel_on(chip: Chip, shape: Architecture, compute: str) -> Kernel:
    """What a run on such a chip is expected to use."""
    if chip.platform == "gpu" and not chip.runs("bfloat16"):
        return Kernel("blockwise", "cuDNN's kernel needs an A100 or later")
    return expected_kernel(shape, compute, chip.platform)


def choose_kernel(shape: Architecture, compute: str, platform: str, device: jax.Device) -> Kernel:
    """The expected kernel, once cuDNN's has passed a trial on the `device`. All processes choose the same."""
    kernel = expected_kernel(shape, compute, platform)
    if platform != "gpu":
        return kernel
    group = shape.heads // shape.kv_heads
    if kernel.name == "cudnn" and (problem := _try_cudnn(device, compute, shape.context, group, shape.head_width)):
        kernel = Kernel("blockwise", f"cuDNN's kernel is unavailable: {problem}")
    choices = [Kernel(*theirs) for theirs in cluster.exchange(kernel)]
    return next((choice for choice in choices if choice.name == "blockwise"), kernel)


def attend(kernel: str, q: Array, k: Array, v: Array, keys: Array | None, rate: float) -> Array:
    if kernel == "blockwise" or q.dtype == jnp.float32:  # a layer that is kept in float32
        return blockwise.attend(*heads_first(q, k, v), keys, rate).swapaxes(1, 2)
    return splash(q, k, v) if kernel == "splash" else _cudnn(q, k, v)


def heads_first(q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
    """As `blockwise` takes them: `[batch, head, position, channel]`, with a key and a value for each query head."""
    group = q.shape[2] // k.shape[2]
    return q.swapaxes(1, 2), jnp.repeat(k.swapaxes(1, 2), group, 1), jnp.repeat(v.swapaxes(1, 2), group, 1)


def splash(q: Array, k: Array, v: Array, interpret: bool = False) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    _, length, heads, channels = q.shape
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    sizes: Any = {f"block_{name}": math.gcd(length, 512) for name in names}
    mask = library.MultiHeadMask([library.CausalMask((length, length))] * heads)

    def kernel(q: Array, k: Array, v: Array) -> Any:
        options: Any = {"block_sizes": library.BlockSizes(**sizes), "interpret": interpret}
        return jax.vmap(library.make_splash_mha_single_device(mask, **options))(q, k, v)

    q = (q.astype(jnp.float32) * channels**-0.5).astype(q.dtype)
    return locally(kernel, *(x.swapaxes(1, 2) for x in (q, k, v))).swapaxes(1, 2)


def _cudnn(q: Array, k: Array, v: Array) -> Array:
    return locally(partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn"), q, k, v)


def _deterministic() -> bool:
    names = ("xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops")
    return any(user_flags().get(name, "false").lower() not in ("false", "0") for name in names)


@cache
def _try_cudnn(device: jax.Device, compute: str, length: int, group: int, channels: int) -> str | None:
    """Support depends on the GPU, the shape and cuDNN's and JAX's versions, so it is tried, under `shard_map`."""
    mesh, spec = jax.sharding.Mesh(np.array([device]), ("batch",)), jax.P("batch")
    rng = np.random.default_rng(0)
    heads = (2 * group, 2, 2, 2 * group)  # of q, k, v and dy
    inputs = [rng.standard_normal((1, length, count, channels)).astype(jnp.dtype(compute)) for count in heads]

    def results(name: str) -> np.ndarray:
        def both_ways(q: Array, k: Array, v: Array, dy: Array) -> Array:
            y, pullback = jax.vjp(partial(attend, name, keys=None, rate=0), q, k, v)
            return jnp.concatenate([y, *pullback(dy)], 2)

        return np.array(jax.jit(jax.shard_map(both_ways, mesh=mesh, in_specs=spec, out_specs=spec))(*inputs), "f4")

    try:
        found = results("cudnn")
    except Exception as error:  # whatever the cause, the blockwise form serves
        return first_line(error, 120)
    expected = results("blockwise")
    return None if np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected) else "its results are wrong"
