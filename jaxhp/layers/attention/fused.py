"""Calls to the fused attention kernels: splash on TPU, and cuDNN's on GPU.

Arrays are `[batch, position, head, channel]`. Keys and values may have fewer heads than queries.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhp.core.spmd.opaque import locally
from jaxhp.data.sampling.source import MOST_DOCUMENTS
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

    def call(inputs: tuple[Array, ...]) -> Array:
        return locally(kernel, *inputs[:3], given=inputs[3:], lowering=_marked if deterministic else nullcontext)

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
    from jax._src.cudnn import fused_attention_stablehlo as library  # the public function has no packed layout

    return library.dot_product_attention(
        q, k, v, q_seqlen=lengths, kv_seqlen=lengths, q_offsets=offsets, kv_offsets=offsets,
        scale=q.shape[-1] ** -0.5, mask_type=library.MaskType.PADDING_CAUSAL, sliding_window_length=window,
    )  # fmt: skip


def _marked() -> AbstractContextManager[object]:
    """Marks each backward call as deterministic while JAX lowers it.

    XLA does that itself, but only to the first of several equal calls. It files cuDNN's graph under the marked call,
    and then crashes when it finds none for the second layer. JAX has no argument for the mark.
    """
    from jax._src.cudnn import fused_attention_stablehlo as library

    unmarked = library.create_dot_product_attention_backend_config_base

    def configuration(*arguments: Any) -> dict[str, Any]:
        *_, is_backward = arguments
        found = unmarked(*arguments)
        found["cudnn_fmha_backend_config"]["force_deterministic"] = is_backward
        return found

    return mock.patch.object(library, unmarked.__name__, configuration)


def segments(positions: Array) -> tuple[Array, Array]:
    """The length of each sequence's documents, `[batch, most]`, and their starts, `[batch, most + 1]`. -1 pads both."""
    length = positions.shape[1]
    starts = jax.vmap(lambda row: jnp.flatnonzero(row == 0, size=MOST_DOCUMENTS + 1, fill_value=length))(positions)
    lengths = jnp.diff(starts)
    return jnp.where(lengths > 0, lengths, -1), jnp.where(starts < length, starts, -1)
