"""Tokens that queue for servers, such as experts or their devices, and batches of fixed shape cut from them."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxhp.core.weights import PRODUCT


@dataclass(frozen=True)
class Queues:
    """Each token asks some servers, none twice. A request is numbered `token x choices + choice`."""

    server: Array  # [token, choice]. Where it is out of range, the choice is void
    place: Array  # [token, choice]: in the server's queue, which is in the order of the tokens
    lengths: Array  # [server]
    requests: Array  # [token x choice]: the queues, end to end

    @classmethod
    def of(cls, server: Array, servers: int) -> "Queues":
        asks = jax.nn.one_hot(server, servers, dtype=jnp.int32)
        place, lengths = places(asks), asks.sum((0, 1))
        numbers = jnp.arange(server.size).reshape(server.shape)
        target = jnp.where(place >= 0, _take(lengths.cumsum() - lengths, server) + place, server.size + numbers)
        requests = jnp.zeros_like(server.ravel()).at[target].set(numbers, mode="drop", unique_indices=True)
        return cls(server, *checkpoint_name((place, lengths, requests), PRODUCT))

    def fronts(self, size: int, start: Array | int = 0) -> "Fronts":
        """`size` places of every queue."""
        every = jnp.arange(len(self.lengths))
        place = self.place - start
        slots = jnp.where((place >= 0) & (place < size), self.server * size + place, -1)
        return Fronts(self._requests(every, jnp.zeros_like(every) + start, size), self.server.shape, slots)

    def count_tiles(self, size: int, start: int) -> Array:
        """`[server]`: how many tiles of `size` places its queue fills after `start`."""
        return (jnp.maximum(self.lengths - start, 0) + size - 1) // size

    def tiles(self, numbers: Array, size: int, start: int) -> tuple[Array, "Tiles"]:
        """Those of the tiles that `count_tiles` counts, server by server, and their servers. Any more are empty."""
        counts = self.count_tiles(size, start)
        ends = counts.cumsum()
        servers = (numbers[:, None] >= ends[None, :-1]).sum(-1)
        starts = start + (numbers - (ends - counts)[servers]) * size
        return servers, Tiles(self._requests(servers, starts, size), self.server.shape)

    def _requests(self, servers: Array, starts: Array, size: int) -> Array:
        place = starts[:, None] + jnp.arange(size)[None]
        found = _take(self.requests, (self.lengths.cumsum() - self.lengths)[servers, None] + place)
        return jnp.where(place < self.lengths[servers, None], found, -1)


def places(asks: Array) -> Array:
    """From one-hot `[..., token, choice, server]` to the place in the server's queue, or -1 for a void choice."""
    return (asks.sum(-2, keepdims=True).cumsum(-3) * asks).sum(-1) - 1


@dataclass(frozen=True)
class Tiles:
    """Runs of places, each in one queue. An empty place holds zeros."""

    requests: Array  # [tile, place], or -1
    shape: tuple[int, ...]  # tokens and choices

    @property
    def tokens(self) -> Array:
        return self.requests // self.shape[1]

    def of_requests(self, values: Array) -> Array:
        """From `[token, choice]` to `[tile, place]`."""
        return _take(values.ravel(), self.requests)

    def spread(self, x: Array) -> Array:
        """From `[token, n]` to `[tile, place, n]`."""
        return _take(x, self.tokens)

    def collect(self, rows: Array) -> Array:
        """From `[tile, place, n]` to each token's sum."""
        sums = jnp.zeros_like(rows, shape=(self.shape[0], rows.shape[-1]))
        return sums.at[self.tokens].add(rows, mode="drop", wrap_negative_indices=False)


@dataclass(frozen=True)
class Fronts(Tiles):
    """A tile for each server. With so many rows it pays to move them by gathers alone, in both passes."""

    slots: Array  # [token, choice]: `tile x places + place`, or -1

    def spread(self, x: Array) -> Array:
        return _spread(x, self.tokens, self.slots)

    def collect(self, rows: Array) -> Array:
        return _collect(rows, self.tokens, self.slots)


def _take(table: Array, rows: Array) -> Array:
    return table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)


@jax.custom_vjp
def _spread(x: Array, tokens: Array, slots: Array) -> Array:
    return _take(x, tokens)


@jax.custom_vjp
def _collect(rows: Array, tokens: Array, slots: Array) -> Array:
    flat = rows.reshape(-1, rows.shape[-1])
    first, *others = (_take(flat, column).astype(jnp.float32) for column in slots.T)
    return sum(others, first).astype(rows.dtype)


# Each is the other's transpose.
_spread.defvjp(lambda x, *where: (_spread(x, *where), where), lambda where, dy: (_collect(dy, *where), None, None))
_collect.defvjp(lambda x, *where: (_collect(x, *where), where), lambda where, dy: (_spread(dy, *where), None, None))
