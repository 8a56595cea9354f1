"""Attention by the kernel that was chosen.

Arrays are `[batch, position, head, channel]`, as the projections leave them. Keys and values may have fewer heads than
queries, each shared by a group.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhp.core.batches import MOST_DOCUMENTS
from jaxhp.layers.attention import blockwise, fused
from jaxhp.layers.attention.mask import Mask


def attend(
    kernel: str,
    q: Array,
    k: Array,
    v: Array,
    mask: Mask,
    seeds: Array | None,
    rate: float,
    deterministic: bool = False,
    sinks: Array | None = None,
) -> Array:
    """`deterministic` says that the program is compiled with XLA's deterministic operations. `sinks` are `[head]`."""
    mask = mask.within(q.shape[1])

    def in_blocks(q: Array, k: Array, v: Array, bands: int = blockwise.MOST_BANDS) -> Array:
        return blockwise.attend(*heads_first(q, k, v), mask, seeds, rate, bands, sinks).swapaxes(1, 2)

    if kernel == "blockwise" or q.dtype == jnp.float32:  # a layer that is kept in float32
        return in_blocks(q, k, v)
    if kernel == "splash":
        return fused.splash(q, k, v, mask)
    cudnn = partial(fused.cudnn, mask=mask, deterministic=deterministic)
    if mask.positions is None:
        return cudnn(q, k, v)
    # cuDNN takes memory for every document that a sequence might have. Packed conversations never have too many.
    has_room = (mask.positions == 0).sum(-1).max() <= MOST_DOCUMENTS
    seldom = jax.checkpoint(partial(in_blocks, bands=1))  # so it should be quick to compile, and need not be quick
    return lax.cond(has_room, cudnn, seldom, q, k, v)


def heads_first(q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
    """As `blockwise` takes them: `[batch, head, position, channel]`."""
    return q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2)
