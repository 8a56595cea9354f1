"""One device's part in generation: a loop that reads the prompts, and then one that draws tokens."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxhp.core.call import Call
from jaxhp.core.protocols import Stream, logits_of
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd import noise
from jaxhp.core.spmd.opaque import apart, barrier
from jaxhp.core.spmd.ordering import Isolating, Order
from jaxhp.core.weights import Arrays, Weights
from jaxhp.engine.generate.sampling import NO_TOKEN, Rules, draw
from jaxhp.engine.layout.slots import numbered
from jaxhp.engine.step.exact import ExactSharded
from jaxhp.engine.step.sharded import Sharded
from jaxhp.engine.task import Kind

ROWS = (*c.REPLICAS, c.MORE_ROWS)  # the axes that split the rows

# A prompt is read in chunks, each of a share of the capacity. Several rows make a chunk large enough to be efficient.
CHUNKS, LONGEST_CHUNK, MOST_SCORES = 8, 256, 2**23  # the last for each head
CHUNK_TOKENS, CHUNK_TOKENS_ON_CPU = 2048, 256

# Each part's `Call.state`, whose arrays are `[row, ...]`. It is empty until the model's first call.
Cache: TypeAlias = dict[str, dict[int, Any]]


class Rows(NamedTuple):
    """The sequences that are being continued. All are int32, and all but `tokens` are `[row]`."""

    tokens: Any  # [row, capacity + 1]
    length: Any  # how many of those there are
    limit: Any  # the length at which it ends. A stop token lowers it. A row that has reached it is idle
    cached: Any  # the tokens that the cache holds. 0 starts a new sequence
    sample: Any  # its number, which with the seed and the position decides its noise
    dropped: Any  # the tokens before its first, where it has outgrown the capacity
    checksum: Any  # under `exact`: of the logits that its tokens were drawn from

    @classmethod
    def idle(cls, rows: int, capacity: int) -> "Rows":
        return cls(np.zeros((rows, capacity + 1), np.int32), *np.zeros((len(cls._fields) - 1, rows), np.int32))


class Fed(NamedTuple):
    """What makes a `Call`."""

    start: Array  # [row, 1]
    real: Array  # [row, position]
    step: Array  # [row]


@dataclass(frozen=True)
class Decoder(Sharded):
    """The methods run inside `shard_map`, on parameters in the stored form of training.

    Blocks are unrolled, each with a cache of its own: a scan would copy weights and caches out of their stacks.
    """

    alike: int = 1  # the rows that are expected to have each prompt. If several, only one of them reads it

    def advance(
        self, params: Arrays, frozen: Arrays, step: Array, cache: Cache, rows: Rows, rules: Rules, most: Array
    ) -> tuple[Cache, Rows]:
        """Reads whatever the cache lacks, and then draws up to `most` tokens for each row."""
        weights, order, capacity = self._weights(params, frozen), self._new_order(), rows.tokens.shape[1] - 1
        order.done(weights)  # ZeRO 1 and 2 have gathered them
        feed = partial(self._feed, capacity, *weights, step)
        group, chunk = self.chunk_shape(len(rows.tokens), capacity)

        def read(carry: tuple[Cache, Rows]) -> tuple[Cache, Rows]:
            """The next chunk of the rows that have the most left."""
            cache, rows = carry
            left, chosen = lax.top_k(_unread(rows), group)
            start, places = rows.cached[chosen][:, None], jnp.arange(chunk)[None]
            tokens = rows.tokens.at[chosen[:, None], start + places].get(mode="clip")
            _, theirs = feed(jax.tree.map(itemgetter(chosen), cache), tokens, start, places < left[:, None])
            cache = _with_rows(cache, chosen, theirs)
            return cache, rows._replace(cached=rows.cached.at[chosen].add(jnp.minimum(left, chunk)))

        def write(carry: tuple[Cache, Rows, Array]) -> tuple[Cache, Rows, Array]:
            cache, rows, count = carry
            last, is_live = rows.cached[:, None], rows.length < rows.limit
            output, cache = feed(cache, jnp.take_along_axis(rows.tokens, last, 1).clip(0), last, is_live[:, None])
            return cache, self._extended(rows, is_live, logits_of(output)[:, 0].astype(jnp.float32), rules), count + 1

        def has_more(carry: tuple[Cache, Rows, Array]) -> Array:
            _, rows, count = carry
            return (count < most) & _in_any_row(rows.length < rows.limit)

        def read_all(cache: Cache, rows: Rows) -> tuple[Cache, Rows]:
            return lax.while_loop(lambda carry: _in_any_row(_unread(carry[1]) > 0), read, (cache, rows))

        rows = order.next(rows)
        cache, rows = _each_prompt_once(read_all, cache, rows, group) if self.alike > 1 else read_all(cache, rows)
        cache, rows, count = lax.while_loop(has_more, write, (cache, rows, jnp.int32(0)))
        order.done(count)
        return cache, order.next(rows)  # they are gathered next, also those fields that no loop changes

    def first_cache(self, capacity: int, params: Arrays, frozen: Arrays) -> Cache:
        """That of one row. A layer declares its state by making it in its first call."""
        zero = c.vary(jnp.zeros((1, 1), jnp.int32), ROWS)
        return self._feed(capacity, *self._weights(params, frozen), jnp.int32(0), {}, zero, zero, zero == 0)[1]

    def chunk_shape(self, rows: int, capacity: int) -> tuple[int, int]:
        """The rows and the positions that are read at a time."""
        positions = min(max(capacity // CHUNKS, 1), LONGEST_CHUNK)
        tokens = min(CHUNK_TOKENS_ON_CPU if self.on_cpu else CHUNK_TOKENS, MOST_SCORES // capacity)
        return min(max(tokens // positions, 1), math.ceil(rows / self.alike)), positions

    def _weights(self, params: Arrays, frozen: Arrays) -> tuple[Weights, dict[tuple[int, ...], Weights]]:
        """Those outside the blocks, and this stage's at each chunk, repeat and slot."""
        stored, layers = self.partition.stored, self.partition.layers
        shared, slots = self._split(
            {key: self._weight(stored[key], params.get(key), frozen.get(key)) for key in stored}
        )
        depth = 1 + (self.partition.repeats > 1)
        places = np.ndindex(layers.shape[1:])
        return shared, {place: jax.tree.map(itemgetter(place[:depth]), slots[place[-1]]) for place in places}

    def _feed(
        self,
        capacity: int,
        shared: Weights,
        blocks: dict[tuple[int, ...], Weights],
        step: Array,
        cache: Cache,
        tokens: Array,
        start: Array,
        real: Array,
    ) -> tuple[Any, Cache]:
        """The model's output for `[row, position]` tokens, and the cache with those that are `real`.

        The stages take turns. All run one program, so each computes in every turn, and keeps only its own.
        """
        cut, order, stages = self.task.cut, self._new_order(), self.partition.layout.mesh.pipe
        fed = Fed(start, real, jnp.full_like(start[:, 0], step))
        cache = {"embed": {}, "read_out": {}} | {part: dict(state) for part, state in cache.items()}
        order.done(tokens)
        x = order.done(cut.embed(self._due(shared, tokens, order), tokens, self._call(capacity, fed, cache["embed"])))
        for chunk, stage in np.ndindex(self.partition.layout.interleave, stages):
            is_turn = c.index("pipe") == stage
            x = jax.tree.map(partial(c.vary, axes="pipe"), x)
            for place, layer, kind in self._blocks_of(stage, chunk):
                part, own = f"{place} {kind}", fed._replace(real=real & is_turn)
                x, cache[part] = self._block[kind](
                    capacity, self._due(blocks[place], x, order), x, layer, own, cache.get(part)
                )
                order.done(x)
            x = c.psum(jax.tree.map(lambda leaf: jnp.where(is_turn, leaf, 0), x), "pipe")  # noqa: B023
        return cut.read_out(self._due(shared, x, order), tokens, x, self._call(capacity, fed, cache["read_out"])), cache

    def _blocks_of(self, stage: int, chunk: int) -> Iterator[tuple[tuple[int, ...], int, int]]:
        """The place of each, its number, and the first layer of its kind."""
        kinds = numbered(self.task.kinds)
        for (repeat, slot), layer in np.ndenumerate(self.partition.layers[stage, chunk]):
            if layer >= 0:
                yield (chunk, repeat, slot), layer, kinds[layer]

    @cached_property
    def _block(self) -> dict[int, Callable[..., tuple[Stream, dict[int, Any]]]]:
        """Layers of one kind share a traced function."""

        def run(kind: Kind, capacity: int, weights: Weights, x: Stream, layer: Array, fed: Fed, state: Any) -> Any:
            (rules, block), call = kind, replace(self._call(capacity, fed, dict(state or {})), layer=layer, reports={})
            weights = {name: weight.under(rules[name]) for name, weight in weights.items()}
            return self.task.cut.block(block, weights, x, None, call), call.state

        kinds = self.task.kinds
        return {first: jax.jit(partial(run, kinds[first]), static_argnums=0) for first in set(numbered(kinds))}

    def _call(self, capacity: int, fed: Fed, state: dict[int, Any]) -> Call:
        call = Call(fed.real.shape[1], step=fed.step, real=fed.real, start=fed.start, capacity=capacity, state=state)
        # To write one position of a half-precision array, a CPU converts all of it to float32 and back.
        return replace(call, remembers_wide=self.on_cpu)

    def _extended(self, rows: Rows, is_live: Array, logits: Array, rules: Rules) -> Rows:
        """With one more token in each live row."""
        places, length = jnp.arange(rows.tokens.shape[1])[None], rows.length[:, None]
        seeds = noise.fold(rules.seed, rows.sample, rows.dropped + rows.length)
        token = draw(logits, rules, seeds, jnp.where(places < length, rows.tokens, NO_TOKEN))
        ends, one = is_live & (rules.stops[token] | (token == NO_TOKEN)), is_live.astype(jnp.int32)
        return rows._replace(
            tokens=jnp.where(places == length, token[:, None], rows.tokens),
            length=rows.length + one,
            limit=jnp.where(ends, rows.length + 1, rows.limit),
            cached=rows.cached + one,
        )

    def _due(self, weights: Weights, x: Any, order: Order) -> Weights:
        """Under ZeRO 3, tied to `x`. Or XLA would gather all the weights before the loop, and hold them whole."""
        return barrier((order.next(weights), x))[0] if self.partition.layout.zero_stage == 3 else weights

    def _new_order(self) -> Order:
        return Order(self.on_cpu and self.partition.layout.mesh.devices > 1)


