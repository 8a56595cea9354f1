"""The sums that `--exact` rewrites give what the operations that they replace do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxhp.core.spmd.fixed_order import rules_for
from jaxhp.core.spmd.rewrite import rewritten

pytestmark = pytest.mark.every_jax

MESH = jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]).reshape(2, 2), ("pipe", "tensor"))
AXES = MESH.axis_names


def test_sums_over_devices_add_in_their_order_also_in_a_loop_and_a_backward_pass():
    x = np.random.default_rng(0).standard_normal((4, 8, 3), np.float32)

    def sums(x):
        (in_loop,) = lax.map(lambda row: lax.psum(row[:7], AXES), x)
        backward = jax.grad(lambda w: (w * x[0]).sum())(jnp.ones((8, 3)))
        return in_loop, backward, lax.psum_scatter(x[0], AXES, tiled=True)

    specs = {"in_specs": jax.P(AXES), "out_specs": (jax.P(), jax.P(), jax.P(AXES))}
    function = jax.jit(jax.shard_map(rewritten(sums, rules_for("cpu")), mesh=MESH, **specs))
    expected = ((x[0] + x[1]) + x[2]) + x[3]
    for found in function(x):
        np.testing.assert_array_equal(found, expected[: len(found)])
    text = function.lower(x).as_text()
    assert "all_reduce" not in text and "reduce_scatter" not in text


@pytest.mark.parametrize("mode", ["drop", "clip"])
@pytest.mark.parametrize("leading", [(7,), (3, 2, 4)])
def test_rows_are_added_to_a_table_with_no_index_scattered_twice(leading, mode):
    rng = np.random.default_rng(0)
    table, rows = (rng.integers(-99, 99, shape).astype(np.float32) for shape in [(*leading, 5), (3, 11, 5)])
    indices = tuple(rng.integers(-1, size + 1, (3, 11), np.int32) for size in leading)

    def add(table, indices, rows):
        return table.at[indices].add(rows, mode=mode, wrap_negative_indices=False)

    function = jax.jit(rewritten(add, rules_for("gpu")))
    np.testing.assert_array_equal(function(table, indices, rows), jax.jit(add)(table, indices, rows))
    assert "unique_indices = false" not in function.lower(table, indices, rows).as_text()
