"""Using a parameter: the forward pass reads its policy copy, and its gradient is born in float32.

With a plain cast the gradient would pass through half precision, summed over the microbatch, and the microbatch
size would decide which steps overflow. So each use is a `custom_vjp` that takes the master too, never reads it, and
hands it a float32 gradient. ZeRO's gather and reduce-scatter sit inside, where autodiff cannot save their results.
A frozen parameter has no master, and so no gradient is computed for it. If it is quantised, each product unpacks it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxhp.base.errors import InputError
from jaxhp.core.precision.policy import FLOAT32, Rule
from jaxhp.core.quantisation import Packing, unpack
from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd.opaque import barrier, call_opaque, sealed
from jaxhp.core.spmd.ordering import after
from jaxhp.core.spmd.products import widened_from

Tree = TypeVar("Tree")

PRODUCT = "product"  # the name under which selective recompute keeps a dense layer's output


@dataclass(frozen=True)
class Use:
    rule: Rule
    gather: int | None = None  # ZeRO 3: the dimension of `value` that is split over fsdp, counted from the end
    scatter: int | None = None  # ZeRO 2 and 3: the same for `master` and its gradient
    gradient: np.dtype | None = FLOAT32  # None if it is frozen
    unpadded: tuple[int, int] | None = None  # the dimension that is split over fsdp and its true length, if padded
    packing: Packing | None = None  # `value` holds the words of a quantised matrix


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weight:
    value: Array
    master: Array | None
    use: Use = field(metadata={"static": True})

    @classmethod
    def plain(cls, array: Array, compute: DTypeLike | None = None) -> "Weight":
        """An ordinary array as its own master."""
        return cls(array, array, Use(Rule(array.dtype, jnp.dtype(compute or array.dtype)), gradient=array.dtype))

    @property
    def dtype(self) -> np.dtype:
        return self.use.rule.compute

    def __getitem__(self, _: object) -> Array:
        raise InputError("the model reads a weight of one of jaxhp's layers, which is only a shard. Call the layer.")

    def whole(self) -> "Weight":
        """For many uses in a row: ZeRO gathers it once, and reduce-scatters its gradient once."""
        use = self.use
        # The master is never read, so its gather never runs. The transpose of that gather is the reduce-scatter.
        master = self.master
        if master is not None and use.scatter is not None:
            master = c.gather(master, "fsdp", use.scatter)
        return Weight(_gathered(self.value, use), master, replace(use, gather=None, scatter=None))

    def used_on(self, x: Array) -> "Weight":
        """If `tensor` devices hold copies of this weight but different `x`, its gradient is summed over them."""
        if self.master is None or "tensor" not in c.varying_axes(x):
            return self
        return replace(self, master=c.vary(self.master, "tensor"))

    def under(self, rule: Rule) -> "Weight":
        return replace(self, use=replace(self.use, rule=rule))


Arrays = dict[str, Array]
Weights = dict[str, Weight]


def masters(weights: Any) -> Any:
    """Each `Weight` of a tree as its master. In a cotangent that is the gradient, and the rest is zeros."""
    return jax.tree.map(lambda weight: weight.master, weights, is_leaf=lambda node: isinstance(node, Weight))


def due_with(x: Tree, weights: Weights) -> tuple[Tree, Weights]:
    """Returns both unchanged. The backward pass goes on from `x` only when these weights' gradients are done."""
    x, tied = _join_cotangents((x, masters(weights)))
    return x, {name: replace(weight, master=tied[name]) for name, weight in weights.items()}


@jax.custom_vjp
def _join_cotangents(tree: Tree) -> Tree:
    return tree


_join_cotangents.defvjp(lambda tree: (tree, None), lambda _, cotangents: (barrier(cotangents),))


def product(formula: str, a: Array, b: Array, dtype: DTypeLike) -> Array:
    """An einsum of two arrays of one dtype, returned in `dtype`.

    Every platform sums in float32, whatever it returns, and float32 operands are multiplied in full precision.
    Where `dtype` is wider than theirs, differentiate `matmul` and not this.
    """
    einsum = partial(jnp.einsum, formula, precision="highest" if a.dtype == FLOAT32 else None)
    batched = set.intersection(*map(set, formula.replace("->", ",").split(",")))
    if batched and a.dtype == jnp.bfloat16 and jax.__version_info__ < (0, 12):

        def widened(a: Array, b: Array) -> Array:
            """XLA's CPU runtime cannot run some of these. In a step, `cpu_forms` narrows them again so that it can."""
            with widened_from(a.dtype):
                return einsum(a.astype(FLOAT32), b.astype(FLOAT32)).astype(dtype)

        return jax.lax.platform_dependent(a, b, cpu=widened, default=partial(einsum, preferred_element_type=dtype))
    return einsum(a, b, preferred_element_type=dtype)


def dense(formula: str, x: Array, weight: Weight, dtype: DTypeLike | None = None) -> Array:
    """`einsum(formula, x, weight)` in the weight's compute dtype, returned in that or in `dtype`."""
    return _dense(formula, weight.use, dtype or weight.dtype, x.astype(weight.dtype), weight.value, weight.master)


def matmul(formula: str, a: Array, b: Array, dtype: DTypeLike) -> Array:
    """A product of two activations whose backward products also run in their dtype, whatever it returns."""
    return dense(formula, a, Weight.plain(b), dtype)


