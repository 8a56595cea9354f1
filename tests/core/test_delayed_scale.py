from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxhp.core.batches import Tokens
from tests import tiny

pytestmark = pytest.mark.every_jax

HALF = {"precision__compute": "float16", "model__layers": 1, "model__dropout": 0.0}


def gradients_at(program, scale, weights=None):
    state = tiny.state_with(program, weights)
    state = state._replace(scale=replace(state.scale, scale=np.float32(scale)))
    ids, loss_weights, _ = tiny.batch(program)
    return tiny.logical(program, program.gradients(state, Tokens(ids, np.ones_like(loss_weights)))[0])


def test_small_gradients_that_dividing_first_flushes_to_zero_are_kept():
    program = tiny.program(**HALF, batch__size=128, batch__micro=8)
    weights = tiny.random_weights(program)
    weights["final_norm.scale"] *= 2.0**-20  # so every gradient below it is tiny
    name, scale = "blocks.0.mlp.down.kernel", 2.0**15
    exact = gradients_at(tiny.program(model__layers=1, model__dropout=0.0, batch__size=128), 1, weights)
    kept = gradients_at(program, scale, weights)[name]
    # Dividing the loss by the batch's 2,048 targets before the backward pass is the same as this smaller scale.
    divided_first = gradients_at(program, scale / 2048, weights)[name]
    assert not divided_first.any()
    assert np.linalg.norm(kept - exact[name]) < 0.05 * np.linalg.norm(exact[name])


def test_the_largest_finite_scale_is_the_same_at_microbatch_1_and_16():
    def largest(micro):
        program = tiny.program(**HALF, batch__micro=micro)
        finite = {
            power: all(np.isfinite(leaf).all() for leaf in gradients_at(program, 2.0**power).values())
            for power in range(15, 30)
        }
        assert not all(finite.values())
        return max(power for power in finite if finite[power])

    assert largest(1) == largest(16)


def test_float16_gradients_on_a_mesh_are_close_to_float32():
    _, found = tiny.loss_and_gradients(tiny.program("2x2x2", precision__compute="float16"))
    assert all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(found))
    tiny.assert_same_gradients(found, tiny.loss_and_gradients(tiny.program())[1], 1e-2, 1e-4)
