"""Multi-head self-attention's projections."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxhp.base.errors import InputError
from jaxhp.core.call import Call
from jaxhp.core.outline import Rope
from jaxhp.core.spmd import collectives as c
from jaxhp.layers.attention.heads import Attend
from jaxhp.layers.attention.heads_layer import HeadsLayer, Projected, positions_of
from jaxhp.layers.attention.rope import grown, rotate
from jaxhp.layers.dense import Dense, widest
from jaxhp.layers.mlp import Map, gate_with
from jaxhp.layers.norms import AllHeadsNorm, HeadNorm, normalized


class Attention(HeadsLayer):
    """Multi-head self-attention. In a `Model` it keeps documents apart, and uses the accelerator's fused kernel.

    Args:
      width: the size of the input's and the output's last dimension.
      heads: their number, which the `tensor` axis, and then the `context` axis, must divide.
      causal: whether a position attends only to itself and to earlier ones. In a `Model` it must.
      kv_heads: the heads of keys and values, each shared by a group of queries. By default there are `heads`.
      head_width: the channels in a head. By default it is `width / heads`.
      rope: the base of rotary positions, such as 10000. By default there are none.
      window: the latest positions that a causal one attends to, itself included. By default it is all.
      qk_norm: the `eps` and `offset` of an RMSNorm on each head's queries and keys, or True for the usual ones.
      norm_across_heads: that norm is over the channels of all heads together, as in OLMo.
      value_norm: the `eps` of an RMSNorm with no scale on each head's values. By default there is none.
      values, keys: without the first, the keys' projection gives the values too. Without the second, the layer has
        neither projection, and must be passed another layer's `keys_values`.
      gated: multiply the result by a sigmoid, whose columns follow each head's queries in their projection.
      sinks: give each head a learned logit, which takes a share of the softmax and has no value.
      score_width: the scores are divided by its root. By default it is `head_width`.
      dropout_rate: on the attention probabilities. `eval()` turns it off.
      attend: your own attention, in place of softmax attention and so of `causal`, `dropout_rate` and a mask.
        `attend(q, k, v, head)` gets one head of one sequence, as `[position, channel]` arrays, and the head's number.
        If it has parameters, such as a table of relative biases, it must be an `nnx.Module`.
      use_bias, out_bias: whether the projections have biases, and whether the last has one, if that differs.
      std, out_std: the initial deviation of the first three kernels, and of the last: `width**-0.5` by default.
      rngs: draws the kernels, and seeds the dropout. Without it, the layer has values only in a run.

    Example:
      >>> attention = jaxhp.layers.Attention(128, heads=4, kv_heads=2, rope=10000, causal=True, rngs=nnx.Rngs(0))
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        causal: bool = False,
        kv_heads: int | None = None,
        head_width: int | None = None,
        rope: float | Rope | None = None,
        window: int | None = None,
        qk_norm: bool | tuple[float, float] = False,
        norm_across_heads: bool = False,
        value_norm: float | None = None,
        values: bool = True,
        keys: bool = True,
        gated: bool = False,
        sinks: bool = False,
        score_width: float | None = None,
        dropout_rate: float = 0.0,
        attend: Attend | None = None,
        use_bias: bool = True,
        out_bias: bool | None = None,
        std: float | None = None,
        out_std: float | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        kv_heads, is_uneven, head_width = (
            kv_heads or heads,
            not head_width and width % heads,
            head_width or width // heads,
        )
        problems = {
            f"width is {width}, but must be a multiple of its {heads} heads": is_uneven,
            f"kv_heads is {kv_heads}, but must divide its {heads} heads": heads % kv_heads,
            f"head_width is {head_width}, but rotary positions need an even one": rope and head_width % 2,
            "own `attend` takes no `causal` or `dropout_rate`: do that in it": attend and (causal or dropout_rate),
            "own `attend` cannot have sinks": attend and sinks,
            "window needs causal=True": window and not (causal or attend),
        }
        if problem := next(filter(problems.get, problems), None):
            raise InputError(f"an Attention's {problem}.")
        queries, shared = heads * head_width, kv_heads * head_width
        std, out_std = (width**-0.5 if one is None else one for one in (std, out_std))
        inward = partial(Dense, use_bias, std, rngs, width=width)
        self.query = inward(heads=queries * (1 + gated))
        self.key = inward(heads=shared) if keys else None
        self.value = inward(heads=shared) if keys and values else None
        self.out = Dense(use_bias if out_bias is None else out_bias, out_std, rngs, heads=queries, width=width)
        self.out.writes_stream = True

        def norm(channels: int) -> HeadNorm | AllHeadsNorm:
            options = qk_norm if isinstance(qk_norm, tuple) else ()
            kind, size = (AllHeadsNorm, channels) if norm_across_heads else (HeadNorm, head_width)
            return kind(size, *options, rngs=rngs)

        self.query_norm = norm(queries) if qk_norm else None
        self.key_norm = norm(shared) if qk_norm and keys else None
        self.gated, self.value_norm = gated, value_norm
        super().__init__(
            heads, kv_heads, head_width, causal, rope, window, score_width, dropout_rate, rngs, attend, sinks
        )

    def keys_values(self, x: Array, call: Call) -> Array:
        """For it and later layers to attend to: `[example, position, head, 2 x channel]`, split as the stream is."""
        x = call.residual.enter(self._entered(x))
        own = jnp.concatenate(self._keys_values(x, positions_of(x, call), call.watcher(self)), -1)
        return call.residual.own(c.gather(own, "tensor", 2, to="invarying"))

    def _entered(self, x: Array) -> Array:
        return x.astype(widest(self.query, self.key, self.value))

    def _project(self, x: Array, positions: Array, watch: Map, given: Array | None) -> Projected:
        q = watch(self.query(x)).astype(x.dtype).reshape(*x.shape[:2], -1, self.head_width * (1 + self.gated))
        q, gate = jnp.split(q, 2, -1) if self.gated else (q, None)
        k, v = self._keys_values(x, positions, watch) if given is None else jnp.split(given.astype(x.dtype), 2, -1)
        q = self._scaled(self.query_norm(q) if self.query_norm else q)
        if self.rope:
            q = rotate(grown(q, positions, self.rope), positions, self.rope)
        return Projected(q.astype(x.dtype), k, v, lambda y: y if gate is None else gate_with(jax.nn.sigmoid, y, gate))

    def _keys_values(self, x: Array, positions: Array, watch: Map) -> tuple[Array, Array]:
        def by_head(layer: Dense) -> Array:
            return watch(layer(x)).astype(x.dtype).reshape(*x.shape[:2], -1, self.head_width)

        if not self.key:
            raise InputError("an Attention with keys=False must be passed keys_values.")
        k = by_head(self.key)
        v = by_head(self.value) if self.value else k
        if self.key_norm:
            k = self.key_norm(k)
        if self.value_norm:
            v = normalized(v, self.value_norm)
        if self.rope:
            k = rotate(k, positions, self.rope)
        return k.astype(x.dtype), v.astype(x.dtype)
