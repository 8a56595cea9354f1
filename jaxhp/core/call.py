"""What a layer needs to know besides its input, and what it reports besides its output."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxhp.base.errors import InputError
from jaxhp.core.metrics import Max, Mean, Metric, require_metric_names
from jaxhp.core.spmd import noise
from jaxhp.core.spmd.tensor import Residual


@dataclass
class Call:
    """One call of a model's `embed`, of a block, or of `read_out`. Pass it on to jaxhp's layers.

    Attributes:
      training: False in validation, and outside a run.
      step: int32 `[example]`: the number of the run's step, from 1. Outside a run it is that of the weights.
      layer: in a block, its number. Blocks that are alike share their traced code, so it may be an int32 array.
      positions: int32 `[example or 1, position]`: the position of each of the stream's tokens in its document.
    """

    length: int = 0  # of a whole sequence, of which a device may hold a part
    training: bool = False
    step: Any = 0
    seeds: Array | None = None  # uint32 [example], of the seed, step, sample and layer
    documents: Array | None = None  # as `positions`, but of whole sequences. None unless documents are separate
    real: Array | None = None  # bool [example, position] of whole sequences: False for padding
    residual: Residual = field(default_factory=Residual)
    deterministic: bool = False  # the step is compiled with XLA's deterministic operations
    site: int = 0  # how many places that may drop out have been passed. It is hashed into their masks
    streams: int = 0  # likewise, how many layers that have random streams of their own
    layer: Any = 0

    # In generation:
    start: Array | int = 0  # [example, 1]: the position of the first token
    capacity: int = 0  # the most positions that a layer must remember. 0 in training
    state: dict[int, Any] = field(default_factory=dict)  # what the layers remember of the `real` tokens, by their site
    remembers_wide: bool = False  # `remember` holds and returns half precision as float32

    # What is reported:
    reports: dict[str, list[tuple[Array | Metric, float]]] | None = None  # with their loss weights. None but in a block
    peaks: dict[str, Array] = field(default_factory=dict)  # the largest activations
    watched: dict[int, str] = field(default_factory=dict)  # in an audit, the layers' names by their `id`

    @property
    def positions(self) -> Array:
        places = self.residual.positions(self.length // self.residual.parts)
        return self.start + places[None] if self.documents is None else self.documents[:, places]

    def dropout(self, x: Array, rate: float) -> Array:
        """Dropout on `[example, position, width]`, with masks that no layout changes. Each use has its own."""
        site = self.next_site()
        if self.seeds is None or not (rate and self.training):
            return x
        if x.ndim != 3 or x.shape[1] != self.length // self.residual.parts:
            raise InputError(f"call.dropout is given the shape {x.shape}, but takes [example, position, width].")
        return noise.dropout(x, rate, noise.fold(self.seeds[:, None], site, self.residual.positions(x.shape[1])[None]))

    def report(self, name: str, by_example: Array | Metric, loss_weight: float | Array = 0.0) -> None:
        """Logs a metric from a block, and adds `loss_weight` times it to what is minimized.

        Args:
          name: in the line of metrics, which holds the mean over the blocks that report it, or their largest `Max`.
          by_example: `[example]`: a mean over the positions that the block is given. Each example counts by its
            targets. Or a `Mean` or a `Max` of such arrays, which takes no loss weight.
          loss_weight: a number, or one for each example, as a function of `step` is.
        """
        require_metric_names([name])
        if self.reports is None:
            raise InputError(f"{name} is reported outside the model's blocks, but only a block can report.")
        by_example = Mean(*by_example) if type(by_example) is tuple else by_example
        if isinstance(by_example, Mean | Max) and (isinstance(loss_weight, Array) or loss_weight):
            raise InputError(f"{name} has a loss_weight, so it must be an array, and not a Mean or a Max.")
        self.reports.setdefault(name, []).append((by_example, loss_weight))  # type: ignore[arg-type]

    def remember(self, x: Array, axis: int = 1) -> Array:
        """In generation: `x` at all positions so far, `capacity` of them along `axis`. Later ones hold any numbers."""
        assert self.real is not None
        x = x.astype(jnp.float32) if self.remembers_wide and jnp.issubdtype(x.dtype, jnp.floating) else x
        site, shape = self.next_site(), (*x.shape[:axis], self.capacity, *x.shape[axis + 1 :])
        past = self.state[site] if site in self.state else jnp.zeros_like(x, shape=shape)
        places = jnp.expand_dims(jnp.where(self.real, self.positions, self.capacity), range(1, axis))
        # With a slice among the indices, XLA would transpose all that is remembered to write one position.
        outer = jnp.indices(x.shape[: axis + 1], sparse=True)[:-1]
        self.state[site] = past.at[*outer, places].set(x, mode="drop")
        return self.state[site]

    def on_whole_sequences(self, function: Callable[..., Array], *inputs: Array) -> Array:
        """`function(*inputs)`, all `[example, position, ...]`. Generation computes the earlier positions again."""
        if not self.capacity:
            return function(*inputs)
        assert self.real is not None
        # The last token stands in for those to come. On zeros a function might give NaN, which no mask removes.
        last = jnp.where(self.real, self.positions, 0).max(1, keepdims=True)
        rows, places = jnp.arange(len(last))[:, None], jnp.minimum(jnp.arange(self.capacity)[None], last)
        y = function(*(self.remember(x)[rows, places].astype(x.dtype) for x in inputs))
        return y.at[rows, self.positions].get(mode="clip")

    def next_site(self) -> int:
        self.site += 1
        return self.site - 1

    def watcher(self, layer: object) -> Callable[[Array], Array]:
        """Returns the identity, which in an audit notes the layer's largest activation."""

        def watch(x: Array) -> Array:
            if name := self.watched.get(id(layer)):
                self.peaks[name] = jnp.maximum(self.peaks.get(name, 0), peak(x))
            return x

        return watch


def peak(tree: Any) -> Array:
    """The largest magnitude, with NaN counted as infinity."""
    magnitudes = (jnp.abs(lax.stop_gradient(x)).astype(jnp.float32) for x in jax.tree.leaves(tree))
    return jnp.stack([jnp.where(jnp.isnan(x), jnp.inf, x).max() for x in magnitudes]).max()


def cast(stream: Any, dtype: DTypeLike) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(dtype), stream)
