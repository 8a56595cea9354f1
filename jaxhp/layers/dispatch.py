"""Brings each token to its experts and sums their answers, however the tokens are routed. The weights stay in place.

It takes two steps, each a pass with room for a little more than an even load, and then rounds for what overflows:
tokens travel to their experts' devices, and there they queue for each expert.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxhp.base.arithmetic import round_up
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd.rounds import Term, in_rounds
from jaxhp.core.weights import PRODUCT
from jaxhp.layers.queues import Queues, Tiles

DEVICE_ROOM, EXPERT_ROOM = 1.25, 1.125  # of a first pass, over an even load
LATER_SHARE = 4  # a later round between devices carries this many times fewer tokens than the first
EXPERTS_PER_TILE = 8  # a round on a device has one tile for so many of its experts, each of half an even load
ALIGNED = 8  # rows

# Given rows `[tile, place, width]`, their gates, and each tile's expert on this device or None for all in turn.
Transform = Callable[[Array, Array, Array | None], Term]


class Routed(NamedTuple):
    x: Array  # [token, width]
    chosen: Array  # [token, choice]: an expert, or -1 for none
    gates: Array  # [token, choice]


def device_room(tokens: int, choices: int, devices: int) -> int:
    """How many of its tokens a device sends to each in the first pass. None goes twice to one device."""
    return min(round_up(math.ceil(DEVICE_ROOM * tokens * choices / devices), ALIGNED), tokens)


def dispatch(transform: Transform, routed: Routed, experts: int) -> Term:
    """The gated sum of each token's experts, `[token, width]`, of which the `expert` axis holds so many in all."""
    (tokens, choices), devices = routed.chosen.shape, c.size("expert")
    own, load = experts // devices, tokens * devices * choices / experts
    room = device_room(tokens, choices, devices)

    def serve(arrived: Routed, load: float) -> Term:
        x, chosen, gates = checkpoint_name(arrived, PRODUCT)  # or the backward pass would send them again
        return _serve(transform, Routed(x, chosen - own * c.index("expert"), gates), own, load)

    if room == tokens:
        y, peaks = serve(jax.tree.map(lambda leaf: c.gather(leaf, "expert", 0), routed), load)
        return c.psum_scatter(y, "expert", 0), peaks

    device = routed.chosen // own
    repeats = jnp.tril(device[:, :, None] == device[:, None, :], -1).any(-1)
    queues = Queues.of(jnp.where(repeats, -1, device), devices)

    def exchange(size: int, start: Array | int) -> Term:
        fronts = queues.fronts(size, start)
        sent = Routed(fronts.spread(routed.x), fronts.spread(routed.chosen + 1) - 1, fronts.spread(routed.gates))
        arrived = jax.tree.map(lambda leaf: c.all_to_all(leaf.reshape(devices * size, -1), "expert", 0, 0), sent)
        y, peaks = serve(arrived, load * size / room)
        return fronts.collect(c.all_to_all(y, "expert", 0, 0).reshape(devices, size, -1)), peaks

    size = round_up(math.ceil(room / LATER_SHARE), ALIGNED)
    rounds = c.pmax(queues.count_tiles(size, room).max(), "expert")  # devices that exchange run the same rounds
    return in_rounds(lambda: exchange(room, 0), lambda number: exchange(size, room + number * size), rounds)


def _serve(transform: Transform, routed: Routed, experts: int, load: float) -> Term:
    """On one device, with that many experts, and `load` tokens for each under even routing."""
    queues, tokens = Queues.of(routed.chosen, experts), len(routed.x)

    def answer(which: Array | None, tiles: Tiles) -> Term:
        rows, peaks = transform(tiles.spread(routed.x), tiles.of_requests(routed.gates), which)
        return tiles.collect(rows), peaks

    def in_tiles(count: int, size: int, start: int) -> tuple[Callable[[Array], Term], Array]:
        rounds = (queues.count_tiles(size, start).sum() + count - 1) // count
        return lambda number: answer(*queues.tiles(number * count + jnp.arange(count), size, start)), rounds

    if load < 0.5:  # as in generation: a pass would mostly read experts that no token has chosen
        turn, rounds = in_tiles(math.ceil(load * experts), 1, 0)
        return in_rounds(lambda: turn(jnp.int32(0)), lambda number: turn(number + 1), rounds - 1)

    room = min(round_up(math.ceil(EXPERT_ROOM * load), ALIGNED), tokens)
    if room == tokens:
        return answer(None, queues.fronts(room))
    later = in_tiles(math.ceil(experts / EXPERTS_PER_TILE), round_up(math.ceil(load / 2), ALIGNED), room)
    return in_rounds(lambda: answer(None, queues.fronts(room)), *later)
