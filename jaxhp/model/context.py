"""What a layer needs to know besides its input."""

from dataclasses import dataclass, field
from enum import IntEnum

import jax.numpy as jnp
from jax import Array, lax

from jaxhp.model import noise
from jaxhp.parallel.tensor import Stream


class Site(IntEnum):
    """The places that drop out. The numbers are hashed into the masks, so they never change."""

    EMBEDDING = 0
    ATTENTION = 1
    AFTER_ATTENTION = 2
    AFTER_MLP = 3


@dataclass
class Context:
    stream: Stream = field(default_factory=Stream)
    keys: Array | None = None  # uint32 [batch], of the seed, step, sample and layer; None turns dropout off
    attention: str = "blockwise"  # the kernel
    start: Array | int = 0  # the position of the first token
    cache: tuple[Array, Array] | None = None  # keys and values, [batch, position, head, channel]; attention updates it
    notes: dict[str, Array] = field(default_factory=dict)  # what layers report, such as an expert's balance
    watching: bool = False  # note the peak of every activation, not only of the block's output

    def dropout(self, x: Array, rate: float, site: Site) -> Array:
        """Dropout on the stream, `[batch, position, width]`."""
        if self.keys is None or not rate:
            return x
        positions = self.stream.positions(x.shape[1])
        return noise.dropout(x, rate, noise.fold(self.keys[:, None], int(site), positions[None]))

    def watch(self, name: str, x: Array) -> Array:
        if self.watching:
            self.notes[name] = jnp.maximum(self.notes.get(name, 0), peak(x))
        return x


def peak(x: Array) -> Array:
    """The largest magnitude, with NaN counted as infinity."""
    magnitude = jnp.abs(lax.stop_gradient(x)).astype(jnp.float32)
    return jnp.max(jnp.where(jnp.isnan(magnitude), jnp.inf, magnitude))
