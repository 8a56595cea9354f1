"""A mixture of experts in place of the MLP."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxhp.base.config.layout import Layout
from jaxhp.base.errors import InputError
from jaxhp.core.call import Call
from jaxhp.core.parameters import bind, parameters
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd.context import own_positions, sum_before
from jaxhp.core.spmd.opaque import barrier
from jaxhp.core.spmd.rounds import Term
from jaxhp.core.spmd.tensor import require_divisible
from jaxhp.core.weights import PRODUCT, Weight, Weights, dense
from jaxhp.layers.dense import Dense, widest
from jaxhp.layers.dispatch import DEVICE_ROOM, EXPERT_ROOM, Routed, device_room, dispatch
from jaxhp.layers.mlp import MLP, Activation, is_known
from jaxhp.layers.queues import places
from jaxhp.layers.routers import Router


class ExpertDense(Dense):
    """A kernel and a bias for each expert, on `[expert, token, channel]`."""

    def __call__(self, x: Array, shares: Array | None = None) -> Array:  # type: ignore[override]
        """`shares`, `[expert, token]`, is how much of the bias each row gets. By default it is all."""
        y = self._adapted_product(x)
        if self.bias is not None:  # as a product, whose gradient needs no collective inside the rounds
            y += dense(
                "et,eo->eto", jnp.ones_like(x[..., 0]) if shares is None else shares, self.weight(self.bias), y.dtype
            )
        return checkpoint_name(y, PRODUCT)


class Experts(MLP):
    """Top-k routing with a load-balancing loss (Fedus et al., 2021, "Switch Transformers").

    Capacity and balance are counted within each sequence, so they do not depend on what shares a device with it.
    Padding is last in every queue, and has no part in the balance.

    Args:
      width, hidden, activation, gated, use_bias, std, out_std, rngs: those of each expert, as for `MLP`.
      experts: their number, which the `expert` axis must divide.
      per_token: how many of them each token is sent to.
      normalize_gates: scale a token's chosen experts' weights to sum to 1. By default, if it has several.
      router: a `Router`, or one of its kinds. By default it is a softmax, with a bias if the experts have them.
      shared: the hidden width of one more expert, which takes every token.
      shared_gate: weigh that one by a sigmoid of the input.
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
        activation: Activation = jax.nn.silu,
        gated: bool = True,
        use_bias: bool = False,
        normalize_gates: bool | None = None,
        router: Router | None = None,
        shared: int | None = None,
        shared_gate: bool = False,
        capacity_factor: float = 0.0,
        balance_weight: float = 0.01,
        std: float | None = None,
        out_std: float | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if not 0 < per_token <= experts:
            raise InputError(f"per_token is {per_token}, but must be from 1 to the number of experts, {experts}.")
        self.experts, self.per_token, self.balance_weight = experts, per_token, balance_weight
        like: Any = dict(activation=activation, gated=gated, use_bias=use_bias, std=std, out_std=out_std, rngs=rngs)
        super().__init__(width, hidden, **like)
        self.router = router or Router(width, experts, use_bias=use_bias, rngs=rngs)
        self.shared = MLP(width, shared, **like) if shared else None
        self.shared_gate = Router(width, 1, rngs=rngs) if shared and shared_gate else None
        # A lone gate would be 1, and teach the router nothing.
        self.normalize_gates = per_token > 1 if normalize_gates is None else normalize_gates
        self.capacity_per_token = capacity_factor * per_token / experts  # 0 is no limit

    def __call__(self, x: Array, call: Call | None = None, routed_on: Array | None = None) -> Array:
        """From `[example, position, width]` to the same, in a `Model`'s block. The router reads `routed_on` or `x`."""
        if call is None:
            raise InputError("Experts work in a block of a jaxhp.Model, and must be passed the call: `layer(x, call)`.")
        require_divisible("the number of experts", self.experts, "expert")
        scores = call.residual.enter(self.router.scores(x if routed_on is None else routed_on))
        given, x = x, call.residual.enter(x.astype(widest(self.up, self.gate)))
        gates, chosen = self.router.choose(scores, self.per_token, self.normalize_gates)  # [batch, position, choice]
        asks = jax.nn.one_hot(chosen, self.experts, dtype=jnp.int32)  # [batch, position, choice, expert]
        if self.capacity_per_token and call.training:
            chosen = jnp.where(self._is_dropped(asks, call), -1, chosen)

        routed = Routed(*(array.reshape(-1, array.shape[-1]) for array in (x, chosen, gates)))
        y, peaks = self._answers(routed, call)
        call.peaks |= peaks

        load = c.psum(_mean(asks, call), "context") / c.size("context")  # [batch, expert]
        wanted = _mean(self.router.shares(scores), call)
        call.report("balance_loss", self.experts * (load * wanted).sum(-1), self.balance_weight)
        y = call.residual.leave(y.reshape(x.shape))
        return y + self._shared_answer(given, call).astype(y.dtype) if self.shared else y

    @staticmethod
    def rows(per_token: int) -> float:
        """How many rows of the experts' input a token takes up: its choices, and their spare room."""
        return per_token * EXPERT_ROOM

    @staticmethod
    def arrivals(tokens: int, per_token: int, devices: int) -> float:
        """How many rows reach one of the `expert` axis's devices, for each of its own `tokens`."""
        return devices * device_room(tokens, per_token, devices) / tokens

    def has_loops(self, layout: Layout, length: int, training: bool) -> bool:
        exchanges = layout.mesh.expert > DEVICE_ROOM * self.per_token  # or else all tokens go everywhere at once
        # The gradient of a parameter that a user's activation reads is summed over `tensor` in each round.
        return exchanges or (layout.mesh.tensor > 1 and not is_known(self.activation))

    def _dense(self, bias: bool, std: float, rngs: nnx.Rngs | None, **axes: int) -> Dense:
        return ExpertDense(bias, std, rngs, expert=self.experts, **axes)

    def _shared_answer(self, x: Array, call: Call) -> Array:
        assert self.shared
        y = self.shared(x, call)
        return (
            y.astype(jnp.float32) * jax.nn.sigmoid(self.shared_gate(x).astype(jnp.float32)) if self.shared_gate else y
        )

    def _is_dropped(self, asks: Array, call: Call) -> Array:
        """A sequence's tokens queue in order of position, so that no token's fate depends on a later one."""
        capacity = math.ceil(self.capacity_per_token * asks.shape[1] * c.size("context"))
        earlier = sum_before(asks.sum((1, 2), keepdims=True))
        is_dropped = places(asks) + (earlier * asks).sum(-1) >= capacity
        call.report("dropped_tokens", _mean(is_dropped[..., None], call)[:, 0])
        return is_dropped

    def _answers(self, routed: Routed, call: Call) -> Term:
        @partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(PRODUCT))  # and no weight's copy
        def answers(weights: Weights, routed: Routed) -> Term:
            whole = {name: _for_rounds(weight, routed) for name, weight in weights.items()}

            def transform(rows: Array, gates: Array, which: Array | None) -> Term:
                inner = Call(watched=call.watched)
                layer = bind(self, whole if which is None else jax.tree.map(lambda array: array[which], whole))
                watch = inner.watcher(self)
                hidden = layer._hidden(rows, watch)  # narrower than the answer, so cheaper to gate
                gated = (hidden.astype(jnp.float32) * gates[..., None]).astype(hidden.dtype)
                shares = jnp.where(c.index("tensor") == 0, gates, 0)  # the devices' answers are summed
                return watch(layer.down(gated, shares)), inner.peaks  # type: ignore[arg-type]

            return dispatch(transform, routed, self.experts)

        return answers(self._weights(), routed)

    def _weights(self) -> Weights:
        """Those that have an `expert` dimension, by name."""
        layers = {name: layer for name in ("up", "gate", "down") if (layer := getattr(self, name))}
        return {
            f"{name}.{inner}": layer.weight(getattr(layer, inner))
            for name, layer in layers.items()
            for inner in parameters(layer)
        }


