"""The chunked delta rule against the loop that defines it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxhp.layers import GatedDeltaNet
from jaxhp.layers import delta_rule as chunked

pytestmark = pytest.mark.every_jax
STARTS = np.isin(np.arange(2 * 29).reshape(2, 29), [0, 8, 9, 21, 29 + 15])  # at a chunk's ends, and one row goes on


def looped(q, k, v, decay, strength, starts, state):
    def turn(state, one):
        q, k, v, decay, strength, starts = one
        state = jnp.where(starts[:, None, None, None], 0, jnp.exp(decay)[..., None, None] * state)
        error = strength[..., None] * (v - jnp.einsum("bhc,bhcv->bhv", k, state))
        state += k[..., None] * error[:, :, None]
        return state, jnp.einsum("bhc,bhcv->bhv", q, state)

    by_position = [x.swapaxes(0, 1) for x in (q.repeat(2, 2), k.repeat(2, 2), v, decay, strength, starts)]
    last, y = jax.lax.scan(turn, state.reshape(2, 4, *state.shape[3:]), by_position)
    return y.swapaxes(0, 1), last.reshape(state.shape)


def both_ways(rule, dtype, q, k, v, decay, strength, state, dy):
    def run(q, k, v, decay, strength, state):
        y, last = rule(q.astype(dtype), k.astype(dtype), v.astype(dtype), decay, strength, STARTS, state)
        return y.astype(jnp.float32), last

    results, pullback = jax.vjp(run, q, k, v, decay, strength, state)
    return *results, *pullback((dy, state))


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-5), ("float16", 4 * 2.0**-10), ("bfloat16", 4 * 2.0**-7)])
def test_chunks_give_the_results_and_gradients_of_the_loop(dtype, bound, monkeypatch):
    """In half precision the bound is four times its epsilon. One head forgets so fast that exp(-decay) overflows."""
    monkeypatch.setattr(chunked, "CHUNK", 8)
    rng = np.random.default_rng(0)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in rng.standard_normal((2, 2, 29, 2, 6), np.float32))
    v, dy = rng.standard_normal((2, 2, 29, 4, 5), np.float32)
    decay, strength = rng.random((2, 2, 29, 4), np.float32)
    inputs = (
        q,
        k,
        v,
        decay * np.float32([[[-0.01, -0.3, -2, -60]]]),
        strength,
        rng.random((2, 2, 2, 6, 5), np.float32),
        dy,
    )
    found = jax.jit(partial(both_ways, chunked.delta_rule, dtype))(*inputs)
    for ours, expected in zip(found, jax.jit(partial(both_ways, looped, "float32"))(*inputs), strict=True):
        assert np.linalg.norm(ours - expected) < bound * np.linalg.norm(expected)


@pytest.mark.parametrize("size", [1, 13])
def test_the_accelerators_solver_inverts_a_triangle_as_numpy_does(size):
    """A step on CPU never takes this path."""
    below = np.tril(np.random.default_rng(0).uniform(-0.5, 0.5, (2, 1, 2, 3, size, size)), -1).astype(np.float32)
    expected = np.linalg.inv(np.eye(size) - below)
    np.testing.assert_allclose(jax.jit(chunked._by_substitution)(below), expected, atol=1e-5)


def test_outside_a_model_it_is_an_ordinary_causal_layer():
    layer, x = GatedDeltaNet(8, 2, rngs=nnx.Rngs(0)), np.random.default_rng(0).standard_normal((3, 6, 8), np.float32)
    run = jax.jit(layer.__call__)
    np.testing.assert_allclose(run(x)[1, :4], run(x[1, :4]), atol=1e-5)
    assert not np.allclose(run(x[1, :4])[3], run(x[1, 1:4])[2], atol=1e-3)
