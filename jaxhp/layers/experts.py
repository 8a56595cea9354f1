"""A mixture of experts in place of the MLP."""

import math
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxhp.base.arithmetic import round_up
from jaxhp.base.config.layout import Layout
from jaxhp.base.errors import InputError
from jaxhp.core.call import Call
from jaxhp.core.parameters import bind, parameters
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd.context import own_positions, sum_before
from jaxhp.core.spmd.opaque import barrier
from jaxhp.core.spmd.tensor import require_divisible
from jaxhp.core.weights import PRODUCT, Weight, Weights
from jaxhp.layers.dense import INIT_STD, Dense, widest
from jaxhp.layers.mlp import MLP, Map


class Router(Dense):
    """Half precision would round close scores into ties, and so change which experts are chosen."""

    fp32_params, takes_adapter = True, False


class Experts(MLP):
    """Top-k routing with a load-balancing loss (Fedus et al., 2021, "Switch Transformers").

    Capacity and balance are counted within each sequence, so they do not depend on what shares a device with it.
    Padding is last in every queue, and has no part in the balance.

    Args:
      width, hidden, activation, gated, std, out_std, rngs: those of each expert, as for `MLP`. They have no biases.
      experts: their number, which the `expert` axis must divide.
      per_token: how many of them each token is sent to.
      normalize_gates: scale a token's chosen experts' weights to sum to 1. By default, if it has several.
      capacity_factor: an expert's room, over its even share of a sequence. Training drops the tokens that exceed it,
        and reports their share as `dropped_tokens`. 0 drops none.
      balance_weight: of the `balance_loss` that the layer reports, in what is minimized.

    Example:
      >>> experts = jaxhp.layers.Experts(128, 256, experts=8, per_token=2, rngs=nnx.Rngs(0))
    """

    def __init__(
        self,
        width: int,
        hidden: int,
        *,
        experts: int,
        per_token: int = 2,
        activation: Map = jax.nn.silu,
        gated: bool = True,
        normalize_gates: bool | None = None,
        capacity_factor: float = 0.0,
        balance_weight: float = 0.01,
        std: float | None = None,
        out_std: float | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if not 0 < per_token <= experts:
            raise InputError(f"per_token is {per_token}, but must be from 1 to the number of experts, {experts}.")
        self.experts, self.per_token, self.balance_weight = experts, per_token, balance_weight
        super().__init__(
            width, hidden, activation=activation, gated=gated, use_bias=False, std=std, out_std=out_std, rngs=rngs
        )
        self.router = Router(False, INIT_STD, rngs, width=width, choice=experts)
        # A lone gate would be 1, and teach the router nothing.
        self.normalize_gates = per_token > 1 if normalize_gates is None else normalize_gates
        self.capacity_per_token = capacity_factor * per_token / experts  # 0 is no limit

    def __call__(self, x: Array, call: Call | None = None) -> Array:
        """From `[example, position, width]` to the same, in a block of a `Model`."""
        if call is None:
            raise InputError("Experts work in a block of a jaxhp.Model, and must be passed the call: `layer(x, call)`.")
        require_divisible("the number of experts", self.experts, "expert")
        probabilities = call.residual.enter(jax.nn.softmax(self.router(x).astype(jnp.float32)))
        x = call.residual.enter(x.astype(widest(self.up, self.gate)))
        batch, length, width = x.shape
        gates, chosen = lax.top_k(probabilities, self.per_token)  # [batch, position, choice]
        if self.normalize_gates:
            gates = gates / gates.sum(-1, keepdims=True)

        chosen = chosen.reshape(batch, -1)  # [batch, position x choice]
        asks = jax.nn.one_hot(chosen, self.experts, dtype=jnp.int32)  # [batch, position x choice, expert]
        serve = self._serve_queues if self.capacity_per_token else self._serve_tiles
        answers = serve(x, chosen, asks, call).reshape(batch, length, self.per_token, width)
        y = (answers.astype(jnp.float32) * gates[..., None]).sum(2).astype(answers.dtype)

        load = c.psum(_mean(asks, call), "context") / c.size("context")  # [batch, expert]
        call.report("balance_loss", self.experts * (load * _mean(probabilities, call)).sum(-1), self.balance_weight)
        return call.residual.leave(y)

    def has_loops(self, layout: Layout, length: int, training: bool) -> bool:
        return layout.mesh.expert * layout.mesh.context > 1 and not training  # the rounds of `_dispatch_all`

    def _outer_axes(self) -> dict[str, int]:
        return {"expert": self.experts}

    def _serve_queues(self, x: Array, chosen: Array, asks: Array, call: Call) -> Array:
        """Tokens queue for an expert in order of position, so that no token's fate depends on a later one."""
        length = x.shape[1] * c.size("context")
        capacity = min(math.ceil(self.capacity_per_token * length), length)
        queued = asks.cumsum(1) + sum_before(asks.sum(1, keepdims=True))
        place = (queued * asks).sum(-1) - 1  # in the chosen expert's queue
        if call.training:
            call.report("dropped_tokens", _mean((place >= capacity)[..., None], call)[:, 0])
        dispatch = self._dispatch if call.training or capacity == length else self._dispatch_all
        return dispatch(x, chosen, place, capacity, call)

    def _serve_tiles(self, x: Array, chosen: Array, asks: Array, call: Call) -> Array:
        """Drops no token: sorts them by expert, and pads each expert's run to whole tiles (Gale et al., 2023).

        However the tokens are routed, the tiles hold less than twice as many rows. The tokens stay on their device.
        """
        chosen, asks = chosen.ravel(), asks.reshape(-1, self.experts)  # by row: [batch x position x choice]
        size = math.ceil(len(chosen) / self.experts)  # rows in a tile
        count = min(len(chosen), (len(chosen) + self.experts * (size - 1)) // size)  # the most tiles that can be needed
        tiles_of = (asks.sum(0) + size - 1) // size  # [expert]
        ends = tiles_of.cumsum()
        expert_of = (jnp.arange(count)[:, None] >= ends[None, :-1]).sum(-1)  # [tile]
        slot = (ends - tiles_of)[chosen] * size + (asks.cumsum(0) * asks).sum(-1) - 1  # [row]

        @partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(PRODUCT))  # and no weight's copy
        def transform(weights: Weights, tiles: Array) -> tuple[Array, dict[str, Array]]:
            inner = Call(watched=call.watched)
            by_tile = {name: _of_experts(weight, expert_of) for name, weight in weights.items()}
            return bind(self, by_tile)._transform(tiles, inner.watcher(self)), inner.peaks

        width = x.shape[-1]
        rows = jnp.repeat(x.reshape(-1, width), self.per_token, 0)
        tiles = jnp.zeros_like(x, shape=(count * size, width)).at[slot].set(rows, unique_indices=True)
        answers, peaks = transform(self._weights(), tiles.reshape(count, size, width))
        call.peaks |= peaks
        return answers.reshape(-1, width).at[slot].get(unique_indices=True)

    def _weights(self) -> Weights:
        """Those that have an `expert` dimension, by name."""
        layers = {name: layer for name in ("up", "gate", "down") if (layer := getattr(self, name))}
        return {
            f"{name}.{inner}": layer.weight(getattr(layer, inner))
            for name, layer in layers.items()
            for inner in parameters(layer)
        }

    def _dispatch(self, x: Array, chosen: Array, place: Array, capacity: int, call: Call) -> Array:
        """The chosen experts' outputs, `[batch, position x choice, width]`, with zeros for places past the capacity."""
        batch, _, width = x.shape
        places = round_up(capacity, c.size("context"))
        index = (chosen, jnp.arange(batch)[:, None], jnp.where(place < capacity, place, places))
        queues = jnp.zeros_like(x, shape=(self.experts, batch, places, width))
        queues = queues.at[index].add(jnp.repeat(x, self.per_token, 1), mode="drop")
        queues = c.psum_scatter(queues, "context", 2)  # each device has filled some places, and serves an equal share

        arrived = c.all_to_all(queues.reshape(self.experts, -1, width), "expert", 0, 1)
        answers = c.all_to_all(self._transform(arrived, call.watcher(self)), "expert", 1, 0).reshape(queues.shape)
        return c.gather(answers, "context", 2).at[index].get(mode="fill", fill_value=0)

    def _dispatch_all(self, x: Array, chosen: Array, place: Array, capacity: int, call: Call) -> Array:
        """`_dispatch` with no token dropped, and in its memory: serves the queues in rounds of `capacity` places."""
        # ZeRO 3 gathers each kernel once, and not in every round.
        gathered = bind(self, {name: weight.whole() for name, weight in self._weights().items()})
        last = c.pmax(place.max(), ("expert", "context"))  # devices that exchange tokens must run the same rounds

        def serve(first: Array) -> Array:
            waiting = jnp.where(place >= first, place - first, capacity)
            return gathered._dispatch(x, chosen, waiting, capacity, Call())

        def add_round(answers: Array, first: Array) -> tuple[Array, None]:
            return lax.cond(first <= last, lambda: answers + serve(first), lambda: answers), None

        later_rounds = jnp.arange(capacity, x.shape[1] * c.size("context"), capacity)
        return lax.scan(add_round, serve(jnp.int32(0)), later_rounds)[0]


def _mean(values: Array, call: Call) -> Array:
    """Over the real tokens of each sequence, from `[batch, position x any, n]`, once `context` is averaged over."""
    values = values.astype(jnp.float32)
    if call.real is None:
        return values.mean(1)
    real = call.real.astype(jnp.float32)
    weights = own_positions(real / jnp.maximum(real.sum(1, keepdims=True), 1) * real.shape[1])  # 1 with no padding
    return (values.reshape(*weights.shape, -1, values.shape[-1]) * weights[..., None, None]).mean((1, 2))


def _of_experts(weight: Weight, experts: Array) -> Weight:
    """The matrices of these experts, from whichever devices hold them."""
    # Tied to the routing, the gather cannot be moved out of the loop over microbatches, and held for a whole step.
    value, experts = barrier((lax.stop_gradient(weight.value), experts))
    return jax.tree.map(lambda array: c.gather(array, "expert", 0)[experts], replace(weight, value=value).whole())
