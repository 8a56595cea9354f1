"""jaxhp's public layers compute what Flax's do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxhp import Call, InputError
from jaxhp.core.parameters import bind, parameters
from jaxhp.layers import MLP, Attention, ClampedSwiGLU, Embed, Experts, GroupedRouter, Linear
from jaxhp.layers.rows_product import rows_product
from tests import traced
from tests.own import as_users_have_it  # noqa: F401

pytestmark = pytest.mark.every_jax
RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 5, 8), np.float32)


def randomized(layer):
    weights = {name: 0.3 * RNG.standard_normal(value.shape, np.float32) for name, value in parameters(layer).items()}
    return bind(layer, weights), weights


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def test_attention_equals_flaxs():
    ours, weights = randomized(Attention(8, 2, causal=True, rngs=nnx.Rngs(0)))
    theirs = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
    theirs = bind(theirs, {name: weights[name].reshape(value.shape) for name, value in parameters(theirs).items()})
    mask = np.array([True, False, True, True, False])
    assert_close(jax.jit(ours.__call__)(X, mask), jax.jit(theirs.__call__)(X, mask=np.tri(5, dtype=bool) & mask))


def test_attention_dropout_keeps_the_mean_and_is_off_in_eval():
    layer = Attention(8, 2, dropout_rate=0.5, rngs=nnx.Rngs(0))
    call = nnx.jit(lambda layer: layer(jnp.broadcast_to(X[0], (4000, 5, 8))))
    dropped = call(layer)
    layer.eval()
    whole = call(layer)
    assert np.std(dropped, axis=0).min() > 0.05 and np.std(whole, axis=0).max() < 1e-3
    np.testing.assert_allclose(dropped.mean(0), whole[0], atol=0.05)


def test_each_head_drops_its_own_probabilities():
    layer = Attention(8, 2, dropout_rate=0.5, use_bias=False, rngs=nnx.Rngs(0))
    layer = bind(layer, {"value.kernel": jnp.eye(8), "out.kernel": jnp.eye(8)})
    kept = layer(jnp.ones((64, 1, 8)))  # one position, so a head's channels are all kept or all dropped
    assert (kept[..., 0] != kept[..., 7]).mean() == pytest.approx(0.5, abs=0.2)


def test_a_mask_may_be_flaxs_for_each_sequence_and_any_other_is_refused():
    layer, real = Attention(8, 2, rngs=nnx.Rngs(0)), np.arange(5) < np.array([[2], [4]])
    mask = nnx.make_attention_mask(np.ones((2, 5)), real, dtype=bool)
    assert_close(jax.jit(layer.__call__)(X, mask), jax.jit(jax.vmap(layer))(X, real))
    for wrong, message in [(np.where(real[0], 0, -1e9), "must be boolean"), (real, "must broadcast")]:
        with pytest.raises(InputError, match=message):
            layer(X, wrong)


def test_the_other_layers_equal_their_formulas():
    mlp, w = randomized(MLP(8, 6, activation=jnp.tanh, gated=True, rngs=nnx.Rngs(0)))
    hidden = np.tanh(X @ w["gate.kernel"] + w["gate.bias"]) * (X @ w["up.kernel"] + w["up.bias"])
    assert_close(jax.jit(mlp.__call__)(X), hidden @ w["down.kernel"] + w["down.bias"])
    linear, w = randomized(Linear(8, 3, rngs=nnx.Rngs(0)))
    assert_close(linear(X[0, 0]), X[0, 0] @ w["kernel"] + w["bias"])
    embed, w = randomized(Embed(7, 8, rngs=nnx.Rngs(0)))
    assert_close(embed.attend(embed(np.array([6, 1]))), w["embedding"][[6, 1]] @ w["embedding"].T)


@pytest.mark.parametrize("dims", [(1, None), (None, 0), (1, 0), None], ids=str)
def test_the_product_of_rows_and_its_gradients_equal_a_plain_products_however_it_is_mapped(dims):
    x_dim, kernel_dim = dims or (None, None)
    x, kernel = X[:, 0] if x_dim is None else X, RNG.standard_normal((5, 8, 3), np.float32)
    kernel = kernel[0] if kernel_dim is None else kernel

    def gradients(multiply):
        mapped = jax.vmap(multiply, dims) if dims else multiply
        return jax.value_and_grad(lambda *arguments: jnp.sin(mapped(*arguments)).sum(), (0, 1))

    jax.tree.map(assert_close, jax.jit(gradients(rows_product))(x, kernel), jax.jit(gradients(jnp.dot))(x, kernel))
    if dims == (1, None):
        assert {operand.ndim for pair in traced.operands(gradients(rows_product), x, kernel) for operand in pair} == {2}


def test_attention_gives_the_same_with_a_call_without_one_and_in_strips():
    """With a call it is the GPT's, which is compared with transformers. A mask rules out the strips."""
    options = {"kv_heads": 1, "head_width": 6, "rope": 100, "window": 40, "qk_norm": True, "score_width": 3}
    layer, _ = randomized(Attention(8, 2, causal=True, **options, rngs=nnx.Rngs(0)))
    x = RNG.standard_normal((2, 260, 8), np.float32)

    def gradient(attend):
        return jax.jit(jax.grad(lambda x: jnp.sin(attend(x)).sum()))(x)

    expected = gradient(lambda x: layer(x, Call(260)))
    assert_close(gradient(jax.vmap(layer)), expected)
    assert_close(gradient(lambda x: layer(x, np.ones(260, bool))), expected)


def test_the_clamped_activation_limits_the_gate_above_and_the_other_on_both_sides():
    gate, up = np.float32([9, -9, 1]), np.float32([-9, 9, 2])
    expected = [-6 * 7 / (1 + np.exp(-1.702 * 7)), 8 * -9 / (1 + np.exp(1.702 * 9)), 3 / (1 + np.exp(-1.702))]
    np.testing.assert_allclose(ClampedSwiGLU()(gate, up), expected, rtol=1e-5)


def test_the_balancing_loss_is_1_when_sigmoid_scores_are_even():
    layer = Experts(8, 4, experts=4, router=GroupedRouter(8, 4, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0))

    def balance(x):
        layer(x, call := Call(5, reports={}))
        return call.reports["balance_loss"][0][0]

    assert_close(jax.jit(balance)(0 * X), [1, 1])