def _mean(values: Array, call: Call) -> Array:
    """Over the real tokens of each sequence, from `[batch, position, ..., n]`, once `context` is averaged over."""
    values = values.astype(jnp.float32)
    if call.real is None:
        return values.reshape(len(values), -1, values.shape[-1]).mean(1)
    real = call.real.astype(jnp.float32)
    weights = own_positions(real / jnp.maximum(real.sum(1, keepdims=True), 1) * real.shape[1])  # 1 with no padding
    return (values.reshape(*weights.shape, -1, values.shape[-1]) * weights[..., None, None]).mean((1, 2))


def _for_rounds(weight: Weight, routed: Routed) -> Weight:
    """With every collective of its use done once and beforehand, as each device runs its own number of rounds."""
    value = lax.stop_gradient(weight.value)
    if weight.use.gather is not None:
        # Tied to the routing, the gather cannot be moved out of the loop over microbatches, and held for a whole step.
        value, _ = barrier((value, routed.chosen))
    whole = replace(weight, value=value).whole().used_on(routed.x)
    return replace(whole, master=jax.tree.map(_unread, whole.master))


# A master is only there to be handed its gradient. As zeros, it is not kept for the backward pass's rounds.
_unread = jax.custom_jvp(lambda master: jnp.zeros_like(master))
_unread.defjvp(lambda masters, changes: (jnp.zeros_like(masters[0]), changes[0]))
