"""What a layer needs to know besides its input."""

from dataclasses import dataclass, field
from enum import IntEnum

import jax.numpy as jnp
from jax import Array, lax

from jaxhp.core.spmd import noise
from jaxhp.core.spmd.tensor import Residual


class Site(IntEnum):
    """The places that drop out. The numbers are hashed into the masks, so they never change."""

    EMBEDDING = 0
    ATTENTION = 1
    AFTER_ATTENTION = 2
    AFTER_MLP = 3


@dataclass
class LayerCall:
    residual: Residual = field(default_factory=Residual)
    seeds: Array | None = None  # uint32 [batch], of the seed, step, sample and layer; None turns dropout off
    attention: str = "blockwise"  # the kernel
    deterministic: bool = False  # the step is compiled with XLA's deterministic operations
    start: Array | int = 0  # the position of the first token
    cache: tuple[Array, Array] | None = None  # keys and values, [batch, position, head, channel]; attention updates it
    metrics: dict[str, Array] = field(default_factory=dict)  # [batch]: what layers report, such as experts' balance
    peaks: dict[str, Array] = field(default_factory=dict)  # the largest activations, if they are recorded
    record_peaks: bool = False  # note the peak of every activation, not only of the block's output
    training: bool = False  # experts drop the tokens that exceed their capacity
    positions: Array | None = None  # int32 [batch, position] of whole sequences: in each token's document, if separate
    real: Array | None = None  # bool [batch, position] of whole sequences: False for padding

    def dropout(self, x: Array, rate: float, site: Site) -> Array:
        """Dropout on the stream, `[batch, position, width]`."""
        if self.seeds is None or not rate:
            return x
        positions = self.residual.positions(x.shape[1])
        return noise.dropout(x, rate, noise.fold(self.seeds[:, None], int(site), positions[None]))

    def watch(self, name: str, x: Array) -> Array:
        if self.record_peaks:
            self.peaks[name] = jnp.maximum(self.peaks.get(name, 0), peak(x))
        return x


def peak(x: Array) -> Array:
    """The largest magnitude, with NaN counted as infinity."""
    magnitude = jnp.abs(lax.stop_gradient(x)).astype(jnp.float32)
    return jnp.max(jnp.where(jnp.isnan(magnitude), jnp.inf, magnitude))
