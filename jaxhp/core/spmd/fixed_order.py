"""Rules for `rewritten` that fix what a library or a compiler would choose: the order of sums, and where to round."""

import math
import operator
from collections.abc import Callable
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from jaxhp.core.spmd import collectives as c
from jaxhp.core.spmd.jaxprs import axes_of, shape_of
from jaxhp.core.spmd.opaque import sealed
from jaxhp.core.spmd.rewrite import Rule


def rules_for(platform: str) -> dict[str, Rule]:
    across_devices: dict[str, Rule] = dict.fromkeys(("psum", "psum_invariant", "reduce_scatter"), _sum_by_device)
    across_devices |= dict.fromkeys(("all_gather", "all_gather_invariant"), _in_rows)
    return across_devices | ({"scatter-add": _sum_by_index} if platform == "gpu" else {})


def rounding_rules() -> dict[str, Rule]:
    """For code whose arrays change shape with the layout."""
    return dict.fromkeys(("mul", "div", "square", "integer_pow"), _rounded_alone)


def _rounded_alone(equation: core.JaxprEqn) -> Callable[..., list[Array]] | None:
    """A compiler may fuse a product with the sum that it joins, and round once. Which it fuses varies with the kernel.

    It cannot fuse across a choice, and it must keep this one, which turns -0 into 0.
    """

    def product(*factors: Array) -> list[Array]:
        result = equation.primitive.bind(*factors, **equation.params)
        return [jnp.where(result == 0, 0, result)]

    # A quotient is compiled as a product only if one divisor serves many elements.
    is_true_quotient = (
        equation.primitive.name == "div" and shape_of(equation.invars[1]) == shape_of(equation.outvars[0]) != ()
    )
    return product if _has_floats(equation) and not is_true_quotient else None


def _in_rows(equation: core.JaxprEqn) -> Callable[..., list[Array]]:
    """A gathered weight then lies in memory as one that ZeRO never split, and so meets the same kernels."""
    return lambda shard: [sealed(equation.primitive.bind(shard, **equation.params))]


def _sum_by_device(equation: core.JaxprEqn) -> Callable[..., list[Array]] | None:
    """A collective library picks its order from the topology, the message's size and the number of processes.

    So the terms travel by all-to-all, which moves as many bytes, and are added in the order of the devices' numbers.
    """
    params, axes = equation.params, c.active(axes_of(equation))
    if c.size(axes) <= 2 or not _has_floats(equation):  # a + b is b + a
        return None

    def reduce_scatter(x: Array, dim: int) -> Array:
        parts = x.reshape(*x.shape[:dim], c.size(axes), -1, *x.shape[dim + 1 :])
        arrived = lax.all_to_all(jnp.moveaxis(parts, dim, 0), axes, 0, 0, tiled=True)  # [device, ...]
        return reduce(operator.add, arrived.astype(jnp.float32)).astype(x.dtype)

    def all_reduce(x: Array) -> Array:
        share = reduce_scatter(jnp.pad(x.ravel(), (0, -x.size % c.size(axes))), 0)
        return lax.all_gather(share, axes, tiled=True)[: x.size]

    if "scatter_dimension" in params:
        return lambda x: [reduce_scatter(x, params["scatter_dimension"])]
    return lambda *arrays: list(map(all_reduce, arrays))


def _sum_by_index(equation: core.JaxprEqn) -> Callable[..., list[Array]] | None:
    """For `table.at[indices].add(rows)`, such as an embedding's gradient, which a GPU does with atomic additions.

    Asked for determinism, XLA would add one row at a time, in a loop. So the rows are sorted by index, each run of
    equal indices is summed by a scan, and what is then scattered has no index twice.
    """
    params, (table_shape, index_shape, rows_shape) = equation.params, map(shape_of, equation.invars)
    dims, indexed = params["dimension_numbers"], tuple(range(index_shape[-1]))
    leading, row = table_shape[: len(indexed)], table_shape[len(indexed) :]
    takes_whole_rows = (
        dims.scatter_dims_to_operand_dims == dims.inserted_window_dims == indexed
        and dims.update_window_dims == tuple(range(len(index_shape) - 1, len(rows_shape)))
        and rows_shape == (*index_shape[:-1], *row)
    )
    if params["unique_indices"] or not takes_whole_rows or not _has_floats(equation):
        return None
    size, count, last = math.prod(leading), math.prod(index_shape[:-1]), np.array([leading], np.int32) - 1
    strides = np.array([[math.prod(leading[dim + 1 :]) for dim in indexed]], np.int32)

    def add(table: Array, indices: Array, rows: Array) -> list[Array]:
        indices = indices.reshape(count, -1).astype(jnp.int32)
        if params["mode"] == lax.GatherScatterMode.CLIP:
            indices = indices.clip(0, last)
        places = jnp.where(((indices >= 0) & (indices <= last)).all(1), (indices * strides).sum(1), size)
        order = jnp.argsort(places, stable=True)
        places, rows = places[order], rows.reshape(count, -1)[order]
        _, totals = lax.associative_scan(_add_within_run, (places, rows))
        ends_run = jnp.append(places[1:] != places[:-1], True) & (places < size)
        targets = jnp.where(ends_run, places, size + jnp.arange(count))  # the others lie outside, and are dropped
        return [table.reshape(size, -1).at[targets].add(totals, mode="drop", unique_indices=True)]

    return add


def _add_within_run(before: tuple[Array, Array], after: tuple[Array, Array]) -> tuple[Array, Array]:
    (earlier_places, earlier), (places, rows) = before, after
    return places, jnp.where((earlier_places == places)[:, None], earlier + rows, rows)


def _has_floats(equation: core.JaxprEqn) -> bool:
    return any(jnp.issubdtype(var.aval.dtype, jnp.floating) for var in equation.outvars)  # type: ignore[attr-defined]