def lookup(weight: Weight, rows: Array) -> Array:
    """`weight[rows]` in float32, with zeros for rows out of range."""
    return _lookup(weight.use, weight.value, weight.master, rows)


def read(weight: Weight) -> Array:
    """A small parameter, such as a bias, in float32."""
    return _read(weight.use, weight.value, weight.master)


def as_array(weight: Weight) -> Array:
    """The parameter as a plain float32 array, rounded to its compute dtype, for code that knows nothing of `Weight`."""
    array = read(weight)
    if weight.use.unpadded is None:
        return array
    dim, length = weight.use.unpadded
    return jax.lax.slice_in_dim(array, 0, length, axis=dim % array.ndim)


def add_bias(x: Array, bias: Weight) -> Array:
    """`x + bias` in the dtype of `x`. A GPU does it inside the product that `x` comes from, if their dtypes agree."""
    return _add_bias(bias.use, x, bias.value, bias.master)


def _gathered(value: Array, use: Use) -> Array:
    if not use.packing:
        value = value.astype(use.rule.compute)
    elif use.gather is not None:  # or XLA would transpose a copy of the whole stack for the gather
        value = sealed(value)
    return value if use.gather is None else c.gather(value, "fsdp", use.gather)


def _whole(value: Array, use: Use) -> Array:
    value = _gathered(value, use)
    if not use.packing:
        return value
    # Opaque, or JAX would move its constants out of a scan over layers, each as large as the matrix.
    return call_opaque(partial(unpack, packing=use.packing, dtype=use.rule.compute), jax.typeof(value), value)


def _operands(x: Array, value: Array, use: Use) -> tuple[Array, Array]:
    """`x` and the whole weight. A quantised one is unpacked only once `x` is there.

    Or XLA would unpack it once for both passes and all microbatches, and so hold the whole model unpacked.
    """
    if use.packing:
        x, value = barrier((x, _gathered(value, use)))
        value, use = after(x, value), replace(use, gather=None)
    return x, _whole(value, use)


def _for_master(use: Use, find_gradient: Callable[[], Array]) -> Array | None:
    """This device's share of the gradient, unless the weight is frozen."""
    if use.gradient is None:
        return None
    gradient = find_gradient().astype(use.gradient)
    return gradient if use.scatter is None else c.psum_scatter(gradient, "fsdp", use.scatter)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _dense(formula: str, use: Use, dtype: DTypeLike, x: Array, value: Array, master: Array | None) -> Array:
    return product(formula, *_operands(x, value, use), dtype)


def _dense_forward(
    formula: str, use: Use, dtype: DTypeLike, x: Array, value: Array, master: Array | None
) -> tuple[Array, tuple[Array, Array]]:
    return product(formula, *_operands(x, value, use), dtype), (x, value)


def _dense_backward(
    formula: str, use: Use, dtype: DTypeLike, saved: tuple[Array, Array], dy: Array
) -> tuple[Array, None, Array | None]:
    x, value = saved
    left, right, out = formula.replace("->", ",").split(",")
    if use.gather is not None:
        # Or XLA would reuse the forward pass's gathered copy, or gather once for all microbatches, and hold it whole.
        # Tied to `x` and not to `dy`, the gather can start early.
        value, x = barrier((value, x))
    dy = dy.astype(x.dtype)
    dx = product(f"{out},{right}->{left}", *_operands(dy, value, use), x.dtype)
    return dx, None, _for_master(use, partial(product, f"{left},{out}->{right}", x, dy, use.gradient or FLOAT32))


_dense.defvjp(_dense_forward, _dense_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _lookup(use: Use, value: Array, master: Array | None, rows: Array) -> Array:
    found = _whole(value, use).at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return found.astype(jnp.float32)


def _lookup_backward(use: Use, saved: tuple[Array, Array], dy: Array) -> tuple[None, Array | None, None]:
    value, rows = saved
    table = jnp.zeros_like(dy, shape=(value.shape[0], dy.shape[-1]))
    return None, _for_master(use, lambda: table.at[rows].add(dy, mode="drop", wrap_negative_indices=False)), None


_lookup.defvjp(lambda use, value, master, rows: (_lookup(use, value, master, rows), (value, rows)), _lookup_backward)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _read(use: Use, value: Array, master: Array | None) -> Array:
    return _whole(value, use).astype(jnp.float32)


def _passed_to_master(use: Use, _: None, dy: Array) -> tuple[None, Array | None]:
    return None, _for_master(use, lambda: dy)


_read.defvjp(lambda use, value, master: (_whole(value, use).astype(jnp.float32), None), _passed_to_master)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _add_bias(use: Use, x: Array, value: Array, master: Array | None) -> Array:
    bias = _whole(value, use)
    common = x.dtype if x.dtype == bias.dtype else FLOAT32
    return (x.astype(common) + jnp.broadcast_to(bias.astype(common), x.shape)).astype(x.dtype)


def _add_bias_backward(use: Use, _: None, dy: Array) -> tuple[Array, None, Array | None]:
    return dy, None, _for_master(use, lambda: dy.reshape(-1, dy.shape[-1]).sum(0, FLOAT32))


_add_bias.defvjp(lambda use, x, value, master: (_add_bias(use, x, value, master), None), _add_bias_backward)
