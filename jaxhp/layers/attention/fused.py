"""Calls to the fused attention kernels: splash on TPU, and cuDNN's on GPU.

Arrays are `[batch, position, head, channel]`. Keys and values may have fewer heads than queries.
"""

import math
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhp.base.private import deterministic_cudnn, packed_cudnn_attention
from jaxhp.core.batches import MOST_DOCUMENTS
from jaxhp.core.spmd.opaque import locally
from jaxhp.layers.attention.mask import Mask
from jaxhp.layers.attention.workspace import Call


def splash(q: Array, k: Array, v: Array, mask: Mask, interpret: bool = False) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    _, length, heads, channels = q.shape
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    sizes: Any = {f"block_{name}": math.gcd(length, 512) for name in names}
    shape = (length, length)
    band = library.LocalMask(shape, (mask.window - 1, 0), offset=0) if mask.window else library.CausalMask(shape)

    def kernel(q: Array, k: Array, v: Array, documents: Array | None) -> Any:
        options: Any = {"block_sizes": library.BlockSizes(**sizes), "interpret": interpret}
        attend = library.make_splash_mha_single_device(library.MultiHeadMask([band] * heads), **options)
        return jax.vmap(attend)(q, k, v, None if documents is None else library.SegmentIds(documents, documents))

    q = (q.astype(jnp.float32) * channels**-0.5).astype(q.dtype)
    return locally(kernel, *(x.swapaxes(1, 2) for x in (q, k, v)), given=(mask.document_starts(),)).swapaxes(1, 2)


def cudnn(q: Array, k: Array, v: Array, mask: Mask, deterministic: bool) -> Array:
    """In as many calls as its workspace needs. No sequence may have more than `MOST_DOCUMENTS`."""
    sequences, length, heads, channels = q.shape
    packed = mask.positions is not None
    whole = Call(sequences, length, k.shape[2], heads // k.shape[2], channels, packed, deterministic)
    whole, part = whole.with_repeated_keys(), whole.part()
    k, v = (jnp.repeat(x, whole.key_heads // x.shape[2], 2) for x in (k, v))
    kernel = partial(_packed if packed else _causal, mask.window)
    given: tuple[Array, ...] = () if mask.positions is None else segments(mask.positions)
    lowering = deterministic_cudnn if deterministic else nullcontext

    def call(inputs: tuple[Array, ...]) -> Array:
        return locally(kernel, *inputs[:3], given=inputs[3:], lowering=lowering)

    if part == whole:
        return call((q, k, v, *given))
    parts = whole.key_heads // part.key_heads  # of a sequence

    def by_call(x: Array) -> Array:
        by_part = x.reshape(sequences, length, parts, -1, channels).swapaxes(1, 2)
        return by_part.reshape(-1, part.sequences, *by_part.shape[2:])

    given = tuple(jnp.repeat(x, parts, 0).reshape(-1, part.sequences, x.shape[1]) for x in given)
    y = lax.map(call, (*map(by_call, (q, k, v)), *given))
    return y.reshape(sequences, parts, length, -1, channels).swapaxes(1, 2).reshape(q.shape)


def _causal(window: int | None, q: Array, k: Array, v: Array) -> Array:
    band = None if window is None else (window - 1, 0)
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=band, implementation="cudnn")


def _packed(window: int | None, q: Array, k: Array, v: Array, lengths: Array, offsets: Array) -> Array:
    return packed_cudnn_attention(q, k, v, lengths, offsets, window)


def segments(positions: Array) -> tuple[Array, Array]:
    """The length of each sequence's documents, `[batch, most]`, and their starts, `[batch, most + 1]`. -1 pads both."""
    length = positions.shape[1]
    starts = jax.vmap(lambda row: jnp.flatnonzero(row == 0, size=MOST_DOCUMENTS + 1, fill_value=length))(positions)
    lengths = jnp.diff(starts)
    return jnp.where(lengths > 0, lengths, -1), jnp.where(starts < length, starts, -1)