@dataclass(frozen=True)
class ExactDecoder(Decoder, ExactSharded):
    """Each part of the model has the same kernels on any number of replicas, given the same number of rows on each."""

    def _extended(self, rows: Rows, is_live: Array, logits: Array, rules: Rules) -> Rows:
        """Other bits in the logits would show in the tokens only after a long time."""
        logits = apart(logits)
        checksum = rows.checksum + jnp.where(is_live, lax.bitcast_convert_type(logits, jnp.int32).sum(-1), 0)
        return super()._extended(rows._replace(checksum=checksum), is_live, logits, rules)

    def _due(self, weights: Weights, x: Any, order: Order) -> Weights:
        return barrier((order.next_weights(weights), x))[0]

    def _new_order(self) -> Order:
        layout = self.partition.layout
        return Isolating(self.on_cpu, gathers=layout.zero_stage == 3)


def _each_prompt_once(
    read: Callable[[Cache, Rows], tuple[Cache, Rows]], cache: Cache, rows: Rows, group: int
) -> tuple[Cache, Rows]:
    """`read(cache, rows)`, where a new row copies the cache of the first that is like it, `group` rows at a time."""
    is_new = (rows.cached == 0) & (rows.length < rows.limit)
    prompts = jnp.where(jnp.arange(rows.tokens.shape[1])[None] < rows.length[:, None], rows.tokens, NO_TOKEN)
    are_alike = (prompts[:, None] == prompts[None]).all(-1) & is_new[:, None] & is_new[None]
    copies = jnp.tril(are_alike, -1).any(1)
    sources = jnp.where(copies, are_alike.argmax(1), jnp.arange(len(copies)))

    def copy(carry: tuple[Cache, Array]) -> tuple[Cache, Array]:
        cache, waiting = carry
        _, chosen = lax.top_k(waiting, group)
        parts = jax.tree.map(itemgetter(sources[chosen]), cache)
        return _with_rows(cache, chosen, parts), waiting.at[chosen].set(0)

    cache, rows = read(cache, rows._replace(cached=jnp.where(copies, rows.length - 1, rows.cached)))
    return lax.while_loop(lambda carry: carry[1].any(), copy, (cache, copies.astype(jnp.int32)))[0], rows


def _with_rows(cache: Cache, chosen: Array, theirs: Cache) -> Cache:
    return jax.tree.map(lambda whole, part: whole.at[chosen].set(part, unique_indices=True), cache, theirs)


def _unread(rows: Rows) -> Array:
    """The last token is left for the loop that draws."""
    return jnp.where(rows.length < rows.limit, rows.length - 1 - rows.cached, 0)


def _in_any_row(holds: Array) -> Array:
    """Of any device, since those that share weights or tokens must take the same turns."""
    return c.pmax(holds.any().astype(jnp.int32), ROWS) > 0
