"""How a token's experts are chosen, and weighted."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxhp.base.errors import InputError
from jaxhp.core.parameters import declare, fixed
from jaxhp.core.weights import read
from jaxhp.layers.dense import INIT_STD, Dense
from jaxhp.layers.norms import normalized


class Router(Dense):
    """Chooses the experts that are highest in a softmax.

    It is float32: half precision would round close scores into ties, and so change which experts are chosen.

    Args:
      width: the size of the input's last dimension.
      experts: their number.
      use_bias: whether the scores have a bias.
      rngs: draws the kernel. Without it, the layer has values only in a run.
    """

    fp32_params, takes_adapter = True, False

    def __init__(self, width: int, experts: int, *, use_bias: bool = False, rngs: nnx.Rngs | None = None) -> None:
        super().__init__(use_bias, INIT_STD, rngs, width=width, choice=experts)

    def scores(self, x: Array) -> Array:
        """From `[example, position, width]` to `[example, position, expert]`."""
        return jax.nn.softmax(self(x).astype(jnp.float32))

    def choose(self, scores: Array, count: int, normalize: bool) -> tuple[Array, Array]:
        """Each token's `count` gates and their experts. `normalize` makes the chosen scores sum to 1."""
        gates, chosen = lax.top_k(scores, count)
        return gates / gates.sum(-1, keepdims=True) if normalize else gates, chosen

    def shares(self, scores: Array) -> Array:
        """The scores as the balancing loss takes them, which sum to 1."""
        return scores


class GroupedRouter(Router):
    """DeepSeek-V3's: sigmoid scores, and a choice within the best groups. A stored bias steers the choice alone.

    Args:
      width, experts, rngs: as for `Router`.
      groups: how many runs the experts are cut into. A group counts by its two best.
      groups_per_token: how many of those a token's experts are chosen from. By default, all.
      scale: multiplies the gates.
    """

    def __init__(
        self,
        width: int,
        experts: int,
        *,
        groups: int = 1,
        groups_per_token: int | None = None,
        scale: float = 1.0,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.groups, self.groups_per_token, self.gate_scale = groups, groups_per_token or groups, scale
        if experts % groups or self.groups_per_token > groups:
            raise InputError(
                f"{experts} experts cannot be in {groups} equal groups of which a token has {groups_per_token}."
            )
        super().__init__(width, experts, rngs=rngs)
        self.choice_bias = fixed(declare(0.0, 0.0, rngs, choice=experts))

    def scores(self, x: Array) -> Array:
        return jax.nn.sigmoid(self(x).astype(jnp.float32))

    def choose(self, scores: Array, count: int, normalize: bool) -> tuple[Array, Array]:
        if count > (room := scores.shape[-1] // self.groups * self.groups_per_token):
            raise InputError(
                f"a token is sent to {count} experts, but its groups hold only {room}. Give it more groups."
            )
        biased = lax.stop_gradient(scores + read(self.weight(self.choice_bias))[None, None])
        by_group = biased.reshape(*scores.shape[:-1], self.groups, -1)
        _, best = lax.top_k(lax.top_k(by_group, min(2, by_group.shape[-1]))[0].sum(-1), self.groups_per_token)
        is_open = jax.nn.one_hot(best, self.groups, dtype=bool).any(-2)[..., None]
        _, chosen = lax.top_k(jnp.where(is_open, by_group, -jnp.inf).reshape(scores.shape), count)
        gates = _of_chosen(scores, chosen)
        return self.gate_scale * (self.shares(gates) if normalize else gates), chosen

    def shares(self, scores: Array) -> Array:
        return scores / (scores.sum(-1, keepdims=True) + 1e-20)


class NormedRouter(Router):
    """Gemma 4's: a `Router` with an RMSNorm of its own, and a learned factor on each expert's gate.

    Args:
      width, experts, rngs: as for `Router`.
      eps: of that norm.
    """

    def __init__(self, width: int, experts: int, eps: float = 1e-6, *, rngs: nnx.Rngs | None = None) -> None:
        super().__init__(width, experts, rngs=rngs)
        self.scale, self.expert_scale = declare(1.0, 0.0, rngs, width=width), declare(1.0, 0.0, rngs, choice=experts)
        self.eps = eps

    def scores(self, x: Array) -> Array:
        return super().scores(normalized(x, self.eps) * read(self.weight(self.scale))[None, None] * x.shape[-1] ** -0.5)

    def choose(self, scores: Array, count: int, normalize: bool) -> tuple[Array, Array]:
        gates, chosen = super().choose(scores, count, normalize)
        return gates * _of_chosen(read(self.weight(self.expert_scale))[None, None], chosen), chosen


def _of_chosen(by_expert: Array, chosen: Array) -> Array:
    """`take_along_axis`, with a gradient that is a sum in a fixed order, and no scatter."""
    return jnp.where(jax.nn.one_hot(chosen, by_expert.shape[-1], dtype=bool), by_expert[..., None, :], 0).sum(-1)
