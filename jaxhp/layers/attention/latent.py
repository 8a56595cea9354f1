"""Multi-head latent attention (DeepSeek-AI, 2024, "DeepSeek-V2")."""

from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxhp.base.errors import InputError
from jaxhp.core.outline import Rope
from jaxhp.core.spmd import collectives as c
from jaxhp.layers.attention.heads_layer import HeadsLayer, Projected
from jaxhp.layers.attention.rope import rotate
from jaxhp.layers.dense import Dense, widest
from jaxhp.layers.mlp import Map
from jaxhp.layers.norms import HeadNorm

EPS = 1e-6  # of its norms, whatever the model's others have


class LatentAttention(HeadsLayer):
    """Causal attention whose keys and values come from a narrow, normalized projection of the input.

    Args:
      width, heads, rope, window, score_width, dropout_rate, std, out_std, rngs: as for `Attention`. It has no biases.
      latent_width: that of the projection.
      query_width: that of another, for the queries. By default they come from the input itself.
      head_width: the channels in a query and a key.
      rope_width: the last of those, which alone turn. All heads have the same keys there.
      value_width: the channels in a value, up to `head_width`.

    Example:
      >>> sizes = {"latent_width": 32, "head_width": 24, "rope_width": 8, "value_width": 16}
      >>> attention = jaxhp.layers.LatentAttention(128, heads=4, rope=10000, **sizes, rngs=nnx.Rngs(0))
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        latent_width: int,
        head_width: int,
        rope_width: int,
        value_width: int,
        query_width: int | None = None,
        rope: float | Rope | None = None,
        window: int | None = None,
        score_width: float | None = None,
        dropout_rate: float = 0.0,
        std: float | None = None,
        out_std: float | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if rope_width % 2 or max(rope_width, value_width) > head_width:
            raise InputError(
                f"latent attention's rope_width is {rope_width} and its value_width {value_width}. The first must be "
                f"even, and both at most its head_width, {head_width}."
            )
        super().__init__(heads, heads, head_width, True, rope, window, score_width, dropout_rate, rngs)
        self.latent_width, self.query_width = latent_width, query_width
        self.rope_width, self.value_width = rope_width, value_width
        dense = partial(Dense, False, width**-0.5 if std is None else std, rngs)
        self.query = None if query_width else dense(width=width, heads=heads * head_width)
        self.query_down = dense(width=width, hidden=query_width) if query_width else None
        self.query_down_norm = HeadNorm(query_width, EPS, rngs=rngs) if query_width else None
        self.query_up = dense(width=query_width, heads=heads * head_width) if query_width else None
        self.down = dense(width=width, hidden=latent_width + rope_width)
        self.down_norm = HeadNorm(latent_width, EPS, rngs=rngs)
        self.up = dense(width=latent_width, heads=heads * (head_width - rope_width + value_width))
        self.out = Dense(
            False, width**-0.5 if out_std is None else out_std, rngs, heads=heads * value_width, width=width
        )
        self.out.writes_stream = True

    def _entered(self, x: Array) -> Array:
        return x.astype(widest(self.query, self.query_down, self.down))

    def _project(self, x: Array, positions: Array, watch: Map, given: Array | None) -> Projected:
        def whole(layer: Dense, columns: int | None) -> Array:
            """Each `tensor` device needs all of a latent for its heads."""
            return c.gather(watch(layer(x)), "tensor", -1)[..., :columns]

        def turned(part: Array) -> Array:
            """Here neighbours pair. Queries and keys are reordered alike, which changes no score."""
            part = jnp.concatenate([part[..., ::2], part[..., 1::2]], -1)
            return rotate(part, positions, self.rope) if self.rope else part

        if self.query_down and self.query_down_norm and self.query_up:
            q = self.query_up(self.query_down_norm(whole(self.query_down, self.query_width)))
        else:
            q = self.query(x)  # type: ignore[misc]
        plain = self.head_width - self.rope_width
        q = self._scaled(watch(q).reshape(*x.shape[:2], -1, self.head_width))
        latent, shared = jnp.split(whole(self.down, self.latent_width + self.rope_width), [self.latent_width], -1)
        k, v = jnp.split(watch(self.up(self.down_norm(latent))).reshape(*q.shape[:3], -1), [plain], -1)
        q = jnp.concatenate([q[..., :plain], turned(q[..., plain:])], -1)
        k = jnp.concatenate([k, jnp.repeat(turned(shared[:, :, None]), k.shape[2], 2).astype(k.dtype)], -1)
        v = jnp.pad(v, [(0, 0)] * 3 + [(0, self.head_width - self.value_width)])  # every kernel takes one width
        return Projected(q.astype(x.dtype), k.astype(x.dtype), v.astype(x.dtype), lambda y: y[..., : self.value_width])
