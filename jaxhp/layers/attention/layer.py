"""Self-attention, with the heads split over `tensor` and `context`."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxhp.base.errors import InputError
from jaxhp.core.call import Call
from jaxhp.core.outline import Rope
from jaxhp.core.parameters import Layer
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd import noise
from jaxhp.core.spmd.context import own_positions, to_heads, to_positions
from jaxhp.core.spmd.tensor import require_divisible
from jaxhp.core.weights import product
from jaxhp.layers.attention.attend import attend, heads_first
from jaxhp.layers.attention.blockwise import STRIP
from jaxhp.layers.attention.heads import Attend, head_numbers, on_each_head
from jaxhp.layers.attention.kernels import AttentionShape
from jaxhp.layers.attention.mask import Mask
from jaxhp.layers.attention.rope import rotate
from jaxhp.layers.dense import Dense, residual_of, widest
from jaxhp.layers.mlp import Map
from jaxhp.layers.norms import HeadNorm


class Attention(Layer):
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

    implementation = "blockwise"  # the kernel, which a run chooses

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
        score_width: int | None = None,
        dropout_rate: float = 0.0,
        attend: Attend | None = None,
        use_bias: bool = True,
        out_bias: bool | None = None,
        std: float | None = None,
        out_std: float | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.heads, self.kv_heads, self.head_width = heads, kv_heads or heads, head_width or width // heads
        problems = {
            f"width is {width}, but must be a multiple of its {heads} heads": not head_width and width % heads,
            f"kv_heads is {kv_heads}, but must divide its {heads} heads": heads % self.kv_heads,
            f"head_width is {self.head_width}, but rotary positions need an even one": rope and self.head_width % 2,
            "own `attend` takes no `causal` or `dropout_rate`: do that in it": attend and (causal or dropout_rate),
            "window needs causal=True": window and not (causal or attend),
        }
        if problem := next(filter(problems.get, problems), None):
            raise InputError(f"an Attention's {problem}.")
        queries, keys = heads * self.head_width, self.kv_heads * self.head_width
        std, out_std = (width**-0.5 if one is None else one for one in (std, out_std))
        inward = partial(Dense, use_bias, std, rngs, width=width)
        self.query, self.key, self.value = inward(heads=queries), inward(heads=keys), inward(heads=keys)
        self.out = Dense(use_bias if out_bias is None else out_bias, out_std, rngs, heads=queries, width=width)
        self.out.writes_stream = True
        norm = partial(HeadNorm, self.head_width, *(qk_norm if isinstance(qk_norm, tuple) else ()), rngs=rngs)
        self.query_norm: HeadNorm | None = norm() if qk_norm else None
        self.key_norm: HeadNorm | None = norm() if qk_norm else None
        # Every kernel divides by the head width's root.
        self.query_scale = (self.head_width / (score_width or self.head_width)) ** 0.5
        self.rope = nnx.static(rope if isinstance(rope, Rope | None) else Rope(float(rope), None))
        self.causal, self.window, self.dropout_rate = causal, window, dropout_rate
        self.own_attend, self.runs_user_code = attend, attend is not None
        self.rngs = rngs.dropout.fork() if rngs and dropout_rate else None
        self.deterministic = False

    def __call__(self, x: Array, call: Call | Array | None = None, mask: Array | None = None) -> Array:
        """From `[position, width]` to the same, with any batch dimensions in front.

        In a `Model`, pass the `call`, which holds the mask. Elsewhere the second argument is the `mask`, if any.
        That is boolean and broadcasts to `[..., position, position]`. It is true where the row's position may attend to
        the column's.
        """
        call, mask = (call, mask) if isinstance(call, Call | None) else (None, call)
        if mask is not None and (self.own_attend or call):
            raise InputError("an Attention with its own `attend`, or in a jaxhp.Model, takes no mask.")
        require_divisible("an Attention's number of heads", self.heads)
        require_divisible("an Attention's kv_heads", self.kv_heads)
        residual, watch = residual_of(call, self.query), (call or Call()).watcher(self)
        x = residual.enter(x.astype(widest(self.query, self.key, self.value)))
        y = self._on_mesh(x, call, watch) if call else self._on_whole_sequences(x, mask)
        return watch(self.out(y.reshape(*x.shape[:-1], -1), residual.leave))

    def shape(self, length: int, separate_documents: bool) -> AttentionShape:
        sizes = self.heads, self.kv_heads, self.head_width
        return AttentionShape(
            *sizes, length, (min(self.window or length, length),), self.dropout_rate, separate_documents
        )

    def _project(self, x: Array, positions: Array, watch: Map) -> tuple[Array, Array, Array]:
        """Queries, keys and values, as `[sequence, position, head, channel]`. The last two may have fewer heads."""
        rows = x.size // (x.shape[-2] * x.shape[-1]), x.shape[-2]
        q, k, v = (
            watch(layer(x)).astype(x.dtype).reshape(*rows, -1, self.head_width)
            for layer in (self.query, self.key, self.value)
        )
        if self.query_norm and self.key_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        if self.query_scale != 1:
            q = q.astype(jnp.float32) * self.query_scale
        if self.rope:
            q, k = rotate(q, positions, self.rope), rotate(k, positions, self.rope)
        return q.astype(x.dtype), k.astype(x.dtype), v

    def _on_mesh(self, x: Array, call: Call, watch: Map) -> Array:
        """`x` holds this `context` device's positions."""
        if not (self.causal or self.own_attend):
            raise InputError("in a jaxhp.Model an Attention would see the token to predict. Give it causal=True.")
        require_divisible("the number of heads on each tensor device", self.heads // c.size("tensor"), "context")
        places, site = jnp.arange(x.shape[1] * c.size("context")), call.next_site()  # in the sequence
        positions = own_positions(call.start + places[None] if call.documents is None else call.documents)
        q, k, v = map(to_heads, self._project(x, positions, watch))
        mask, heads = Mask(call.documents, self.window), head_numbers(q.shape[2], ("tensor", "context"))
        if self.own_attend:
            y = call.on_whole_sequences(partial(_attend_own, self.own_attend, heads, mask), q, k, v)
        elif call.capacity:
            y = _attend_to_cache(q, k, v, self.window, call)
        else:
            seeds = None  # one for each row of scores: [example, head, position]
            if call.training and call.seeds is not None and self.dropout_rate:
                seeds = noise.fold(call.seeds[:, None, None], site, heads[:, None], places)
            y = attend(self.implementation, q, k, v, mask, seeds, self.dropout_rate, call.deterministic)
        return to_positions(y)

    def _on_whole_sequences(self, x: Array, mask: Array | None) -> Array:
        length, band = x.shape[-2], Mask(None, self.window)
        q, k, v = self._project(x, jnp.arange(length)[None], lambda x: x)
        first_keys, heads = band.within(length).first_keys(jnp.arange(length)), head_numbers(q.shape[2], "tensor")
        drops = bool(self.dropout_rate) and not self.deterministic
        if self.own_attend:
            return on_each_head(self.own_attend, q, k, v, heads, first_keys)
        if drops and not self.rngs:
            raise InputError("outside a jaxhp.Model, an Attention with a dropout_rate needs rngs.")
        if self.causal and mask is None and not drops and length > STRIP:
            return attend("blockwise", q, k, v, band, None, 0)

        allowed = (jnp.tri(length, dtype=bool) if self.causal else jnp.ones((length, length), bool))[None]
        if first_keys is not None:
            allowed &= first_keys[:, :, None] <= jnp.arange(length)[None, None]
        if mask is not None:
            allowed &= _checked_mask(mask, (*x.shape[:-1], length)).reshape(-1, length, length)
        k, v = (jnp.repeat(one, self.heads // self.kv_heads, 2) for one in (k, v))
        scores = jnp.einsum("bqhc,bkhc->hbqk", q * self.head_width**-0.5, k).astype(jnp.float32)
        probabilities = jax.nn.softmax(jnp.where(allowed[None], scores, jnp.finfo(jnp.float32).min))
        if drops and self.rngs:
            key, keep = self.rngs(), 1 - self.dropout_rate
            kept = jax.vmap(lambda head: jax.random.bernoulli(jax.random.fold_in(key, head), keep, scores.shape[1:]))
            probabilities = jnp.where(kept(heads), probabilities / keep, 0)
        return jnp.einsum("hbqk,bkhc->bqhc", probabilities.astype(v.dtype), v)


def _attend_own(attend: Attend, heads: Array, mask: Mask, q: Array, k: Array, v: Array) -> Array:
    return on_each_head(attend, q, k, v, heads, mask.within(q.shape[1]).first_keys(jnp.arange(q.shape[1])))


def _attend_to_cache(q: Array, k: Array, v: Array, window: int | None, call: Call) -> Array:
    """For generation: adds these keys and values to those that the layer remembers, and attends to them all.

    The cache is read once, as it lies: a group's heads are rows of one product, and the keys are held transposed.
    """
    q, k, v = heads_first(q, k, v)
    keys, values, group = call.remember(k.mT, 3), call.remember(v, 2), q.shape[1] // k.shape[1]
    rows = q.reshape(*k.shape[:2], -1, q.shape[-1]).astype(keys.dtype)
    scores = product("bhqc,bhck->bhqk", rows, keys, jnp.float32) * q.shape[-1] ** -0.5
    back = jnp.tile(call.positions, (1, group))[:, None, :, None] - jnp.arange(call.capacity)[None, None, None]
    is_seen = (back >= 0) & (back < window) if window else back >= 0
    probabilities = jax.nn.softmax(jnp.where(is_seen, scores, jnp.finfo(jnp.float32).min)).astype(values.dtype)
    # For one query and a half-precision result, XLA's GPU compiler would round each term of the sum.
    y = product("bhqk,bhkc->bhqc", probabilities, values, jnp.float32)
    return y.astype(v.dtype).reshape(q.shape).swapaxes(1, 2)


def _checked_mask(mask: Array, shape: tuple[int, ...]) -> Array:
    """Broadcast to `[..., position, position]`."""
    mask = jnp.asarray(mask)
    if jnp.issubdtype(mask.dtype, jnp.floating):  # a mask to add to the scores would mean the opposite
        raise InputError(f"an Attention's mask is {mask.dtype}, but must be boolean: true where a position may attend.")
    if mask.ndim == len(shape) + 1 and mask.shape[-3] == 1:  # Flax's masks have a dimension for the heads
        mask = mask.squeeze(-3)
    try:
        return jnp.broadcast_to(mask.astype(bool), shape)
    except ValueError:
        raise InputError(f"an Attention's mask has the shape {mask.shape}, but must broadcast to {shape}.") from None
